from dataclasses import dataclass
from typing import NamedTuple

from servetune.runtime.chat.turns import Chat


@dataclass(frozen=True)
class Completion:
    """Text for /v1/completions, which applies no chat template."""

    text: str


Content = str | list[int] | Chat | Completion | int  # a number is a length, to be filled with random tokens


class Prompt(NamedTuple):  # not a dataclass: a trace has a million, and these are built three times as fast
    content: Content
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
