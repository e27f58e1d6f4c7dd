"""A draft length for each batch size."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

# Pairs of the largest batch and its draft length, by rising batch. Past the last, that length holds.
DraftSchedule = tuple[tuple[int, int], ...]


class DecodeShape(NamedTuple):
    """What one decode graph serves."""

    size: int
    drafts: int

    @property
    def tokens(self) -> int:
        return self.size * (1 + self.drafts)


def length_at(schedule: DraftSchedule, batch: int) -> int:
    return next((length for largest, length in schedule if batch <= largest), schedule[-1][1])


def merged(steps: Iterable[tuple[int, int]]) -> DraftSchedule:
    """The same schedule in the fewest pairs."""
    pairs = list(steps)
    following = [*(length for _, length in pairs[1:]), None]
    return tuple(pair for pair, after in zip(pairs, following, strict=True) if pair[1] != after)


def decode_shapes(
    schedule: DraftSchedule, sizes: Sequence[int], padding: bool, max_batch: int
) -> list[DecodeShape]:
    """A padded size takes a graph for each length among the batches that it serves."""
    shapes, below = set(), 0
    for size in sorted(sizes):
        largest = min(size, max_batch)
        ends = (end for end, _ in schedule if padding and below < end < largest)
        shapes |= {DecodeShape(size, length_at(schedule, batch)) for batch in (*ends, largest)}
        below = size
    return sorted(shapes)
