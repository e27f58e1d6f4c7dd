"""How much of the difference between trials each parameter accounts for.

A search changes several parameters together, so one may only seem to matter because it moved with another.
An additive model is fitted to the trials, and a parameter gets the part that no other one explains.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats

_FEWEST_SPARE_TRIALS = 3  # beyond the model's coefficients, to judge the noise by
_LEAST_ATTRIBUTED = 0.5  # of what the model explains; the rest could belong to several parameters
_ALPHA = 0.05


def importance(
    points: Sequence[Mapping[str, Any]], scores: Sequence[float], ordered: Collection[str] = ()
) -> dict[str, float]:
    """Shares that add up to 1, the largest first.

    An `ordered` parameter is a count with diminishing returns, as of graphs. The others are choices.
    """
    columns = {
        name: _columns([point[name] for point in points], name in ordered) for name in (points or [{}])[0]
    }
    varied = {name: found for name, found in columns.items() if found}
    coefficients = sum(map(len, varied.values()))
    spare = len(points) - coefficients - 1
    if not varied or spare < _FEWEST_SPARE_TRIALS:
        return {}

    def fit(names: Iterable[str]) -> tuple[float, int]:
        """The sum of squares that is left, and the rank."""
        design = np.array([[1.0] * len(points), *(column for name in names for column in varied[name])]).T
        solution, _, rank, _ = np.linalg.lstsq(design, scores)
        return float(np.square(design @ solution - scores).sum()), int(rank)

    (total, _), (noise, rank) = fit([]), fit(varied)
    explained = total - noise
    is_real = explained / coefficients > stats.f.ppf(1 - _ALPHA, coefficients, spare) * noise / spare
    own = {name: max(fit(varied.keys() - {name})[0] - noise, 0.0) for name in varied}
    is_attributed = rank == coefficients + 1 and sum(own.values()) > _LEAST_ATTRIBUTED * explained
    if not (is_real and is_attributed and len(set(scores)) > 1):
        return {}
    return {name: own[name] / sum(own.values()) for name in sorted(own, key=own.__getitem__, reverse=True)}


def _columns(values: Sequence[Any], is_ordered: bool) -> list[list[float]]:
    """One for each value but the first, or one of the counts' reciprocals. None if it never varied."""
    _, *others = dict.fromkeys(values)
    if others and is_ordered:
        return [[1 / value for value in values]]
    return [[float(value == other) for value in values] for other in others]
