"""From an `EngineSpec` to an engine."""

import atexit
import gc
import math

import torch

from servetune.kernels.gemm.routes import GemmRoutes, route_gemms
from servetune.runtime.base.errors import BadInput
from servetune.runtime.drafts.base import Drafter, drafter_module
from servetune.runtime.drafts.table import DraftSpec
from servetune.runtime.engine.loop import Engine
from servetune.runtime.engine.spec import EngineSpec, GemmSpec, ModelSpec
from servetune.runtime.kv.cache import KV_DTYPES, KVCache, KVLayout
from servetune.runtime.models.source import ModelSource
from servetune.runtime.parallel.ranks import Ranks
from servetune.runtime.scheduling.pages import pages_for

# A cache fills its pool in the end, and a host's memory is not ours alone.
_HOST_POOL_BYTES, _HOST_POOL_TOKENS = 4 << 30, 1 << 20


def build_engine(spec: EngineSpec) -> Engine:
    """On a single rank. To build several engines on the same weights, keep an `EngineBuilder`."""
    return EngineBuilder(spec.model).build(spec)[0]


def check_kv_dtype(spec: EngineSpec) -> None:
    if (spec.kv_dtype, spec.model.device) == ("fp8", "cuda") and torch.cuda.get_device_capability() < (8, 9):
        raise BadInput("kv.dtype: FP8 needs compute capability 8.9 or newer. Use kv.dtype=auto.")


class EngineBuilder:
    """One rank's weights, which stay loaded for all the engines that are built on them."""

    def __init__(self, spec: ModelSpec, ranks: Ranks | None = None) -> None:
        self.source = source = ModelSource(spec.path, spec.random_weights, spec.layers, spec.revision)
        dtype, device = getattr(torch, spec.dtype), torch.device(spec.device)
        self.model = source.load(source.placement(dtype, device, spec.quantization, ranks), spec.seed)
        self._drafters: dict[DraftSpec, Drafter] = {}
        gc.collect()
        gc.freeze()  # a full collection over transformers' modules would stall a step for 100 ms or more
        atexit.register(gc.unfreeze)  # or Triton reports what was frozen as leaked

    def drafter(self, spec: DraftSpec | None) -> Drafter | None:
        if spec is None:
            return None
        if spec not in self._drafters:
            self._drafters[spec] = drafter_module(spec).load(spec, self.model, self.source.config)
        return self._drafters[spec]

    def gemms(self, spec: GemmSpec) -> GemmRoutes:
        model, backend = self.model, spec.backend
        # The vendor's kernel is one of FP8's tiles, so those serve every step.
        if backend == "auto" and any(shape.is_fp8 for shape in model.gemms()):
            backend = "triton"
        return route_gemms(backend, spec.activations, dict(spec.tiles), model.dtype, model.device)

    def kv_layout(self, spec: EngineSpec) -> KVLayout:
        drafter, ranks = self.drafter(spec.draft), self.model.ranks
        geometries = {**self.model.kv_groups, **(drafter.kv_groups if drafter else {})}
        return KVLayout(geometries, spec.kv.page_size, KV_DTYPES[spec.kv_dtype], spec.kv.unified, ranks)

    def plan_pool(self, spec: EngineSpec) -> tuple[KVLayout, int, int]:
        """The KV pool's layout, its pages, and the pages that memory would allow without graphs."""
        check_kv_dtype(spec)
        layout = self.kv_layout(spec)
        fit = self.model.ranks.least(layout.pages_that_fit(spec.kv.memory_fraction, self.model.device))
        return layout, _pages_within(spec, layout, fit), fit

    def build(self, spec: EngineSpec, engine_type: type[Engine] = Engine) -> tuple[Engine, int]:
        """The engine, and how many tokens its pool could hold if it took all the memory that it may.

        Graphs count against that memory, but point into the pool. So before a pool that might leave them no
        room, they are captured once on a small one, to learn their size.
        """
        layout, pages, fit = self.plan_pool(spec)

        def with_pool(pages: int) -> Engine:
            kv = KVCache(layout, pages, self.model.device)
            return engine_type(self.model, kv, self.gemms(spec.gemm), spec.settings, self.drafter(spec.draft))

        is_tight = spec.model.device == "cuda" and 2 * pages > fit
        engine = with_pool(spec.pages_per_request if is_tight else pages)
        fit = engine.ranks.least(max(fit - math.ceil(engine.graph_bytes / layout.page_bytes), 0))
        pages = _pages_within(spec, layout, fit)
        if pages != engine.kv.pools[0].pages:
            del engine
            engine = with_pool(pages)
        return engine, fit * spec.kv.page_size


def _pages_within(spec: EngineSpec, layout: KVLayout, fit: int) -> int:
    asked, least, key = spec.kv.pages, spec.pages_per_request, spec.kv.pages_key
    if asked is not None and asked < least:
        raise BadInput(
            f"{key}: the longest request has {spec.settings.context} tokens, which "
            f"{asked} pages cannot hold. Use at least {least}."
        )
    if (asked or least) > fit:
        mend = f"lower {key}" if asked else "shorten the requests"
        raise BadInput(
            f"kv.memory_fraction leaves room for {fit} KV pages, and {asked or least} are "
            f"needed. Raise it, or {mend}."
        )
    return asked or min(fit, _pages_of_use(spec, layout) or fit)


def _pages_of_use(spec: EngineSpec, layout: KVLayout) -> int | None:
    """Any more would never be touched. None if there is no such limit."""
    least, cached = spec.pages_per_request, spec.kv.cache_tokens if spec.settings.prefix_cache else 0
    if cached is not None:
        return least * spec.settings.max_batch + pages_for(cached, layout.page_size)
    if spec.model.device == "cuda":
        return None
    return max(least, min(_HOST_POOL_BYTES // layout.page_bytes, _HOST_POOL_TOKENS // layout.page_size))
