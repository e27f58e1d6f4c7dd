"""`servetune kv-size`: what a token's KV takes on each rank, with no model loaded."""

from servetune.runtime.base.errors import BadInput
from servetune.runtime.kv.geometry import KVGeometry
from servetune.runtime.parallel.layout import Indivisible, Layout, Shard
from servetune.tuner.base.console import results
from servetune.tuner.jobs.invocation import Invocation


def run(invocation: Invocation) -> None:
    size = invocation.given.provisional.kv_size
    lines = [f"KV bytes per token per rank: layers={size.layers}, head_dim={size.head_dim}, TP{size.tp}"]
    for heads in reversed(size.kv_heads):
        try:
            own = KVGeometry(size.layers, heads, size.head_dim).on(Shard(Layout(size.tp)))
        except Indivisible as error:
            raise BadInput(
                f"kv_size.tp: {error} cannot be shared out among {size.tp} ranks. "
                f"Use a divisor or a multiple of {heads}."
            ) from None
        wide, narrow = own.bytes_per_token(2), own.bytes_per_token(1)
        lines.append(f"{heads:>4} KV heads: {wide} in bfloat16, {narrow} in FP8")
    results.print("\n".join(lines))
