"""The size of a KV group. No torch here, so that the tuner can do these sums too."""

from dataclasses import dataclass

TARGET, DRAFT = "target", "draft"


@dataclass(frozen=True)
class KVGeometry:
    layers: int
    heads: int
    dim: int

    def bytes_per_token(self, itemsize: int, ranks: int = 1) -> int:
        """On each tensor-parallel rank. Ranks that outnumber the heads hold a copy of one each."""
        if self.heads % ranks and ranks % self.heads:
            raise ValueError(f"{self.heads} KV heads cannot be shared out among {ranks} ranks")
        return 2 * self.layers * max(self.heads // ranks, 1) * self.dim * itemsize
