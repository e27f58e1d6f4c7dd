"""What analysis finds in measurements."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

Number = int | float  # a count stays whole, in JSON too
Metrics = dict[str, Number | None]
RESUMED = "acceptance_length/resumed"  # the gate on rounds that follow a step without drafts


@dataclass(frozen=True)
class SpeedChange:
    """A metric's geometric mean over some runs, against that of the reference."""

    metric: str
    value: float | None
    reference: float
    runs: int
    reference_runs: int
    interval: tuple[float, float] | None  # 95%, of the gate's drop or rise

    def __str__(self) -> str:
        value = "not measured" if self.value is None else f"{self.value:.4g}"
        return f"{self.metric} is {value}, and the reference has {self.reference:.4g}"


@dataclass(frozen=True)
class Gate:
    name: str
    passed: bool
    value: Number | None
    limit: Number  # the lowest value that passes; the highest, if the name starts with max_
    reference: float | None = None
    graph_size: int | None = None
    conclusive: bool = True
    can_fail: bool = True  # or else no figure of this run could have missed it
    speed: Annotated[SpeedChange | None, Field(exclude_if=lambda speed: speed is None)] = None

    @property
    def is_a_test(self) -> bool:
        """Earlier results lack `can_fail`, but nothing can fall below a reference of 0."""
        return not self.passed or (self.can_fail and self.reference != 0)

    @property
    def is_of_accuracy(self) -> bool:
        return self.name.endswith(("accuracy", "agreement"))

    @property
    def drop(self) -> float:
        return 1 - self.value / self.reference if self.reference and self.value is not None else 0.0

    @property
    def miss(self) -> float:
        """How far the value lies on the wrong side of the limit, as a share of it. 0 if it passed."""
        if self.passed:
            return 0.0
        return 1.0 if self.value is None else abs(self.value - self.limit) / (self.limit or 1)

    def __str__(self) -> str:
        value = "not measured" if self.value is None else f"{self.value:.3f}"
        against = "" if self.reference is None else f" (the reference has {self.reference:.3f})"
        against += f" ({self.speed})" if self.speed else ""
        return f"{self.name} is {value}, and its limit is {self.limit:.3f}{against}"


@dataclass(frozen=True)
class Gain:
    """Fractions: 0.05 is 5% more. `low` and `high` bound the 95% interval."""

    mean: float
    low: float
    high: float

    @property
    def is_real(self) -> bool:
        return self.low > 0


@dataclass(frozen=True)
class Acceptance:
    rounds: int
    length: float
    rate: float
    length_interval: tuple[float, float] | None  # 95%; None for a single conversation
    rate_interval: tuple[float, float] | None


@dataclass(frozen=True)
class AcceptanceBreakdown:
    """A part is None if it holds no round, or if the backend's counts cannot tell it apart."""

    overall: Acceptance | None
    by_position: list[float]  # the share of rounds that accept each draft
    by_graph_size: dict[str, Acceptance]
    first_round: Acceptance | None  # each client's first request
    steady_state: Acceptance | None
    first_step: Acceptance | None  # of each request
    later_steps: Acceptance | None


@dataclass(frozen=True)
class LimitRecord:
    """One limit, over all the trials of a search."""

    name: str
    failed: int
    trials: int
    value: Number | None  # the closest to it
    limit: Number


@dataclass(frozen=True)
class BindingLimit:
    """Of a search whose trials all fail: the limit that the closest trial misses most."""

    name: str
    value: Number | None
    limit: Number
    miss: float
    closest_trial: str
    limits: list[LimitRecord]
    missed: tuple[Gate, ...] = ()  # every gate that the closest trial fails


@dataclass(frozen=True)
class EngineChanges:
    """From the baseline's command line to the winner's."""

    flags: str  # to add, as a shell splits them
    variables: dict[str, str]
    settings: dict[str, Any]  # for its config file, where the engine has no flag for them
    removed: list[str]  # flags and variables
