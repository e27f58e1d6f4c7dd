"""A conversation's rows and turns, to what each of its requests holds."""

from collections.abc import Iterator
from dataclasses import replace

from servetune.runtime.base.errors import BadInput
from servetune.runtime.chat.template import with_turns
from servetune.runtime.chat.turns import Chat, Message
from servetune.tuner.traffic import cells
from servetune.tuner.traffic.columns import think_reader
from servetune.tuner.traffic.encoding import as_chat, reply_mark
from servetune.tuner.traffic.prompt import Prompt
from servetune.tuner.traffic.settings import Turns
from servetune.tuner.traffic.unused import ANSWERS_REPLACED, Unused

_OF_THE_LAST_TURN = ("add_generation_prompt", "continue_final_message")


def requests_of(opening: Prompt, turns: Turns | None, unused: Unused) -> Iterator[Prompt]:
    """In a later request's chat, a mark stands for each earlier reply. A length stays that of its row."""
    if turns == "last" and opening.later:
        said = (("user", str(turn.content)) for turn in opening.later)
        yield opening.later[-1]._replace(content=with_turns(as_chat(opening), *said))
    elif turns == "all" and isinstance(opening.content, Chat) and not opening.later:
        yield from _at_each_answer(opening, opening.content, unused)
    else:
        yield (before := opening)
        for index, turn in enumerate(opening.later):
            is_as_it_stands = turn.is_whole or isinstance(turn.content, int)
            yield (before := turn if is_as_it_stands else _continued(before, index, turn))


def _continued(before: Prompt, index: int, turn: Prompt) -> Prompt:
    """`before` is the request of that index. A row's own system text, tools and settings win."""
    if not isinstance(before.content, Chat | str):
        raise BadInput(
            f"{turn.origin} is a user's turn, and the row before it in its session is not a chat. "
            "Give all of a session's rows in one form."
        )
    history, new = as_chat(before), as_chat(turn)
    *system, said = new.messages
    earlier = [message for message in history.messages if not (system and message["role"] == "system")]
    messages = [*system, *earlier, _reply(index), said]
    return turn._replace(content=Chat(messages, new.tools or history.tools, history.settings | new.settings))


def _at_each_answer(prompt: Prompt, chat: Chat, unused: Unused) -> Iterator[Prompt]:
    """The model's reply stands for the file's answer, unless that calls a tool, whose result comes next."""
    early = replace(chat, settings={k: v for k, v in chat.settings.items() if k not in _OF_THE_LAST_TURN})
    last_asked = max(n for n, message in enumerate(chat.messages) if message["role"] in ("user", "tool"))
    history: list[Message] = []
    sent, is_asked, think_s = 0, False, prompt.think_s
    for position, message in enumerate(chat.messages):
        if message["role"] != "assistant" or position > last_asked or not (sent or is_asked):
            is_asked |= message["role"] in ("user", "tool")
            message, own_think_s = _without_think_time(message, prompt)
            think_s = think_s if own_think_s is None else own_think_s
            history.append(message)
            continue
        if is_asked:
            yield prompt._replace(content=replace(early, messages=history[:]), think_s=think_s)
            sent, think_s = sent + 1, prompt.think_s
        if "tool_calls" in message:
            history.append(message)
        else:
            history += [_reply(sent - 1)] if is_asked else []
            unused.add(ANSWERS_REPLACED, "assistant", prompt.number)
        is_asked = False
    yield prompt._replace(content=replace(chat, messages=history), think_s=think_s)


def _without_think_time(message: Message, prompt: Prompt) -> tuple[Message, float | None]:
    for name, cell in message.items():
        if read := think_reader(name):
            try:
                return {key: value for key, value in message.items() if key != name}, read(cell)
            except ValueError as error:
                raise cells.bad_cell(prompt.origin, name, cell, error) from None
    return message, None


def _reply(index: int) -> Message:
    return {"role": "assistant", "content": reply_mark(index)}
