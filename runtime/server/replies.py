"""Replies in OpenAI's JSON, whole and in chunks."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any

from servetune.runtime.scheduling.request import Logprobs
from servetune.runtime.server.choice import Choice, Delta
from servetune.runtime.server.order import Order
from servetune.runtime.server.settings import ServerSettings
from servetune.runtime.server.vocabulary import Vocabulary

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in, since JSON has no infinity
# In ASCII, since some clients split a stream at any of Unicode's line breaks.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def event(data: Json) -> str:
    return f"data: {to_json(data)}\n\n"


class Reply(ABC):
    _ID: str
    _WHOLE: str
    _CHUNK: str

    def __init__(
        self, order: Order, choices: Sequence[Choice], vocabulary: Vocabulary, settings: ServerSettings
    ) -> None:
        self._order, self._choices, self._vocabulary = order, choices, vocabulary
        self._draft_length, self._streams = settings.draft_length, order.body.stream
        self._head = {
            "id": f"{self._ID}-{secrets.token_hex(16)}",
            "object": self._CHUNK if self._streams else self._WHOLE,
            "created": int(time.time()),
            "model": settings.names[0],
        }
        self._chunk_head = f"data: {to_json(self._head)[:-1]},"  # encoded once, and not for each token
        options = order.body.stream_options
        self._always_has_usage = options.include_usage and options.continuous_usage_stats

    def chunk(self, choice: Choice, delta: Delta) -> str:
        usage = f',"usage":{to_json(self._usage())}' if self._always_has_usage else ""
        return f'{self._chunk_head}"choices":[{to_json(self._choice(choice, delta))}]{usage}}}\n\n'

    def whole(self, deltas: Sequence[Delta] = ()) -> Json:
        """With no deltas, the chunk that ends a stream."""
        choices = [self._choice(choice, delta) for choice, delta in zip(self._choices, deltas, strict=False)]
        drafts = {"metrics": {"speculative_decoding": self._draft_counts()}} if self._draft_length else {}
        return {**self._head, "choices": choices, "usage": self._usage(), **drafts}

    @abstractmethod
    def _content(self, choice: Choice, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, choice: Choice, delta: Delta) -> Json: ...

    def _choice(self, choice: Choice, delta: Delta) -> Json:
        request = choice.sequence.request
        fields = {
            "index": choice.index,
            **self._content(choice, delta),
            "logprobs": None if request.top_logprobs is None else self._logprobs(choice, delta),
            "finish_reason": delta.finish_reason,
        }
        if self._order.returns_token_ids:
            fields["token_ids"] = delta.tokens
            if delta.is_first and self._order.body.return_token_ids:
                fields["prompt_token_ids"] = request.prompt
        return fields

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        prompts = [choice.generation for choice in self._choices[:: self._order.body.n]]
        prompt_tokens = sum(generation.prompt_tokens for generation in prompts)
        output_tokens = sum(choice.output_tokens for choice in self._choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
        }

    def _draft_counts(self) -> Json:
        """Under vLLM's names."""
        rounds = [each for choice in self._choices for each in choice.generation.rounds]
        histogram = Counter(accepted for accepted, _ in rounds)
        return {
            "acceptance_histogram": [histogram[drafts] for drafts in range(self._draft_length + 1)],
            "num_spec_steps": len(rounds),
            "num_accepted_draft_tokens": sum(accepted for accepted, _ in rounds),
            "num_draft_tokens": sum(drafted for _, drafted in rounds),
        }


class CompletionReply(Reply):
    _ID, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def _content(self, choice: Choice, delta: Delta) -> Json:
        echo = choice.sequence.echo
        return {"text": echo.text + delta.text if echo and delta.is_first else delta.text}

    def _logprobs(self, choice: Choice, delta: Delta) -> Json:
        echo, tokens = choice.sequence.echo, delta.tokens
        scores: Sequence[Logprobs | None] = delta.logprobs
        offsets = [len(echo.text) + offset for offset in delta.offsets] if echo else delta.offsets
        if echo and delta.is_first:
            tokens, offsets = choice.sequence.request.prompt + tokens, echo.offsets + offsets
            scores = [None, *choice.generation.prompt_logprobs, *scores]  # nothing predicts the first
        return {
            "tokens": list(map(self._vocabulary.name, tokens)),
            "token_logprobs": [score and _finite(score.actual) for score in scores],
            "top_logprobs": [
                score and self._top(token, score) for token, score in zip(tokens, scores, strict=True)
            ],
            "text_offset": offsets,
        }

    def _top(self, token: int, score: Logprobs) -> dict[str, float]:
        """The likeliest, and the one that stands there. Of two that read the same, the likelier is kept."""
        top: dict[str, float] = {}
        for each, logprob in (*score.top, (token, score.actual)):
            top.setdefault(self._vocabulary.name(each), _finite(logprob))
        return top


class ChatReply(Reply):
    _ID, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, choice: Choice, delta: Delta) -> Json:
        message: Json = {"role": "assistant"} if delta.is_first else {}
        if delta.text or not self._order.new_tool_parser or not (self._streams or delta.calls):
            message["content"] = delta.text
        elif delta.is_first:
            message["content"] = None
        if delta.calls:
            message["tool_calls"] = [
                {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}
                | ({"index": number} if self._streams else {})
                for number, call in delta.calls
            ]
        return {"delta" if self._streams else "message": message}

    def _logprobs(self, choice: Choice, delta: Delta) -> Json:
        content = [
            self._entry(token, score.actual) | {"top_logprobs": [self._entry(*each) for each in score.top]}
            for token, score in zip(delta.tokens, delta.logprobs, strict=True)
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        vocabulary = self._vocabulary
        return {
            "token": vocabulary.name(token),
            "logprob": _finite(logprob),
            "bytes": list(vocabulary[token]),
        }


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
