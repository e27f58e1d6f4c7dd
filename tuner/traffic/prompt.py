from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None


class Prompt(NamedTuple):  # not a dataclass: a trace has a million, and these are built three times as fast
    content: str | list[int] | Chat | int  # a number is a length, to be filled with random tokens
    source: str
    number: int
    max_tokens: int | None = None
    arrival_s: float | None = None
    follow_up: str | None = None  # the user's second turn
    answer: str | None = None

    @property
    def origin(self) -> str:
        """How a message names it."""
        return f"{self.source} {self.number}"
