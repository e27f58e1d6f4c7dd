"""How KV crosses from the context role to the generation role: through one of a few staging buffers.

On a GPU both processes map the same buffers by CUDA IPC. On the CPU each has its own, and gloo copies.
"""

import os
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

CONTEXT_RANK, GENERATION_RANK = 0, 1


class Channel(Protocol):
    buffers: torch.Tensor  # uint8 [buffers, bytes]

    def send(self, index: int, size: int) -> None:
        """After this, the other role may be told of the buffer."""

    def receive(self, index: int, size: int) -> None: ...


class IpcChannel:
    def __init__(self, buffers: torch.Tensor) -> None:
        self.buffers = buffers

    def handle(self) -> Any:
        """Names the memory for the other process. It holds none of the data."""
        return reduce_tensor(self.buffers)[1]

    @classmethod
    def open(cls, handle: Any) -> "IpcChannel":
        return cls(rebuild_cuda_tensor(*handle))

    def send(self, index: int, size: int) -> None:
        torch.cuda.current_stream().synchronize()

    def receive(self, index: int, size: int) -> None:
        """The bytes are in place already."""


class GlooChannel:
    def __init__(self, buffers: torch.Tensor, rendezvous: str, rank: int) -> None:
        """Waits for the other role to name the same rendezvous file."""
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        self.buffers = buffers
        self._group: Any = dist.ProcessGroupGloo(dist.FileStore(rendezvous, 2), rank, 2, timedelta(minutes=2))
        self._sending: dict[int, Any] = {}  # dropping a send would cancel it

    def send(self, index: int, size: int) -> None:
        self._sending[index] = self._group.send([self.buffers[index, :size]], GENERATION_RANK, index)

    def receive(self, index: int, size: int) -> None:
        self._group.recv([self.buffers[index, :size]], CONTEXT_RANK, index).wait()
