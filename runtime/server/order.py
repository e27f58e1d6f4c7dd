from collections.abc import Callable
from dataclasses import dataclass

from servetune.runtime.scheduling.request import Request
from servetune.runtime.server.bodies import Body
from servetune.runtime.server.tool_calls import ToolParser


@dataclass(frozen=True)
class Echo:
    text: str
    offsets: list[int]  # where each of the prompt's tokens starts in it


@dataclass(frozen=True)
class Sequence:
    """What one choice of the reply asks of the engine."""

    request: Request
    echo: Echo | None = None
    only_scores: bool = False  # max_tokens is 0, and the token that every prefill ends in is dropped


@dataclass(frozen=True)
class Order:
    """A request that has been found good."""

    body: Body
    sequences: list[Sequence]  # the n of the first prompt, then those of the next
    returns_token_ids: bool
    new_tool_parser: Callable[[], ToolParser] | None = None
    most_tool_calls: int | None = None
