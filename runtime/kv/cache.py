"""The KV cache: named groups, each with a geometry of its own.

The draft's group has smaller pages than the target's. Either a manager of its own hands them out, or
they are a view of room that is set aside inside each of the target's pages.
"""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from servetune.kernels.attention.paged import PagedRows
from servetune.runtime.kv.batch import Batch
from servetune.runtime.kv.geometry import DRAFT, KVGeometry
from servetune.runtime.parallel.layout import Shard
from servetune.runtime.scheduling.pages import PADDING_PAGE, Pool

KV_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32, "fp8": torch.float8_e4m3fn}
_GATHERED_AT_A_TIME = 2048  # tokens. Indexing copies them, and a full pool leaves little memory for that


def available_bytes(device: torch.device) -> int:
    """The GPU memory that is free now, or the host's memory."""
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


@dataclass(frozen=True)
class KVLayout:
    whole: Mapping[str, KVGeometry]  # with the heads of all ranks, and the draft's group last
    page_size: int
    dtype: torch.dtype
    unified: bool = False
    shard: Shard = field(default_factory=Shard)

    @cached_property
    def geometries(self) -> Mapping[str, KVGeometry]:
        return {name: geometry.on(self.shard) for name, geometry in self.whole.items()}

    @property
    def of_all_ranks(self) -> "KVLayout":
        return replace(self, shard=Shard())

    @property
    def subpages(self) -> int:
        """Draft pages that cover the tokens of one target page."""
        return math.gcd(self.page_size, 4)

    def bytes_per_token(self, group: str) -> int:
        return self.geometries[group].bytes_per_token(self.dtype.itemsize) if group in self.geometries else 0

    def payload_bytes(self, tokens: int) -> int:
        return tokens * sum(map(self.bytes_per_token, self.geometries))

    def parts(self, payload: torch.Tensor, tokens: int) -> dict[str, torch.Tensor]:
        """Each group's [layers, parts, tokens, heads, ...], as int16: head sizes are even."""
        sizes = [tokens * self.bytes_per_token(name) for name in self.geometries]
        return {
            name: part.view(torch.int16).view(geometry.layers, geometry.parts, tokens, geometry.heads, -1)
            for (name, geometry), part in zip(self.geometries.items(), payload.split(sizes), strict=True)
        }

    @property
    def page_bytes(self) -> int:
        """Of all groups, for one target page's tokens."""
        if not (self.unified and DRAFT in self.geometries):
            return self.payload_bytes(self.page_size)
        draft = self.geometries[DRAFT]
        subpage = self.page_size // self.subpages * draft.heads * draft.dim * self.dtype.itemsize
        return math.ceil(self.payload_bytes(self.page_size) / subpage) * subpage

    def pages_that_fit(self, memory_fraction: float, device: torch.device) -> int:
        return max(int(available_bytes(device) * memory_fraction) // self.page_bytes - 1, 0)


@dataclass(frozen=True)
class Addresses:
    """Where a batch's tokens go in one group, and where its rows' contexts are."""

    pages: torch.Tensor
    offsets: torch.Tensor
    rows: PagedRows


class _Group:
    def __init__(self, data: torch.Tensor, pool: int, subpages: int = 1, stride: int = 1) -> None:
        """Page p of the pool holds this group's pages p * stride + j, for each j below `subpages`."""
        self.data = data  # [layers, parts, pages, page size, heads, dim]
        # Indexing costs microseconds, which every layer of an eager step would pay.
        self.layers = [tuple(parts) for parts in data]
        self._pool, self._stride = pool, stride
        self._subpages = torch.arange(subpages, dtype=torch.int32, device=data.device)

    def locate(
        self, page_tables: torch.Tensor, row: torch.Tensor | int, positions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The rows' tables of this group's own pages, and each position's page and offset."""
        table, page_size = page_tables[self._pool], self.data.shape[3]
        if self._stride > 1:
            table = torch.add(self._subpages, table[..., None], alpha=self._stride).flatten(1)
        return table, table[row, positions // page_size], positions % page_size


class KVCache:
    def __init__(self, layout: KVLayout, pages: int, device: torch.device) -> None:
        """`pages` counts the target's, besides the padding page."""
        self.layout = layout
        self.pools = [Pool(pages, layout.page_size)]
        self.nbytes = (pages + 1) * layout.page_bytes
        self._device = device
        if layout.unified and DRAFT in layout.geometries:
            self._groups = self._unified_groups(pages + 1)
        else:
            if DRAFT in layout.geometries:
                self.pools.append(Pool(pages * layout.subpages, layout.page_size // layout.subpages))
            self._groups = {name: self._own_group(name, int(name == DRAFT)) for name in layout.geometries}
        for group in self._groups.values():
            group.data[:, :, PADDING_PAGE].zero_()

    def layer(self, group: str, index: int) -> tuple[torch.Tensor, ...]:
        """Keys, and values if it has them, each [pages, page size, heads, dim]."""
        return self._groups[group].layers[index]

    def address(self, group: str, batch: Batch) -> Addresses:
        table, pages, offsets = self._groups[group].locate(batch.page_tables, batch.row, batch.positions)
        return Addresses(pages, offsets, PagedRows(batch.query_starts, batch.lengths, table))

    def gather(self, page_tables: torch.Tensor, length: int, payload: torch.Tensor) -> None:
        """Copies one request's KV, group after group, into bytes that do not depend on the paging."""
        for data, pages, offsets, part in self._parts(page_tables, length, payload):
            for start in range(0, length, _GATHERED_AT_A_TIME):
                span = slice(start, start + _GATHERED_AT_A_TIME)
                part[:, :, span] = data[:, :, pages[span], offsets[span]]

    def scatter(self, page_tables: torch.Tensor, length: int, payload: torch.Tensor) -> None:
        for data, pages, offsets, part in self._parts(page_tables, length, payload):
            data[:, :, pages, offsets] = part

    def _parts(
        self, page_tables: torch.Tensor, length: int, payload: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]]:
        positions = torch.arange(length, device=self._device)
        for name, part in self.layout.parts(payload, length).items():
            _, pages, offsets = self._groups[name].locate(page_tables, 0, positions)
            yield self._groups[name].data.view(torch.int16), pages, offsets, part

    def _own_group(self, name: str, pool: int) -> _Group:
        geometry, paging = self.layout.geometries[name], self.pools[pool]
        shape = (
            geometry.layers,
            geometry.parts,
            paging.pages + 1,
            paging.page_size,
            geometry.heads,
            geometry.dim,
        )
        return _Group(torch.empty(shape, dtype=self.layout.dtype, device=self._device), pool)

    def _unified_groups(self, pages: int) -> dict[str, _Group]:
        """Each page holds the target's groups, then padding up to a whole sub-page, then the draft's."""
        layout, subpages = self.layout, self.layout.subpages
        page = layout.page_bytes // layout.dtype.itemsize
        memory = torch.empty(pages * page, dtype=layout.dtype, device=self._device)

        def view(geometry: KVGeometry, count: int, tokens: int, page_stride: int, start: int) -> torch.Tensor:
            token = geometry.heads * geometry.dim
            keys = layout.page_size * token
            shape = (geometry.layers, geometry.parts, count, tokens, geometry.heads, geometry.dim)
            return memory.as_strided(
                shape, (geometry.parts * keys, keys, page_stride, token, geometry.dim, 1), start
            )

        draft, tokens = layout.geometries[DRAFT], layout.page_size // subpages
        subpage = tokens * draft.heads * draft.dim
        stride, start = page // subpage, page - 2 * draft.layers * subpages * subpage
        # The view counts its own pages, from its own base: the target's count would cut it short.
        count = (pages - 1) * stride + subpages
        groups, taken = {}, 0
        for name, geometry in layout.geometries.items():
            if name != DRAFT:
                groups[name] = _Group(view(geometry, pages, layout.page_size, page, taken), 0)
                taken += layout.page_size * geometry.bytes_per_token(1)
        return groups | {DRAFT: _Group(view(draft, count, tokens, subpage, start), 0, subpages, stride)}
