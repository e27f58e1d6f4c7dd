"""How a trial or a run can end badly."""

from dataclasses import dataclass
from typing import TypeVar

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Failure:
    reason: str
    pruned: bool = False  # it was stopped as a clear loser
    of_a_start: bool = False  # its server never became ready

    def __str__(self) -> str:
        return f"{'pruned' if self.pruned else 'failed'}: {self.reason}"


class RunFailed(Exception):
    """The run cannot go on, through no fault of the input."""


class GateFailed(Exception):
    """The run finished and its files are written, but a gate did not pass."""


def succeeded(outcome: _Value | Failure, what: str) -> _Value:
    if isinstance(outcome, Failure):
        raise RunFailed(f"{what} failed: {outcome.reason}")
    return outcome
