from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from servetune.runtime.chat.turns import Chat


@dataclass(frozen=True)
class Completion:
    """Text for /v1/completions, which applies no chat template."""

    text: str


Content = str | list[int] | Chat | Completion | int  # a number is a length, to be filled with random tokens


class Extras(NamedTuple):
    """Cells that would fill the memory if every row kept them, and are read only for rows that are sent."""

    settings: Sequence[tuple[str, Any]]  # each with its column's name, the preferred one first
    hash_ids: Any
    hash_block: int  # the tokens that one id stands for in the row's layout


class Prompt(NamedTuple):  # not a dataclass: a trace has a million, and these are built three times as fast
    content: Content
    source: str
    number: int
    max_tokens: int | None = None
    arrival_s: float | None = None
    row: int | None = None  # its index in the file, if it may have extras
    session: str | None = None
    think_s: float | None = None  # after the reply before it
    is_whole: bool = False  # it holds its conversation so far, and not only what is new
    later: tuple["Prompt", ...] = ()  # the turns that follow it
    answer: str | None = None

    @property
    def origin(self) -> str:
        """How a message names it."""
        return f"{self.source} {self.number}"

    @property
    def turns(self) -> tuple["Prompt", ...]:
        return (self, *self.later)
