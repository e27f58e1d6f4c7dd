"""A workload's config, turned into requests that the model can serve."""

import random
from typing import Any, Protocol

from servetune.runtime.errors import BadInput
from servetune.runtime.request import Request
from servetune.tuner.config import WorkloadConfig
from servetune.tuner.prompt_files import Prompt, gsm8k_prompts, read_prompts

MAX_SYNTHETIC_TOKENS = 100_000_000


class TextModel(Protocol):
    context_limit: int
    vocab_size: int
    stop_tokens: frozenset[int]

    @property
    def tokenizer(self) -> Any | None: ...


def build_requests(workload: WorkloadConfig, model: TextModel, seed: int) -> list[Request]:
    rng = random.Random(seed)
    if workload.name == "synthetic":
        return _synthetic(workload, model, rng)
    prompts = read_prompts(workload.path) if workload.path else gsm8k_prompts()
    if workload.requests > len(prompts):
        raise BadInput(
            f"workload.requests: {workload.requests} is more than the {len(prompts)} prompts of "
            f"{workload.path or 'GSM8K'}. Ask for at most that many."
        )
    stop_tokens = frozenset() if workload.ignore_eos else model.stop_tokens
    return [
        Request(_token_ids(prompt, workload, model), workload.max_tokens, stop_tokens, rng.getrandbits(63))
        for prompt in prompts[: workload.requests]
    ]


def _synthetic(workload: WorkloadConfig, model: TextModel, rng: random.Random) -> list[Request]:
    def length(longest: int) -> int:
        return rng.randint(max(1, round(longest * (1 - workload.length_spread))), longest)

    _check_fits("workload.prompt_tokens", workload.prompt_tokens, workload, model)
    if workload.requests * workload.prompt_tokens > MAX_SYNTHETIC_TOKENS:
        raise BadInput(
            f"workload.requests times workload.prompt_tokens is over {MAX_SYNTHETIC_TOKENS}. Lower either."
        )
    return [
        Request(
            rng.choices(range(model.vocab_size), k=length(workload.prompt_tokens)),
            length(workload.max_tokens),
            seed=rng.getrandbits(63),
        )
        for _ in range(workload.requests)
    ]


def _token_ids(prompt: Prompt, workload: WorkloadConfig, model: TextModel) -> list[int]:
    ids = prompt.content if isinstance(prompt.content, list) else _encode(prompt.content, workload, model)
    if not ids or not all(0 <= token < model.vocab_size for token in ids):
        raise BadInput(
            f"{prompt.origin} must give token ids from 0 to {model.vocab_size - 1}. "
            "Use the tokenizer that belongs to this model."
        )
    _check_fits(prompt.origin, len(ids), workload, model)
    return ids


def _encode(text: str, workload: WorkloadConfig, model: TextModel) -> list[int]:
    if model.tokenizer is None:
        raise BadInput(
            f"model.path: no tokenizer was found, and workload={workload.name} is text. "
            "Use workload=synthetic, or a file of prompt_token_ids."
        )
    if not workload.chat_template:
        return list(model.tokenizer(text)["input_ids"])
    if model.tokenizer.chat_template is None:
        raise BadInput("workload.chat_template: this model has none. Use workload.chat_template=false.")
    chat = [{"role": "user", "content": text}]
    return list(model.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])


def _check_fits(origin: str, prompt_tokens: int, workload: WorkloadConfig, model: TextModel) -> None:
    room = model.context_limit - prompt_tokens
    if workload.max_tokens > room:
        mend = f"Shorten it, or lower workload.max_tokens to {room}." if room > 0 else "Shorten it."
        raise BadInput(
            f"{origin}: a prompt of {prompt_tokens} tokens and workload.max_tokens={workload.max_tokens} "
            f"pass the model's context limit of {model.context_limit}. {mend}"
        )
