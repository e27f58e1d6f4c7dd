"""What the `auto` keys of a workload become when its requests come from a file."""

from itertools import accumulate
from pathlib import Path

from servetune.runtime.base.errors import BadInput
from servetune.tuner.traffic.files import read_traffic
from servetune.tuner.traffic.prompt import Prompt
from servetune.tuner.traffic.settings import MAX_RANDOM_TOKENS, MAX_REQUESTS, WorkloadConfig


def fitted_to_file(workload: WorkloadConfig, path: Path, unset: set[str]) -> WorkloadConfig:
    """By default every request is sent, at its time and at its whole length."""
    file = read_traffic(path, with_times=workload.replay or "replay" in unset)
    if workload.replay and not file.is_timed:
        raise BadInput(f"workload.replay: {path} has no arrival_s, arrival_ms or timestamp. Use false.")
    openings = file.openings(workload.turns)
    prompts = openings if "requests" in unset else openings[: workload.requests]
    turns = [*prompts, *(turn for prompt in prompts for turn in prompt.later)]
    if len(prompts) > MAX_REQUESTS:
        raise BadInput(f"workload.requests: {path} holds {len(prompts):,}. Ask for {MAX_REQUESTS} at most.")
    fitted = {
        "replay": file.is_timed,
        "requests": len(prompts),
        "max_tokens": max(prompt.max_tokens or workload.max_tokens for prompt in turns),
        "prompt_tokens": max(map(_made_up_tokens, turns)) or workload.prompt_tokens,
    }
    workload = workload.model_copy(update={name: fitted[name] for name in unset & fitted.keys()})
    totals = accumulate(_random_tokens(prompt, workload.prompt_tokens) for prompt in prompts)
    if most := next((count for count, total in enumerate(totals) if total > MAX_RANDOM_TOKENS), None):
        raise BadInput(
            f"workload.requests: {len(prompts):,} requests of {path} hold over {MAX_RANDOM_TOKENS:,} "
            f"prompt tokens. Ask for at most {most}."
        )
    return workload


def _random_tokens(opening: Prompt, cap: int) -> int:
    """In all of a conversation's prompts, each of which may repeat those before it."""
    if not opening.later:
        return min(_made_up_tokens(opening), cap)
    total = so_far = 0
    for turn in opening.turns:
        so_far = min(_made_up_tokens(turn), cap) + (0 if turn.is_whole else so_far)
        total += so_far
    return total


def _made_up_tokens(prompt: Prompt) -> int:
    return prompt.content if isinstance(prompt.content, int) else 0
