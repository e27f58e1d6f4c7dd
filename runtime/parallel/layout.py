"""How one role's model is shared out among its ranks. No torch here."""

from dataclasses import dataclass
from typing import NamedTuple


class Indivisible(ValueError):
    """It says what cannot be shared out, such as "9 attention heads"."""


class Cut(NamedTuple):
    """A dimension, and the stretch of it that one rank holds."""

    whole: int
    start: int
    size: int

    @classmethod
    def of(cls, size: "Cut | int") -> "Cut":
        return size if isinstance(size, Cut) else cls(size, 0, size)

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.size)

    def times(self, factor: int) -> "Cut":
        return Cut(self.whole * factor, self.start * factor, self.size * factor)


@dataclass(frozen=True)
class Layout:
    """The experts form `ep` groups, and the ranks of a group split each of its experts."""

    tp: int = 1
    ep: int = 1
    attention_dp: bool = False

    @property
    def replicas(self) -> int:
        """That serve requests of their own."""
        return self.tp if self.attention_dp else 1

    @property
    def split(self) -> int:
        """Ranks that share all weights but the experts'."""
        return self.tp // self.replicas


@dataclass(frozen=True)
class Shard:
    layout: Layout = Layout()
    rank: int = 0

    def dense(self, size: int, what: str) -> Cut:
        return _even(size, self.rank % self.layout.split, self.layout.split, what)

    def kv_heads(self, count: int) -> Cut:
        """Ranks that outnumber the heads hold a copy of one each."""
        ways = self.layout.split
        if ways % count:
            return self.dense(count, "KV heads")
        return Cut(count, self.rank % ways // (ways // count), 1)

    def vocabulary(self, size: int) -> Cut:
        """The last rank's may be shorter."""
        each = -(-size // self.layout.split)
        start = min(self.rank % self.layout.split * each, size)
        return Cut(size, start, min(each, size - start))

    def experts(self, count: int) -> Cut:
        return _even(count, self.rank * self.layout.ep // self.layout.tp, self.layout.ep, "experts")

    def expert_width(self, width: int) -> Cut:
        ways = self.layout.tp // self.layout.ep
        return _even(width, self.rank % ways, ways, "channels of an expert")


def _even(size: int, index: int, ways: int, what: str) -> Cut:
    if size % ways:
        raise Indivisible(f"{size} {what}")
    return Cut(size, index * size // ways, size // ways)
