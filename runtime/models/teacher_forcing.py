"""A model run over sequences that are already known, outside any engine."""

from collections.abc import Sequence

import torch

from servetune.kernels.gemm.routes import Gemm
from servetune.runtime.kv.batch import Batch
from servetune.runtime.kv.cache import KVCache, KVLayout
from servetune.runtime.models.base import Model
from servetune.runtime.scheduling.pages import pages_for

_PAGE_SIZE = 16


def run_over(
    model: Model, tokens: torch.Tensor, gemm: Gemm, kv_dtype: torch.dtype, taps: Sequence[int] = ()
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """For [rows, length] tokens: the final hidden states and the taps, each [rows, length, hidden]."""
    rows, length = tokens.shape
    pages = rows * pages_for(length, _PAGE_SIZE)
    kv = KVCache(KVLayout(model.kv_groups, _PAGE_SIZE, kv_dtype, shard=model.ranks), pages, model.device)

    def count(end: int) -> torch.Tensor:
        return torch.arange(end, dtype=torch.int32, device=model.device)

    index, starts = count(rows * length), count(rows + 1) * length
    page_tables = (count(pages) + 1).view(1, rows, -1)
    batch = Batch(tokens.flatten(), index % length, index // length, starts, starts.diff().int(), page_tables)
    hidden, tapped = model.forward(batch, kv, gemm, taps)
    return hidden.view(rows, length, -1), [tap.view(rows, length, -1) for tap in tapped]
