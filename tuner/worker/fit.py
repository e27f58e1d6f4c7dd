"""Whether a config's layouts divide its model, and whether each rank's share fits. No weight is read."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import torch

from servetune.runtime.base.errors import BadInput
from servetune.runtime.drafts.base import drafter_module
from servetune.runtime.engine.spec import EngineSpec
from servetune.runtime.kv.cache import KV_DTYPES, KVLayout, available_bytes
from servetune.runtime.kv.geometry import KVGeometry
from servetune.runtime.models.base import Model
from servetune.runtime.parallel.layout import Indivisible, Layout
from servetune.runtime.parallel.ranks import Ranks
from servetune.runtime.weights.shards import Placement
from servetune.tuner.config.schema import Config, RolePlacement
from servetune.tuner.worker.specs import draft_spec, model_spec, open_source

_MOST_RANKS = 64  # that a message offers


class Outline:
    def __init__(self, config: Config) -> None:
        self._config, self._source = config, open_source(config.model)
        draft = draft_spec(config.draft)
        self._drafter = drafter_module(draft).outline(draft, self._source.config) if draft else None

    def of(self, placement: RolePlacement) -> tuple[Model, Mapping[str, KVGeometry], int]:
        """Rank 0's model, its KV groups and its weights' bytes."""
        layout, section = placement.layout, placement.section
        try:
            return self._under(layout)
        except Indivisible as error:
            problem = f"{self._config.model.path}{' with this head' if self._drafter else ''} has {error}"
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
            self._source.placement(dtype, meta, model_spec(self._config).quantization, ranks)
        )
        if not self._drafter:
            return model, model.kv_groups, size
        draft_groups, draft_size = self._drafter(Placement(dtype, meta, ranks=ranks))
        return model, {**model.kv_groups, **draft_groups}, size + draft_size

    def _dividing(self, layout: Layout, tp: int) -> Iterator[int]:
        """The values of ep that suit `tp` ranks."""
        for ep in (ep for ep in range(1, tp + 1) if tp % ep == 0):
            with suppress(Indivisible):
                self._under(replace(layout, tp=tp, ep=ep))
                yield ep


def check_fit(config: Config, roles: Iterable[tuple[RolePlacement, EngineSpec | None]]) -> None:
    """A rank needs its weights, and KV for the longest request."""
    outline, on_gpu = Outline(config), config.device == "cuda"
    weights, kv, last = Counter[int](), Counter[int](), config.placements[0]
    for placement, spec in roles:
        _, groups, size = outline.of(placement)
        last = max(last, placement, key=lambda each: each.gpus.stop)
        for gpu in placement.gpus:
            memory = gpu if on_gpu else 0  # on a CPU, all ranks share one
            weights[memory] += size
            if spec:
                layout = KVLayout(
                    groups, spec.kv.page_size, KV_DTYPES[spec.kv_dtype], shard=Ranks(placement.layout)
                )
                kv[memory] += layout.page_bytes * spec.pages_per_request
    if not weights:
        return
    fullest, needed = (weights + kv).most_common(1)[0]
    need = f"at least {needed / 1e9:.1f} GB ({weights[fullest] / 1e9:.1f} for weights)"
    visible = torch.cuda.device_count() if on_gpu else 0
    if on_gpu and last.gpus.stop > visible:
        key = "context.gpu" if last.gpus.start else f"{last.section}.tp"
        raise BadInput(
            f"{key}: this config needs {last.gpus.stop} GPUs, with {need} on each, and sees {visible}. "
            "Use fewer, or tune one rank's tiles with `bench gemm`."
        )
    if on_gpu and fullest != torch.cuda.current_device():
        # Asking another GPU for its free memory would take some of it.
        room = torch.cuda.get_device_properties(fullest).total_memory
    else:
        room = available_bytes(torch.device("cuda", fullest) if on_gpu else torch.device("cpu"))
    if needed > room:
        raise BadInput(
            f"model.path: {config.model.path} needs {need} {'on each GPU' if on_gpu else 'of memory'}, "
            f"and there are {room / 1e9:.1f} GB. Use more GPUs (parallel.tp), fewer bits "
            "(model.quantization), or model.layers with random weights."
        )
