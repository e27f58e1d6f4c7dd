from dataclasses import dataclass, field
from typing import NamedTuple

EAGER = 0  # stands in for a graph size


class Round(NamedTuple):
    """One verification of a request's drafts."""

    position: int  # output tokens before it
    accepted: int  # counted before the output is cut at a stop token or its cap, as vLLM counts
    graph_size: int  # of the step that made the drafts, which is the one before the verification


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    seed: int = 0  # fixes this request's samples, whatever it is batched with
    output: list[int] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)

    @property
    def longest(self) -> int:
        """Its length if no stop token comes."""
        return len(self.prompt) + self.max_tokens

    @property
    def finished(self) -> bool:
        return len(self.output) >= self.max_tokens or not self.stop_tokens.isdisjoint(self.output[-1:])
