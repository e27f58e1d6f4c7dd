"""A workload's config, turned into requests that the model can serve."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from jinja2 import TemplateError

from servetune.runtime.base.errors import BadInput
from servetune.runtime.base.notices import Notice
from servetune.runtime.scheduling.request import Request
from servetune.tuner.base.identity import digest
from servetune.tuner.traffic.bundled import gsm8k_prompts, mt_bench_prompts
from servetune.tuner.traffic.files import TrafficFile, read_traffic
from servetune.tuner.traffic.prompt import Chat, Prompt
from servetune.tuner.traffic.settings import MAX_RANDOM_TOKENS, WorkloadConfig

_WARM_UP_TOKENS = 4
_LONG_RUN_S = 600
_ANSWER_MARK = "\ue000answer\ue000"  # private-use characters, which no prompt of ours holds


class TextModel(Protocol):
    @property
    def context_limit(self) -> int: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def stop_tokens(self) -> frozenset[int]: ...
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
        answer = first.output if first.stop_tokens.isdisjoint(first.output[-1:]) else first.output[:-1]
        return replace(self.first_request(), prompt=before + answer + after, seed=first.seed + 1)


def prompts_digest(conversations: Sequence[Conversation]) -> str:
    return digest([(c.opening.prompt, c.opening.max_tokens, c.follow_up) for c in conversations])


def _file(workload: WorkloadConfig) -> TrafficFile:
    assert workload.path
    return read_traffic(workload.path, with_times=workload.replay)


def chosen_prompts(workload: WorkloadConfig) -> list[Prompt]:
    bundled = mt_bench_prompts if workload.name == "mt_bench" else gsm8k_prompts
    prompts = _file(workload).prompts if workload.path else bundled()
    if workload.requests > len(prompts):
        raise BadInput(
            f"workload.requests: {workload.requests} is more than the {len(prompts)} prompts of "
            f"{workload.path or workload.name}. Ask for at most that many."
        )
    return prompts[: workload.requests]


def arrival_times(workload: WorkloadConfig, seed: int) -> list[float] | None:
    """None for a closed loop. A file's gaps, or else gamma-distributed ones as in `vllm bench serve`, are
    scaled so that their mean is exactly 1 / rate."""
    if workload.replay:
        gaps = np.diff([prompt.arrival_s or 0 for prompt in chosen_prompts(workload)])
    elif workload.rate:
        gaps = np.random.default_rng(seed).gamma(workload.burstiness, size=workload.requests - 1)
    else:
        return None
    scale = len(gaps) / gaps.sum() / workload.rate if workload.rate and gaps.any() else 1
    return [0.0, *(gaps.cumsum() * scale).tolist()]


def workload_notes(workload: WorkloadConfig, seed: int) -> tuple[Notice, ...]:
    if not workload.path:
        return ()
    seconds = (arrival_times(workload, seed) or [0])[-1]
    long = f"The requests arrive over {seconds / 60:,.0f} minutes. See workload.rate and workload.requests."
    notes = _file(workload).notes
    return (*notes, long) if seconds > _LONG_RUN_S else notes


def build_conversations(workload: WorkloadConfig, model: TextModel, seed: int) -> list[Conversation]:
    rng = random.Random(seed)
    if workload.name == "synthetic":
        return [Conversation(request) for request in _synthetic(workload, model, rng)]
    conversations = []
    for prompt in chosen_prompts(workload):
        max_tokens = min(prompt.max_tokens or workload.max_tokens, workload.max_tokens)
        if isinstance(prompt.content, int):
            length = min(prompt.content, workload.prompt_tokens)
            check_fits(prompt.origin, length, max_tokens, model, prompt_key="workload.prompt_tokens")
            ids = rng.choices(range(model.vocab_size), k=length)
        else:
            ids = token_ids(prompt, workload, model)
        runs_to_its_cap = workload.ignore_eos or isinstance(prompt.content, int)
        stop_tokens = frozenset() if runs_to_its_cap else model.stop_tokens
        opening = Request(ids, max_tokens, stop_tokens, rng.getrandbits(63))
        conversations.append(Conversation(opening, _follow_up(prompt, workload, model), prompt.answer))
        check_fits(prompt.origin, conversations[-1].longest_prompt, max_tokens, model)
    return conversations


def warm_up_of(conversations: Sequence[Conversation], count: int) -> list[Conversation]:
    return [
        Conversation(replace(c.opening, max_tokens=min(c.opening.max_tokens, _WARM_UP_TOKENS)))
        for c in conversations[:count]
    ]


def _synthetic(workload: WorkloadConfig, model: TextModel, rng: random.Random) -> list[Request]:
    def length(longest: int) -> int:
        return rng.randint(max(1, round(longest * (1 - workload.length_spread))), longest)

    check_fits("workload.prompt_tokens", workload.prompt_tokens, workload.max_tokens, model)
    if workload.requests * workload.prompt_tokens > MAX_RANDOM_TOKENS:
        raise BadInput(
            f"workload.requests times workload.prompt_tokens is over {MAX_RANDOM_TOKENS}. Lower either."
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
    if isinstance(prompt.content, int):
        raise BadInput(f"{prompt.origin} holds a length, and real prompts are needed. Use a file of those.")
    ids = prompt.content if isinstance(prompt.content, list) else _encode(prompt, workload, model)
    if not ids or not all(0 <= token < model.vocab_size for token in ids):
        raise BadInput(
            f"{prompt.origin} must give token ids from 0 to {model.vocab_size - 1}. "
            "Use the tokenizer that belongs to this model."
        )
    return ids


def _encode(prompt: Prompt, workload: WorkloadConfig, model: TextModel) -> list[int]:
    if model.tokenizer is None:
        raise BadInput(
            "model.path: no tokenizer was found, and the prompts are text. "
            "Use workload=synthetic, or a file of prompt_token_ids."
        )
    if not workload.chat_template:
        if isinstance(prompt.content, Chat):
            raise BadInput(f"workload.chat_template: {prompt.origin} is a chat, which needs it. Use true.")
        return list(model.tokenizer(prompt.content)["input_ids"])
    if model.tokenizer.chat_template is None:
        raise BadInput("workload.chat_template: this model has none. Use workload.chat_template=false.")
    content = prompt.content
    chat = content if isinstance(content, Chat) else Chat([{"role": "user", "content": content}])
    try:
        encoded = model.tokenizer.apply_chat_template(chat.messages, chat.tools, add_generation_prompt=True)
    except (TemplateError, TypeError, ValueError) as error:
        raise BadInput(
            f"{prompt.origin} does not suit the model's chat template ({error}). Mend it."
        ) from None
    return list(encoded["input_ids"])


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
    origin: str,
    prompt_tokens: int,
    max_tokens: int,
    model: TextModel,
    key: str = "workload.max_tokens",
    prompt_key: str | None = None,
) -> None:
    room = model.context_limit - prompt_tokens
    if max_tokens > room:
        shorten = f"Lower {prompt_key}" if prompt_key else "Shorten it"
        lower_the_cap = f", or lower {key} to {room}" if room > 0 else ""
        raise BadInput(
            f"{origin}: a prompt of {prompt_tokens} tokens and an output of {max_tokens} pass the model's "
            f"context limit of {model.context_limit}. {shorten}{lower_the_cap}."
        )
