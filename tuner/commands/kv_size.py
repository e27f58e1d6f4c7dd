"""`servetune kv-size`: what a token's KV takes on each rank, with no model loaded."""

from collections.abc import Mapping
from typing import Any

from servetune.runtime.errors import BadInput
from servetune.runtime.kv_geometry import KVGeometry
from servetune.tuner import auto
from servetune.tuner.console import results


def run(given: Mapping[str, Any]) -> None:
    size = auto.settle(given).kv_size
    lines = [f"KV bytes per token per rank: layers={size.layers}, head_dim={size.head_dim}, TP{size.tp}"]
    for heads in reversed(size.kv_heads):
        try:
            wide, narrow = (
                KVGeometry(size.layers, heads, size.head_dim).bytes_per_token(n, size.tp) for n in (2, 1)
            )
        except ValueError as error:
            raise BadInput(f"kv_size.tp: {error}. Use a divisor or a multiple of {heads}.") from None
        lines.append(f"{heads:>4} KV heads: {wide} in bfloat16, {narrow} in FP8")
    results.print("\n".join(lines))
