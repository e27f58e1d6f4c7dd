"""Steps, drifts and outliers in one metric over a series of runs.

The logs of its values are cut into pieces, each flat or sloping. Every cut and every slope must lower the
squared error by more than noise would anywhere in the series, and the cheapest such cutting is taken.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
import scipy  # its submodules take seconds, and so load only when they are used
from numpy.lib.stride_tricks import sliding_window_view

from servetune.tuner.analysis.gain import gain_within
from servetune.tuner.trials.findings import Gain

_SMALLEST_CHANGE = 0.01
_LEAST_NOISE = 0.001
_FLOOR = 0.001  # of the highest value; a collapse to 0 counts as this
_SHORTEST_PIECE, _SHORTEST_SLOPE = 2, 5
_MOST_CUTS = 500  # that are tried; a longer series offers only its likeliest places
_WIDEST_WINDOW = 512


class Shift(NamedTuple):
    kind: Literal["step", "drift", "outlier"]
    first: int
    last: int
    size: Gain


@dataclass(frozen=True)
class Fit:
    levels: np.ndarray
    noise: float
    shifts: list[Shift]


class _Piece(NamedTuple):
    start: int
    end: int
    levels: np.ndarray
    is_sloping: bool

    @property
    def edge_variance(self) -> float:
        """Of its level at either end, in units of a run's."""
        return (4 if self.is_sloping else 1) / len(self.levels)


def fit(values: Sequence[float], alpha: float) -> Fit:
    """`alpha` is the chance that a steady series shows any shift. Some value is above 0."""
    logs = np.log(np.maximum(values, _FLOOR * max(values)))
    noise, freedom = _noise(logs), 2 * (len(logs) - 1) / 3  # neighbouring differences share a run
    bar = -float(scipy.special.stdtrit(freedom, alpha / (2 * len(logs))))
    outliers, usual = _outliers(logs, noise * bar * math.sqrt(1.5))  # the neighbours are noisy too
    pieces = _pieces(np.where(outliers, usual, logs), noise, bar**2)
    levels = np.concatenate([piece.levels for piece in pieces])
    margin = noise * float(scipy.special.stdtrit(freedom, 0.975))
    shifts = [
        *_between(pieces, margin),
        *(
            Shift("outlier", n, n, gain_within(logs[n] - levels[n], margin))
            for n in np.flatnonzero(outliers).tolist()
        ),
    ]
    return Fit(np.exp(levels), noise, [each for each in shifts if abs(each.size.mean) >= _SMALLEST_CHANGE])


def _noise(logs: np.ndarray) -> float:
    """From neighbours' differences, which a drift hardly moves. Those across a large step are left out."""
    differences = np.diff(logs)
    sizes = np.abs(differences - np.median(differences))
    scale = max(float(np.percentile(sizes, 70, method="lower")), _LEAST_NOISE)
    usual = differences[sizes <= (4 + 120 / len(logs)) * scale]  # few runs may well agree by chance
    return max(float(usual.std(ddof=1)) / math.sqrt(2), _LEAST_NOISE)


def _outliers(logs: np.ndarray, least: float) -> tuple[np.ndarray, np.ndarray]:
    """Runs that lie far from their neighbours on both sides, and what those neighbours have."""
    padded = np.concatenate([[np.median(logs[1:4])], logs, [np.median(logs[-4:-1])]])
    usual = np.median(sliding_window_view(padded, 3), axis=1)
    return np.abs(logs - usual) > least, usual


def _pieces(logs: np.ndarray, noise: float, penalty: float) -> list[_Piece]:
    scaled, places = (logs - logs.mean()) / noise, np.arange(len(logs))
    cuts = _cuts_to_try(scaled)
    sums = [np.append(0, terms.cumsum())[cuts] for terms in (scaled, scaled**2, scaled * places)]
    costs, choices = np.zeros(len(cuts)), [(0, False)]
    for end in range(1, len(cuts)):
        count, middle = (cuts[end] - cuts[:end]).astype(float), (cuts[end] + cuts[:end] - 1) / 2
        total, squares, moment = (each[end] - each[:end] for each in sums)
        by_a_slope = (moment - middle * total) ** 2 / np.maximum(count * (count**2 - 1) / 12, 1) - penalty
        slopes = (by_a_slope > 0) & (count >= _SHORTEST_SLOPE)
        cost = costs[:end] + penalty + squares - total**2 / count - slopes * by_a_slope
        cost[count < _SHORTEST_PIECE] = math.inf
        start = int(cost.argmin())
        costs[end] = cost[start]
        choices.append((start, bool(slopes[start])))
    pieces, end = list[_Piece](), len(cuts) - 1
    while end:
        start, is_sloping = choices[end]
        part = slice(int(cuts[start]), int(cuts[end]))
        line = np.polynomial.Polynomial.fit(places[part], logs[part], int(is_sloping))
        pieces.insert(0, _Piece(part.start, part.stop, line(places[part]), is_sloping))
        end = start
    return pieces


def _cuts_to_try(scaled: np.ndarray) -> np.ndarray:
    """With both ends. In a long series, where the means of the runs before and after differ most."""
    count = len(scaled)
    if count <= _MOST_CUTS:
        return np.arange(count + 1)
    sums, scores, width = np.append(0, scaled.cumsum()), np.zeros(count + 1), _SHORTEST_PIECE
    at = np.arange(1, count)
    while width <= _WIDEST_WINDOW:
        start, end = np.maximum(at - width, 0), np.minimum(at + width, count)
        before, after = (sums[at] - sums[start]) / (at - start), (sums[end] - sums[at]) / (end - at)
        score = np.abs(after - before) / np.sqrt(1 / (at - start) + 1 / (end - at))
        is_a_peak = score == sliding_window_view(np.pad(score, width), 2 * width + 1).max(axis=1)
        scores[at], width = np.maximum(scores[at], score * is_a_peak), 2 * width
    return np.union1d(np.argsort(scores)[-_MOST_CUTS:], [0, count])


def _between(pieces: Sequence[_Piece], margin: float) -> Iterator[Shift]:
    for before, after in pairwise(pieces):
        jump = after.levels[0] - before.levels[-1]
        error = margin * math.sqrt(before.edge_variance + after.edge_variance)
        # Where a slope begins or ends, the pieces may miss each other by chance.
        if abs(jump) > (2 * error if before.is_sloping or after.is_sloping else 0):
            yield Shift("step", after.start, after.start, gain_within(jump, error))
    for piece in (piece for piece in pieces if piece.is_sloping):
        rise, error = piece.levels[-1] - piece.levels[0], margin * math.sqrt(12 / len(piece.levels))
        yield Shift("drift", piece.start, piece.end - 1, gain_within(rise, error))
