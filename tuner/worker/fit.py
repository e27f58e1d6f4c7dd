"""Whether a config's layouts divide its model, and whether each rank's share fits. No weight is read."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import torch

from servetune.runtime.base.errors import BadInput
from servetune.runtime.drafts.head_files import LAYER, read_head_config
from servetune.runtime.kv.cache import KVLayout
from servetune.runtime.kv.geometry import DRAFT, KVGeometry
from servetune.runtime.models import llama
from servetune.runtime.models.attention import head_dim
from servetune.runtime.models.base import Model
from servetune.runtime.models.source import ModelSource
from servetune.runtime.parallel.layout import Indivisible, Layout
from servetune.runtime.parallel.ranks import Ranks
from servetune.runtime.weights.shards import Placement, ShapesOnly
from servetune.tuner.config.schema import Config, Seats
from servetune.tuner.worker.specs import KV_DTYPES, Role, head_files

_MOST_RANKS = 64  # that a message offers


class Outline:
    def __init__(self, config: Config, source: ModelSource) -> None:
        self._config, self._source = config, source
        files = head_files(config.draft)
        self._head = files and read_head_config(files, source.config, config.draft.layer_ids).layer

    def of(self, seats: Seats) -> tuple[Model, Mapping[str, KVGeometry], int]:
        """Rank 0's model, its KV groups and its weights' bytes. Of a head, only the layer is counted."""
        layout, section = seats.layout, seats.section
        try:
            return self._under(layout)
        except Indivisible as error:
            problem = f"{self._config.model.path}{' with this head' if self._head else ''} has {error}"
        if choices := list(self._dividing(layout, layout.tp)):
            raise BadInput(
                f"{section}.ep={layout.ep} does not suit {section}.tp={layout.tp}: {problem}. "
                f"Choose from {', '.join(map(str, choices))}."
            )
        sizes = (tp for tp in range(1, _MOST_RANKS + 1) if any(self._dividing(layout, tp)))
        raise BadInput(
            f"{section}.tp={layout.tp} does not divide the model: {problem}. "
            f"Choose from {', '.join(map(str, sizes))}."
        )

    def _under(self, layout: Layout) -> tuple[Model, Mapping[str, KVGeometry], int]:
        dtype, meta, ranks = getattr(torch, self._config.model.dtype), torch.device("meta"), Ranks(layout)
        model, size = self._source.outline(
            self._source.placement(dtype, meta, self._config.model.quantization, ranks)
        )
        if not self._head:
            return model, model.kv_groups, size
        weights = ShapesOnly(Placement(dtype, meta, ranks=ranks))
        llama.load_layer(self._head, weights, LAYER, 2 * self._head.hidden_size)
        draft = KVGeometry(1, self._head.num_key_value_heads, head_dim(self._head))
        return model, {**model.kv_groups, DRAFT: draft}, size + weights.nbytes

    def _dividing(self, layout: Layout, tp: int) -> Iterator[int]:
        """The values of ep that suit `tp` ranks."""
        for ep in (ep for ep in range(1, tp + 1) if tp % ep == 0):
            with suppress(Indivisible):
                self._under(replace(layout, tp=tp, ep=ep))
                yield ep


def check_fit(config: Config, source: ModelSource, roles: Iterable[tuple[Seats, Role | None]]) -> None:
    """A rank needs its weights, and KV for the longest request."""
    outline, on_gpu = Outline(config, source), config.device == "cuda"
    weights, kv, last = Counter[int](), Counter[int](), config.seats[0]
    for seats, role in roles:
        _, groups, size = outline.of(seats)
        last = max(last, seats, key=lambda each: each.gpus.stop)
        for gpu in seats.gpus:
            weights[gpu * on_gpu] += size
            if role:
                layout = KVLayout(
                    groups, role.page_size, KV_DTYPES[config.kv.dtype], shard=Ranks(seats.layout)
                )
                kv[gpu * on_gpu] += layout.page_bytes * role.pages_per_request
    if not weights:
        return
    fullest, needed = (weights + kv).most_common(1)[0]
    need = f"at least {needed / 1e9:.1f} GB ({weights[fullest] / 1e9:.1f} for weights)"
    if on_gpu and last.gpus.stop > (visible := torch.cuda.device_count()):
        key = "context.gpu" if last.gpus.start else f"{last.section}.tp"
        raise BadInput(
            f"{key}: this config needs {last.gpus.stop} GPUs, with {need} on each, and sees {visible}. "
            "Use fewer, or tune one rank's tiles with `bench gemm`."
        )
    # Asking another GPU for its free memory would take some of it.
    room = (
        torch.cuda.get_device_properties(fullest).total_memory
        if on_gpu
        else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    )
    if on_gpu and fullest == torch.cuda.current_device():
        torch.cuda.empty_cache()
        room = torch.cuda.mem_get_info()[0]
    if needed > room:
        raise BadInput(
            f"model.path: {config.model.path} needs {need} {'on each GPU' if on_gpu else 'of memory'}, "
            f"and there are {room / 1e9:.1f} GB. Use more GPUs (parallel.tp), fewer bits "
            "(model.quantization), or model.layers with random weights."
        )
