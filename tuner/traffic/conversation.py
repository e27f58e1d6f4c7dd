"""The requests that one client sends, each after the reply before it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from servetune.runtime.scheduling.request import Request

# Of a prompt: tokens, or the index of the turn whose reply stands there. A reply goes in as it was
# generated, so that nothing is tokenised while the clock runs.
Part = list[int] | int


@dataclass(frozen=True)
class Turn:
    request: Request  # its prompt is empty if it has parts
    parts: tuple[Part, ...] = ()
    think_s: float = 0
    after_opening_s: float = 0  # in a replay, how long after its conversation's first request it arrives
    # Those of its row's settings in which it differs from the run, by their names in vLLM's requests.
    settings: Mapping[str, Any] = field(default_factory=dict)
    row: tuple[str, int] = ("", 0)  # the source and the number, for messages

    def asked(self, replies: Sequence[list[int]]) -> Request:
        """A request that no engine has seen yet."""
        request = self.request.fresh()
        if self.parts:
            filled = (replies[part] if isinstance(part, int) else part for part in self.parts)
            request.prompt = list(chain.from_iterable(filled))
        return request

    def due_s(self, replied_s: float, arrived_s: float | None) -> float:
        """From the end of the reply before it, and its conversation's arrival. A closed loop has none."""
        thought_s = replied_s + self.think_s
        return thought_s if arrived_s is None else max(thought_s, arrived_s + self.after_opening_s)

    def reply_in(self, output: list[int]) -> list[int]:
        """Without its stop token, since the template ends an answer in its own way."""
        return output if self.request.stop_tokens.isdisjoint(output[-1:]) else output[:-1]

    def longest_prompt(self, earlier: Sequence["Turn"]) -> int:
        lengths = (earlier[p].request.max_tokens if isinstance(p, int) else len(p) for p in self.parts)
        return len(self.request.prompt) + sum(lengths)


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    answer: str | None = None  # the right one to its first turn

    @property
    def opening(self) -> Request:
        return self.turns[0].request

    @property
    def longest_prompt(self) -> int:
        return max(turn.longest_prompt(self.turns) for turn in self.turns)

    @property
    def longest(self) -> int:
        """The most tokens that one of its requests can reach."""
        return max(turn.longest_prompt(self.turns) + turn.request.max_tokens for turn in self.turns)
