"""The size of a KV group. No torch here, so that the tuner can do these sums too."""

from dataclasses import dataclass, replace

from servetune.runtime.parallel.layout import Shard

TARGET, INDEX, DRAFT = "target", "index", "draft"


@dataclass(frozen=True)
class KVGeometry:
    layers: int
    heads: int
    dim: int
    parts: int = 2  # keys and values; an indexer has keys alone

    def on(self, shard: Shard) -> "KVGeometry":
        return replace(self, heads=shard.kv_heads(self.heads).size)

    def bytes_per_token(self, itemsize: int) -> int:
        return self.parts * self.layers * self.heads * self.dim * itemsize
