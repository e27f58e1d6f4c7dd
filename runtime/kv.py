"""The KV cache: named groups, each with a geometry of its own, over one numbering of pages."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class KVGeometry:
    layers: int
    heads: int
    dim: int
    dtype: torch.dtype

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.layers * self.heads * self.dim * self.dtype.itemsize


class KVCache:
    def __init__(
        self, geometries: Mapping[str, KVGeometry], pages: int, page_size: int, device: torch.device
    ) -> None:
        self.pages = pages  # besides the padding page
        self.page_size = page_size
        self._groups = {
            name: torch.empty(g.layers, 2, pages + 1, page_size, g.heads, g.dim, dtype=g.dtype, device=device)
            for name, g in geometries.items()
        }
        # Indexing costs microseconds, which every layer of an eager step would pay.
        self._layers = {
            name: [(keys, values) for keys, values in pool] for name, pool in self._groups.items()
        }

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pool in self._groups.values())

    def layer(self, group: str, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values, each [pages, page size, heads, dim]."""
        return self._layers[group][index]


def pages_that_fit(
    geometries: Mapping[str, KVGeometry], page_size: int, memory_fraction: float, device: torch.device
) -> int:
    """How many pages fit in a fraction of the GPU memory that is free now, or of the host's memory."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        available = torch.cuda.mem_get_info(device)[0]
    else:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    page_bytes = page_size * sum(geometry.bytes_per_token for geometry in geometries.values())
    return max(int(available * memory_fraction) // page_bytes - 1, 0)
