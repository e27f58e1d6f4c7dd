"""What a search maximises, and how its outcome stands against the limits."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from servetune.tuner.analysis.metrics import derive, duration_s
from servetune.tuner.trials.findings import BindingLimit, Gate, LimitRecord, Metrics
from servetune.tuner.trials.measurement import Measurement

_Point = TypeVar("_Point")

# The first of each decides the best config.
OBJECTIVES = {
    "throughput": ("output_tok_s_per_gpu",),
    "goodput": ("goodput_req_s",),
    "capacity": ("capacity_req_s_per_gpu",),
    "pareto": ("output_tok_s_per_gpu", "user_tok_s"),
}


def values_of(objective: str, metrics: Metrics) -> tuple[float, ...]:
    return tuple(metrics[name] or 0.0 for name in OBJECTIVES[objective])


def score_of(objective: str, run: Measurement) -> float:
    """Runs are compared by their ratio, so one with no good request counts as having half of one."""
    return values_of(objective, derive(run))[0] or 0.5 / duration_s(run)


def pareto_front(points: Sequence[_Point], values: Callable[[_Point], tuple[float, ...]]) -> list[_Point]:
    """Of two objectives, from the best in the first to the best in the second."""
    front: list[_Point] = []
    for point in sorted(points, key=values, reverse=True):
        if not front or values(point)[1] > values(front[-1])[1]:
            front.append(point)
    return front


def binding_limits(trials: Sequence[tuple[str, Sequence[Gate]]]) -> BindingLimit | None:
    """For named trials that all fail: the one that misses by least, and each limit's record over all."""
    failing = [(name, gates) for name, gates in trials if not all(gate.passed for gate in gates)]
    if not failing:
        return None
    closest, its_gates = min(failing, key=lambda trial: max(gate.miss for gate in trial[1]))
    missed = tuple(gate for gate in its_gates if not gate.passed)
    worst = max(missed, key=lambda gate: gate.miss)
    limits = []
    for name in dict.fromkeys(gate.name for _, gates in failing for gate in gates if not gate.passed):
        held = [gate for _, gates in trials for gate in gates if gate.name == name]
        best = min(held, key=_shortfall)
        failures = sum(not gate.passed for gate in held)
        limits.append(LimitRecord(name, failures, len(held), best.value, best.limit))
    return BindingLimit(worst.name, worst.value, worst.limit, worst.miss, closest, limits, missed)


def _shortfall(gate: Gate) -> float:
    """Below 0 for a value with room to spare."""
    if gate.value is None:
        return math.inf
    return abs(gate.value - gate.limit) * (-1 if gate.passed else 1)
