"""From the tuner's config to the runtime's own values."""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, cast

from servetune.kernels.gemm.tiles import Tiles
from servetune.kernels.shapes.gemm import Quantization
from servetune.runtime.disaggregated.roles import GenerationRole
from servetune.runtime.drafts.table import DraftSpec
from servetune.runtime.engine.loop import Engine
from servetune.runtime.engine.spec import EngineSettings, EngineSpec, GemmSpec, KVSpec, ModelSpec
from servetune.runtime.models.source import ModelSource
from servetune.runtime.tools import faults
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serving import DraftConfig, ModelConfig

_CONTEXT_ROLES_SHARE = 1 / 3  # of a GPU that also holds the other role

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
    if not draft.tokens:
        return None
    return DraftSpec(
        draft.name, draft.path, draft.layer_ids, draft.revision, (draft.min_match, draft.max_match)
    )


@dataclass(frozen=True)
class Demand:
    """What the engines will be asked for."""

    context: int  # the longest request, prompt and output together
    longest_prompt: int
    samples: bool  # some request does more than take the argmax
    tokens: int | None = None  # of all requests together, if there is an end to them


class RoleSpecs(NamedTuple):
    decoding: EngineSpec
    prefilling: EngineSpec  # of the context role, whose requests end at their first token


def engine_spec(config: Config, context: int, tiles: Tiles = (), samples: bool = False) -> EngineSpec:
    """Of the engine that decodes, with no prefix cache. `context` is its longest request."""
    settings = EngineSettings(
        context,
        config.engine.max_batch,
        config.engine.prefill_chunk,
        config.graphs.batch_sizes,
        config.graphs.padding,
        samples,
        config.draft.tokens,
        config.engine.prefill_graphs if config.arm.name == "aggregated" else (),
        draft_schedule=config.draft.steps if config.draft.follows_the_load else (),
    )
    kv = KVSpec(
        config.kv.dtype,
        config.kv.page_size,
        config.kv.pages,
        config.kv.memory_fraction,
        config.draft.kv == "unified",
    )
    gemm = GemmSpec(config.gemm.backend, config.gemm.activations, tiles)
    return EngineSpec(model_spec(config), settings, draft_spec(config.draft), kv, gemm)


def role_specs(config: Config, demand: Demand, tiles: Tiles = ()) -> RoleSpecs:
    """The prefix cache belongs to the role that prefills."""
    plain, own = engine_spec(config, demand.context, tiles, demand.samples), config.context
    caching = replace(
        plain,
        settings=replace(plain.settings, prefix_cache=config.kv.prefix_cache),
        kv=replace(plain.kv, cache_tokens=demand.tokens),
    )
    settings = replace(
        caching.settings,
        context=demand.longest_prompt + 1,
        max_batch=own.max_batch,
        prefill_chunk=own.prefill_chunk,
        graph_sizes=(),
        draft_schedule=(),  # it cannot know the batch that a request will join
        prefill_graphs=config.engine.prefill_graphs,
    )
    kv = replace(caching.kv, page_size=own.page_size, pages=own.kv_pages, pages_key="context.kv_pages")
    could_fill_memory = own.kv_pages is None and (config.kv.prefix_cache or demand.tokens is None)
    if could_fill_memory and config.device == "cuda" and own.gpu < config.parallel.tp:
        kv = replace(kv, memory_fraction=kv.memory_fraction * _CONTEXT_ROLES_SHARE)
    decoding = caching if config.arm.name == "aggregated" else plain
    return RoleSpecs(decoding, replace(plain, settings=settings, kv=kv))


def engine_type(config: Config) -> type[Engine]:
    if config.fault == "stale_draft_page":
        return faults.ReusesStaleDraftPages
    if config.fault == "paused_draft_kv":
        return faults.LosesPausedDraftKV
    is_faulty = (config.fault, config.arm.name) == ("small_graph_draft_kv", "disaggregated")
    return faults.MisreadsInSmallGraphs if is_faulty else Engine


def generation_role_type(config: Config) -> type[GenerationRole]:
    return faults.DropsDraftKV if config.fault == "drop_draft_kv" else GenerationRole
