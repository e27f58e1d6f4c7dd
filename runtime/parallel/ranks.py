"""What passes between the ranks of one role: over NCCL on GPUs, and over gloo on the CPU."""

import os
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from servetune.runtime.base.errors import PeerLost
from servetune.runtime.parallel.layout import Layout, Shard

# Ranks may end their downloads far apart. A rank that dies or hangs is found sooner, by whoever started it.
_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class Ranks(Shard):
    """Unconnected, it serves a single rank, or tells the shapes of any."""

    _host: Any = field(default=None, compare=False)
    _device: Any = field(default=None, compare=False)

    @classmethod
    def connect(cls, layout: Layout, rank: int, rendezvous: str, device: torch.device) -> "Ranks":
        """Waits for all ranks to name the same file. They share a machine, so nothing listens outside it."""
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")
        store = dist.FileStore(rendezvous, layout.tp)
        store.set_timeout(_TIMEOUT)
        host = dist.ProcessGroupGloo(dist.PrefixStore("host", store), rank, layout.tp, _TIMEOUT)
        if device.type != "cuda":
            return cls(layout, rank, host, host)
        nccl = dist.ProcessGroupNCCL(store, rank, layout.tp, dist.ProcessGroupNCCL.Options())
        return cls(layout, rank, host, nccl)

    def largest(self, *counts: int) -> list[int]:
        """Of each count, over all ranks. It does not wait for the device."""
        if not self._host:
            return list(counts)
        values, options = torch.tensor(counts), dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp(dist.ReduceOp.MAX)
        _finish(self._host.allreduce, [values], options)
        return values.tolist()

    def least(self, count: int) -> int:
        return -self.largest(-count)[0]

    def sum(self, x: torch.Tensor) -> torch.Tensor:
        """In place."""
        _finish(self._device.allreduce, [x])
        return x

    def gather(self, x: torch.Tensor) -> torch.Tensor:
        """Every rank's x, stacked."""
        stacked = x.new_empty(self.layout.tp, *x.shape)
        _finish(self._device.allgather, [list(stacked)], [x.contiguous()])
        return stacked

    def sum_and_deal(self, x: torch.Tensor) -> torch.Tensor:
        """This rank's part of the sum of [ranks, ...]."""
        own = torch.empty_like(x[0])
        _finish(self._device.reduce_scatter, [own], [list(x)], dist.ReduceScatterOptions())
        return own

    def send(self, x: torch.Tensor, rank: int) -> None:
        _finish(self._device.send, [x], rank, 0)

    def receive(self, x: torch.Tensor, rank: int) -> torch.Tensor:
        _finish(self._device.recv, [x], rank, 0)
        return x


def _finish(operation: Any, *arguments: object) -> None:
    """On a GPU this orders the streams, and the host goes on."""
    try:
        operation(*arguments).wait()
    except RuntimeError as error:
        raise PeerLost(f"{PeerLost.WORDS}: {error}") from None
