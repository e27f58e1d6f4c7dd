"""From the tuner's config to the runtime's own values."""

from dataclasses import replace
from functools import cache
from typing import cast

from servetune.kernels.gemm.tiles import Tiles
from servetune.kernels.shapes.gemm import Quantization
from servetune.runtime.disaggregated.roles import GenerationRole
from servetune.runtime.drafts.table import DraftSpec
from servetune.runtime.engine.loop import Engine
from servetune.runtime.engine.spec import EngineSettings, EngineSpec, GemmSpec, KVSpec, ModelSpec, Sampling
from servetune.runtime.models.source import ModelSource
from servetune.runtime.tools import faults
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serving import DraftConfig, ModelConfig

_opened_source = cache(ModelSource)


def open_source(model: ModelConfig) -> ModelSource:
    """Raises BadInput for a model that our runtime lacks."""
    return _opened_source(model.path, model.random_weights, model.layers, model.revision)


def model_spec(config: Config) -> ModelSpec:
    model = config.model
    return ModelSpec(
        model.path,
        config.device,
        model.dtype,
        cast(Quantization, model.quantization),
        model.random_weights,
        model.layers,
        config.seed,
        model.revision,
    )


def draft_spec(draft: DraftConfig) -> DraftSpec | None:
    return (
        None if draft.name == "none" else DraftSpec(draft.name, draft.path, draft.layer_ids, draft.revision)
    )


def engine_spec(config: Config, context: int, tiles: Tiles = (), context_role: bool = False) -> EngineSpec:
    """Of the engine that decodes, or else of the context role's. `context` is its longest request."""
    settings = EngineSettings(
        context,
        config.engine.max_batch,
        config.engine.prefill_chunk,
        config.graphs.batch_sizes,
        config.graphs.padding,
        Sampling(config.workload.temperature, config.workload.top_p),
        config.draft.tokens,
        config.engine.prefill_graphs if context_role or config.arm.name == "aggregated" else (),
    )
    kv = KVSpec(
        config.kv.dtype,
        config.kv.page_size,
        config.kv.pages,
        config.kv.memory_fraction,
        config.draft.kv == "unified",
    )
    if context_role:
        own = config.context
        settings = replace(settings, max_batch=own.max_batch, prefill_chunk=own.prefill_chunk, graph_sizes=())
        kv = replace(kv, page_size=own.page_size, pages=own.kv_pages, pages_key="context.kv_pages")
    gemm = GemmSpec(config.gemm.backend, config.gemm.activations, tiles)
    return EngineSpec(model_spec(config), settings, draft_spec(config.draft), kv, gemm)


def engine_type(config: Config) -> type[Engine]:
    is_faulty = (config.fault, config.arm.name) == ("small_graph_draft_kv", "disaggregated")
    return faults.MisreadsInSmallGraphs if is_faulty else Engine


def generation_role_type(config: Config) -> type[GenerationRole]:
    return faults.DropsDraftKV if config.fault == "drop_draft_kv" else GenerationRole
