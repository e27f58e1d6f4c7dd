"""A workload's config, turned into requests that the model can serve."""

import hashlib
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from servetune.runtime.errors import BadInput
from servetune.runtime.request import Request
from servetune.tuner.config import WorkloadConfig
from servetune.tuner.prompt_files import Prompt, gsm8k_prompts, mt_bench_prompts, read_prompts

MAX_SYNTHETIC_TOKENS = 100_000_000
_ANSWER_MARK = "\ue000answer\ue000"  # private-use characters, which no prompt of ours holds


class TextModel(Protocol):
    context_limit: int
    vocab_size: int
    stop_tokens: frozenset[int]

    @property
    def tokenizer(self) -> Any | None: ...


@dataclass(frozen=True)
class Conversation:
    opening: Request
    # The tokens before and after the first answer in the second turn's prompt. The answer goes between
    # them as it was generated, so that nothing is tokenised while the clock runs.
    follow_up: tuple[list[int], list[int]] | None = None
    answer: str | None = None

    @property
    def longest_prompt(self) -> int:
        if not self.follow_up:
            return len(self.opening.prompt)
        return max(len(self.opening.prompt), sum(map(len, self.follow_up)) + self.opening.max_tokens)

    def first_request(self) -> Request:
        return replace(self.opening, output=[], rounds=[])

    def second_request(self, first: Request) -> Request | None:
        if not self.follow_up:
            return None
        before, after = self.follow_up
        answer = first.output[:-1] if first.output[-1] in first.stop_tokens else first.output
        return replace(self.first_request(), prompt=before + answer + after, seed=first.seed + 1)


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def prompts_digest(conversations: Sequence[Conversation]) -> str:
    return digest([(c.opening.prompt, c.opening.max_tokens, c.follow_up) for c in conversations])


def arrival_times(workload: WorkloadConfig, seed: int) -> list[float] | None:
    """None for a closed loop. As in `vllm bench serve`, the gaps are gamma-distributed, and are scaled so
    that their mean is exactly 1 / rate."""
    if workload.rate is None:
        return None
    gaps = np.random.default_rng(seed).gamma(workload.burstiness, size=workload.requests - 1)
    return [0.0, *(gaps.cumsum() * len(gaps) / gaps.sum() / workload.rate).tolist()]


def build_conversations(workload: WorkloadConfig, model: TextModel, seed: int) -> list[Conversation]:
    rng = random.Random(seed)
    if workload.name == "synthetic":
        return [Conversation(request) for request in _synthetic(workload, model, rng)]
    bundled = mt_bench_prompts if workload.name == "mt_bench" else gsm8k_prompts
    prompts = read_prompts(workload.path) if workload.path else bundled()
    if workload.requests > len(prompts):
        raise BadInput(
            f"workload.requests: {workload.requests} is more than the {len(prompts)} prompts of "
            f"{workload.path or workload.name}. Ask for at most that many."
        )
    stop_tokens = frozenset() if workload.ignore_eos else model.stop_tokens
    conversations = []
    for prompt in prompts[: workload.requests]:
        opening = Request(
            token_ids(prompt, workload, model), workload.max_tokens, stop_tokens, rng.getrandbits(63)
        )
        conversations.append(Conversation(opening, _follow_up(prompt, workload, model), prompt.answer))
        check_fits(prompt.origin, conversations[-1].longest_prompt, workload.max_tokens, model)
    return conversations


def _synthetic(workload: WorkloadConfig, model: TextModel, rng: random.Random) -> list[Request]:
    def length(longest: int) -> int:
        return rng.randint(max(1, round(longest * (1 - workload.length_spread))), longest)

    check_fits("workload.prompt_tokens", workload.prompt_tokens, workload.max_tokens, model)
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


def token_ids(prompt: Prompt, workload: WorkloadConfig, model: TextModel) -> list[int]:
    ids = prompt.content if isinstance(prompt.content, list) else _encode(prompt.content, workload, model)
    if not ids or not all(0 <= token < model.vocab_size for token in ids):
        raise BadInput(
            f"{prompt.origin} must give token ids from 0 to {model.vocab_size - 1}. "
            "Use the tokenizer that belongs to this model."
        )
    return ids


def _encode(text: str, workload: WorkloadConfig, model: TextModel) -> list[int]:
    if model.tokenizer is None:
        raise BadInput(
            "model.path: no tokenizer was found, and the prompts are text. "
            "Use workload=synthetic, or a file of prompt_token_ids."
        )
    if not workload.chat_template:
        return list(model.tokenizer(text)["input_ids"])
    if model.tokenizer.chat_template is None:
        raise BadInput("workload.chat_template: this model has none. Use workload.chat_template=false.")
    chat = [{"role": "user", "content": text}]
    return list(model.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])


def _follow_up(
    prompt: Prompt, workload: WorkloadConfig, model: TextModel
) -> tuple[list[int], list[int]] | None:
    if prompt.follow_up is None or model.tokenizer is None:
        return None
    if not workload.chat_template:
        raise BadInput("workload.chat_template: conversations need it. Use true, or another workload.")
    turns = zip(("user", "assistant", "user"), (prompt.content, _ANSWER_MARK, prompt.follow_up), strict=True)
    chat = [{"role": role, "content": content} for role, content in turns]
    text = model.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    before, after = model.tokenizer(text.split(_ANSWER_MARK), add_special_tokens=False)["input_ids"]
    return before, after


def check_fits(
    origin: str, prompt_tokens: int, max_tokens: int, model: TextModel, key: str = "workload.max_tokens"
) -> None:
    room = model.context_limit - prompt_tokens
    if max_tokens > room:
        mend = f"Shorten it, or lower {key} to {room}." if room > 0 else "Shorten it."
        raise BadInput(
            f"{origin}: a prompt of {prompt_tokens} tokens and {key}={max_tokens} "
            f"pass the model's context limit of {model.context_limit}. {mend}"
        )
