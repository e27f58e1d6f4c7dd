"""The prompts that `train-draft` has its target answer."""

import random
from collections.abc import Iterator, Mapping
from pathlib import Path

from servetune.runtime.base.notices import Notice
from servetune.tuner.traffic.bundled import gsm8k_training_prompts
from servetune.tuner.traffic.encoding import PromptEncoder, TextModel, check_fits
from servetune.tuner.traffic.files import TrafficFile, read_traffic
from servetune.tuner.traffic.prompt import Extras, Prompt
from servetune.tuner.traffic.sampling import with_effect
from servetune.tuner.traffic.unused import NOT_FOR_TRAINING, Unused

MOST_HELD_OUT = 200


def training_prompts(
    path: Path | None, count: int | None, max_tokens: int, model: TextModel, uses_template: bool
) -> tuple[list[list[int]], list[Notice]]:
    """The token ids of the first `count` prompts, and what there is to say of their file."""
    file = read_traffic(path, "train.prompts", with_times=False) if path else None
    prompts = (file.prompts if file else gsm8k_training_prompts())[:count]
    encoder, unused = PromptEncoder(model, prompts[0].source, uses_template), Unused(prompts[0].source)
    extras = file.extras(prompts, for_settings=True, for_hashes=True) if file else {}
    encoded = []
    for prompt in prompts:
        encoded.append(encoder.token_ids(prompt, max_tokens))
        check_fits(prompt.origin, len(encoded[-1]), max_tokens, model, "train.max_tokens")
        if prompt.later:
            unused.add(NOT_FOR_TRAINING, "a second turn", prompt.number)
        for name in _unused_columns(file, prompt, extras) if file else ():
            unused.add(NOT_FOR_TRAINING, name, prompt.number)
    return encoded, [*(file.notices if file else []), *unused.notices(), *encoder.notices()]


def with_some_held_out(
    prompts: list[list[int]], share: float, seed: int
) -> tuple[list[list[int]], list[list[int]]]:
    """Those to train on, and those held out. Traffic repeats its prompts, so every copy goes the same way."""
    distinct = list(dict.fromkeys(map(tuple, prompts)))
    held_out = random.Random(seed).sample(distinct, min(int(share * len(distinct)), MOST_HELD_OUT))
    unseen = set(held_out)
    return [prompt for prompt in prompts if tuple(prompt) not in unseen], list(map(list, held_out))


def _unused_columns(file: TrafficFile, prompt: Prompt, extras: Mapping[int, Extras]) -> Iterator[str]:
    if prompt.max_tokens:
        yield from file.columns_of("output", "cap")
    if prompt.session is not None or prompt.think_s:
        yield from file.columns_of("session", "think_seconds", "think_milliseconds")
    if prompt.row is not None and prompt.row in extras:
        yield from (name for name, _ in with_effect(extras[prompt.row].settings))
        yield from file.columns_of("hashes")
