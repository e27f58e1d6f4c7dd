"""What a server streamed for one request, and what follows from that about its tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from servetune.tuner.trials.measurement import DraftCounts

# OpenAI's two, and their other names. Any other reason, such as `abort`, cuts an answer short.
_AT_A_LIMIT = ("length", "max_tokens", "model_length")
_AT_A_STOP = ("stop", "eos", "eos_token", "stop_sequence", "end_turn")


class Unanswered(Exception):
    """Why a stream is no whole answer."""


class Chunk(NamedTuple):
    at: float  # by perf_counter
    text: str
    token_ids: list[int]
    is_last: bool

    @property
    def is_empty(self) -> bool:
        return not (self.text or self.token_ids)


@dataclass
class Reply:
    max_tokens: int
    chunks: list[Chunk] = field(default_factory=list)
    finish_reason: str | None = None
    # These three are what its usage says.
    counted_tokens: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    tally: DraftCounts | None = None
    is_done: bool = False  # [DONE] came
    left_open: bool = False  # the answer was whole, but the stream never ended
    failure: str | None = None
    status: int | None = None  # of HTTP

    def take(self, event: Mapping[str, Any], at: float) -> bool:
        """Says whether the event brought tokens."""
        if event.get("error") or event.get("object") == "error":
            raise Unanswered(f"the stream reported {event.get('error') or event.get('message')}")
        if usage := event.get("usage"):
            self.counted_tokens = _count(usage, "completion_tokens", self.counted_tokens)
            self.prompt_tokens = _count(usage, "prompt_tokens", self.prompt_tokens)
            details = usage.get("prompt_tokens_details") or {}
            self.cached_tokens = _count(details, "cached_tokens", self.cached_tokens)
        if not event.get("choices"):
            return False
        choice = event["choices"][0]
        finish = choice.get("finish_reason")
        chunk = Chunk(at, choice.get("text") or "", list(choice.get("token_ids") or []), bool(finish))
        if not isinstance(chunk.text, str):
            raise TypeError(f"its text is {chunk.text!r}")
        if chunk.is_empty and self.finish_reason:  # the usage may come with an empty choice
            return False
        self.chunks.append(chunk)
        self.finish_reason = str(finish).lower() if finish else self.finish_reason
        return chunk.is_last or not chunk.is_empty

    def check_whole(self) -> None:
        has_all_tokens = self.is_done and self.chunks and self.counted_tokens == self.max_tokens
        if not (self.finish_reason or has_all_tokens):
            raise Unanswered("the stream ended before its last token")
        if self.finish_reason and self.finish_reason not in (*_AT_A_LIMIT, *_AT_A_STOP):
            raise Unanswered(f"the server ended the request with {self.finish_reason!r}")
        if self.counted_tokens is None and not self.token_ids:
            raise Unanswered("the stream holds no usage, so its tokens cannot be counted")
        counted = len(self.token_ids) if self.counted_tokens is None else self.counted_tokens
        if not 0 <= counted <= self.max_tokens:
            raise Unanswered(f"the server counts {counted} tokens, and {self.max_tokens} were asked for")

    @property
    def has_ended(self) -> bool:
        """Its last token and its usage have come."""
        return bool(self.finish_reason) and self.counted_tokens is not None

    @property
    def hit_a_limit(self) -> bool:
        return self.finish_reason in _AT_A_LIMIT

    @property
    def text(self) -> str:
        return "".join(chunk.text for chunk in self.chunks)

    @property
    def token_ids(self) -> list[int]:
        return [token for chunk in self.chunks for token in chunk.token_ids]

    @property
    def filled_chunks(self) -> list[Chunk]:
        return [chunk for chunk in self.chunks if not chunk.is_empty]

    @property
    def tokens(self) -> int:
        """The server's count, unless the stream belies it. A chunk may bring any number from one up."""
        sent = len(self.token_ids)
        least = min(max(sent, len(self.filled_chunks)), self.max_tokens)
        counted = self.counted_tokens
        if counted is None or counted < least:
            return least
        return sent if sent and counted > sent + 1 else counted  # an end token's id may be left out

    @property
    def empty_at_first(self) -> int:
        """The chunks before the first text that may hold tokens. One alone just opens the stream."""
        empty = next((n for n, chunk in enumerate(self.chunks) if chunk.is_last or not chunk.is_empty), 0)
        shows_every_token = bool(self.token_ids) or len(self.chunks) - empty >= self.tokens
        return 0 if empty == 1 or shows_every_token else empty

    @property
    def has_a_chunk_for_each_token(self) -> bool:
        """Empty ones included, as hidden reasoning gives. The finish reason may come in one more."""
        closing = self.chunks[-1].is_empty
        return len(self.chunks) == self.tokens or (closing and len(self.chunks) == self.tokens + 1)

    @property
    def first_token_at(self) -> float:
        if self.empty_at_first and self.has_a_chunk_for_each_token:
            return self.chunks[0].at
        return (self.filled_chunks or self.chunks[-1:])[0].at

    @property
    def last_token_at(self) -> float:
        """An empty last chunk brings the end token, unless all tokens have come by then."""
        filled = self.filled_chunks
        all_came = filled and max(len(filled), len(self.token_ids)) >= self.tokens
        return (filled if all_came else self.chunks)[-1].at


def _count(usage: Mapping[str, Any], name: str, so_far: int | None) -> int | None:
    return so_far if usage.get(name) is None else int(usage[name])
