"""Ways in which a server or a proxy bends a sound stream of mock_engine.py."""

import asyncio
import json


async def with_quirk(quirk, body, events):
    *chunks, closing = [json.loads(event[5:]) async for event in events if "[DONE]" not in event]
    choices, usage, sent = [chunk["choices"][0] for chunk in chunks], closing["usage"], len(body["prompt"])
    usage["prompt_tokens"] = sent
    match quirk.split():
        case ["one-chunk"]:
            choices = [choices[-1] | {"text": "".join(choice["text"] for choice in choices)}]
        case ["short", reason]:
            choices = [*choices[:7], choices[7] | {"finish_reason": reason}]
            usage["completion_tokens"] = 8
        case ["usage", name, value]:
            usage[name] = int(value)
        case ["cached"]:
            usage["prompt_tokens_details"] = {"cached_tokens": sent - 1}
        case ["finish", reason]:
            choices[-1]["finish_reason"] = reason
    for choice in choices:
        yield f"data: {json.dumps({'choices': [choice]})}"
        await asyncio.sleep(0.001)
    yield f"data: {json.dumps(closing)}"
    if quirk != "never-done":
        yield "data: [DONE]"
    while quirk in ("held-open", "never-done"):
        await asyncio.sleep(0.02)
        yield ": still here"
