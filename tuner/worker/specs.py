"""Weights that stay loaded, and the engines that trials build on them."""

import gc
import math
from dataclasses import dataclass, replace
from importlib.resources import files

import torch

from servetune.runtime.base.errors import BadInput
from servetune.runtime.disaggregated.roles import GenerationRole
from servetune.runtime.drafts.eagle3 import Eagle3
from servetune.runtime.engine.loop import Engine, EngineSettings
from servetune.runtime.engine.sampling import Sampling
from servetune.runtime.kv.cache import KVCache, KVLayout
from servetune.runtime.linear.layers import GemmRoutes, route_gemms
from servetune.runtime.models.source import ModelSource
from servetune.runtime.parallel.ranks import Ranks
from servetune.runtime.scheduling.pages import pages_for
from servetune.runtime.scheduling.scheduler import reach
from servetune.runtime.tools import faults
from servetune.runtime.weights.files import ModelFiles
from servetune.tuner.config.schema import Config, DraftConfig
from servetune.tuner.trials.trial import Trial

KV_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32, "fp8": torch.float8_e4m3fn}


@dataclass(frozen=True)
class Role:
    """What sizes an engine and its KV pool."""

    settings: EngineSettings
    page_size: int
    pages: int | None
    pages_key: str

    @property
    def pages_per_request(self) -> int:
        return pages_for(reach(self.settings.context, self.settings.draft_length), self.page_size)

    def pages_within(self, fit: int) -> int:
        """Pages beyond what a full batch of the longest request takes would never be touched."""
        least = self.pages_per_request
        if self.pages is not None and self.pages < least:
            raise BadInput(
                f"{self.pages_key}: the longest request has {self.settings.context} tokens, which "
                f"{self.pages} pages cannot hold. Use at least {least}."
            )
        if (self.pages or least) > fit:
            raise BadInput(
                f"kv.memory_fraction leaves room for {fit} KV pages, and {self.pages or least} are "
                f"needed. Raise it, or {f'lower {self.pages_key}' if self.pages else 'shorten the requests'}."
            )
        return self.pages or min(fit, least * self.settings.max_batch)


def decoding_role(config: Config, context: int) -> Role:
    """The aggregated arm's engine, or the generation role's."""
    settings = EngineSettings(
        context,
        config.engine.max_batch,
        config.engine.prefill_chunk,
        config.graphs.batch_sizes,
        config.graphs.padding,
        Sampling(config.workload.temperature, config.workload.top_p),
        config.draft.tokens,
        config.engine.prefill_graphs if config.arm.name == "aggregated" else (),
    )
    return Role(settings, config.kv.page_size, config.kv.pages, "kv.pages")


def context_role(config: Config, longest_prompt: int) -> Role:
    own, shared = config.context, decoding_role(config, longest_prompt + 1).settings
    settings = replace(
        shared,
        max_batch=own.max_batch,
        prefill_chunk=own.prefill_chunk,
        graph_sizes=(),
        prefill_graphs=config.engine.prefill_graphs,
    )
    return Role(settings, own.page_size, own.kv_pages, "context.kv_pages")


def generation_role_type(config: Config) -> type[GenerationRole]:
    return faults.DropsDraftKV if config.fault == "drop_draft_kv" else GenerationRole


def head_files(draft: DraftConfig) -> ModelFiles | None:
    if draft.name == "none":
        return None
    path = draft.path or str(files("servetune.runtime.drafts").joinpath("heads", draft.name))
    return ModelFiles(path, "draft.path" if draft.path else f"draft={draft.name}")


def _check_kv_dtype(config: Config) -> None:
    if config.kv.dtype == "fp8" and config.device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        raise BadInput("kv.dtype: FP8 needs compute capability 8.9 or newer. Use kv.dtype=auto.")


class Engines:
    def __init__(self, config: Config, source: ModelSource, ranks: Ranks | None = None) -> None:
        _check_kv_dtype(config)
        self._source = source
        dtype, device = getattr(torch, config.model.dtype), torch.device(config.device)
        self.model = source.load(
            source.placement(dtype, device, config.model.quantization, ranks), config.seed
        )
        self._heads: dict[object, Eagle3] = {}
        gc.collect()
        gc.freeze()  # a full collection over transformers' modules would stall a step for 100 ms or more

    def head(self, draft: DraftConfig) -> Eagle3 | None:
        if not (found := head_files(draft)):
            return None
        if (key := (found.path, draft.layer_ids)) not in self._heads:
            self._heads[key] = Eagle3(found, self.model, self._source.config, draft.layer_ids)
        return self._heads[key]

    def gemms(self, trial: Trial) -> GemmRoutes:
        gemm, model = trial.config.gemm, self.model
        return route_gemms(gemm.backend, gemm.activations, dict(trial.tiles), model.dtype, model.device)

    def plan_pool(self, config: Config, role: Role) -> tuple[KVLayout, int, int]:
        """The pool's layout, its pages, and the pages that memory would allow without graphs."""
        _check_kv_dtype(config)  # configs that share these weights may differ in it
        head = self.head(config.draft)
        geometries = {**self.model.kv_groups, **(head.kv_groups if head else {})}
        ranks, unified = self.model.ranks, config.draft.kv == "unified"
        layout = KVLayout(geometries, role.page_size, KV_DTYPES[config.kv.dtype], unified, ranks)
        fit = ranks.least(layout.pages_that_fit(config.kv.memory_fraction, self.model.device))
        return layout, role.pages_within(fit), fit

    def build(self, trial: Trial, role: Role) -> tuple[Engine, int]:
        """The engine, and how many tokens its pool could hold if it took all the memory that it may.

        Graphs count against that memory, but point into the pool. So before a pool that might leave them no
        room, they are captured once on a small one, to learn their size.
        """
        config = trial.config
        layout, pages, fit = self.plan_pool(config, role)
        faulty = (config.fault, config.arm.name) == ("small_graph_draft_kv", "disaggregated")
        engine_type = faults.MisreadsInSmallGraphs if faulty else Engine

        def with_pool(pages: int) -> Engine:
            kv = KVCache(layout, pages, self.model.device)
            return engine_type(self.model, kv, self.gemms(trial), role.settings, self.head(config.draft))

        tight = config.device == "cuda" and 2 * pages > fit
        engine = with_pool(role.pages_per_request if tight else pages)
        fit = engine.ranks.least(max(fit - math.ceil(engine.graph_bytes / layout.page_bytes), 0))
        if (pages := role.pages_within(fit)) != engine.kv.pools[0].pages:
            del engine
            engine = with_pool(pages)
        return engine, fit * role.page_size
