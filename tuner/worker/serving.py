"""A loaded model and its workload, measured under one trial after another."""

import gc
from dataclasses import replace

import torch

from servetune.runtime.engine import Engine, EngineSettings
from servetune.runtime.errors import BadInput
from servetune.runtime.kv import KVCache, pages_that_fit
from servetune.runtime.linear import Gemm, GemmRoutes, TritonGemm, route_gemms, triton_obstacle
from servetune.runtime.models.base import mxfp8_shapes
from servetune.runtime.models.source import ModelSource
from servetune.runtime.pages import pages_for
from servetune.runtime.sampling import Sampling
from servetune.runtime.step_costs import step_costs
from servetune.tuner.backends.base import Loaded
from servetune.tuner.config import Config
from servetune.tuner.trial import Environment, GemmUse, Measurement, Steps, Trial
from servetune.tuner.worker.clients import run_closed_loop
from servetune.tuner.worker.loop import Report
from servetune.tuner.workloads import build_requests


class Serving:
    def __init__(self, config: Config, source: ModelSource, environment: Environment, report: Report) -> None:
        self._config, self._environment, self._report = config, environment, report
        self._requests = build_requests(config.workload, source, config.seed)
        self._context = max(request.longest for request in self._requests)
        dtype, quantized = getattr(torch, config.model.dtype), config.model.quantization == "mxfp8"
        self._model = source.load(dtype, torch.device(config.device), quantized, config.seed)
        self._kv = KVCache(self._model.kv_groups, self._pool_pages(), config.kv.page_size, self._model.device)
        self._warm = False
        gc.collect()
        gc.freeze()  # a full collection over transformers' modules would stall a step for 100 ms or more

    def describe(self) -> Loaded:
        return Loaded(
            mxfp8_weights=tuple(mxfp8_shapes(self._model)),
            triton_obstacle=triton_obstacle(self._model.dtype, self._model.device),
            kv_pages=self._kv.pages,
            kv_bytes=self._kv.nbytes,
        )

    def measure(self, trial: Trial) -> Measurement:
        concurrency = self._config.workload.concurrency
        if not self._warm:
            brief = [replace(request, max_tokens=min(request.max_tokens, 4)) for request in self._requests]
            run_closed_loop(self._engine(trial), brief[:concurrency], concurrency, lambda _: self._report(0))
            self._warm = True
        engine = self._engine(trial)
        records = run_closed_loop(engine, self._requests, concurrency, self._report)
        steps = Steps(
            dict(sorted(engine.counts.decode_by_batch.items())),
            dict(sorted(engine.counts.replays_by_size.items())),
            engine.counts.prefill,
            engine.scheduler.preemptions,
        )
        return Measurement(records, steps, self._gemm_use(engine.gemms, trial), self._environment)

    def step_ms(self, trial: Trial) -> dict[int, float]:
        sizes, costs = trial.graphs.batch_sizes, {}
        prompts = [request.prompt for request in self._requests[: max(sizes)]]
        for size, milliseconds in step_costs(self._engine(trial), prompts):
            costs[size] = milliseconds
            self._report(len(costs) / len(sizes))
        return costs

    def _engine(self, trial: Trial) -> Engine:
        config, model = self._config, self._model
        torch.cuda.empty_cache()  # returns the last engine's graph pool
        gemms = route_gemms(
            config.gemm.backend, config.gemm.activations, dict(trial.tiles), model.dtype, model.device
        )
        settings = EngineSettings(
            self._context,
            config.engine.max_batch,
            config.engine.prefill_chunk,
            trial.graphs.batch_sizes,
            trial.graphs.padding,
            Sampling(config.workload.temperature, config.workload.top_p),
        )
        return Engine(model, self._kv, gemms, settings)

    def _pool_pages(self) -> int:
        """Pages beyond what a full batch of the longest request takes would never be touched."""
        kv, model = self._config.kv, self._model
        per_request = pages_for(self._context, kv.page_size)
        fit = pages_that_fit(model.kv_groups, kv.page_size, kv.memory_fraction, model.device)
        if kv.pages is not None and kv.pages < per_request:
            raise BadInput(
                f"kv.pages: the longest request has {self._context} tokens, which {kv.pages} pages cannot "
                f"hold. Use at least {per_request}."
            )
        if (kv.pages or per_request) > fit:
            raise BadInput(
                f"kv.memory_fraction leaves room for {fit} KV pages, and {kv.pages or per_request} are "
                f"needed. Raise it, or {'lower kv.pages' if kv.pages else 'shorten the requests'}."
            )
        return kv.pages or min(fit, per_request * self._config.engine.max_batch)

    def _gemm_use(self, gemms: GemmRoutes, trial: Trial) -> GemmUse:
        if not mxfp8_shapes(self._model):
            return GemmUse("none", "none", None, (), ())

        def name(gemm: Gemm) -> str:
            return "triton" if isinstance(gemm, TritonGemm) else "native"

        launched = set(gemms.in_graphs.launched) if isinstance(gemms.in_graphs, TritonGemm) else set()
        tuned = launched & {shape for shape, _ in trial.tiles}
        shapes = tuple(sorted(tuned)), tuple(sorted(launched - tuned))
        return GemmUse(name(gemms.in_graphs), name(gemms.eager), gemms.fallback, *shapes)
