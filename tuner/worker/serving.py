"""A loaded model and its workload, measured under one trial after another."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from servetune.runtime.arms.disaggregated import GenerationRole, Transfers
from servetune.runtime.engine import Engine, StepCounts
from servetune.runtime.kv_geometry import DRAFT, TARGET
from servetune.runtime.linear import Gemm, GemmRoutes, TritonGemm, triton_obstacle
from servetune.runtime.models.base import mxfp8_shapes
from servetune.runtime.models.source import ModelSource
from servetune.runtime.step_costs import step_costs
from servetune.tuner.backends.base import Loaded
from servetune.tuner.config import Config
from servetune.tuner.trial import Environment, GemmUse, KVUse, Measurement, Steps, Trial
from servetune.tuner.worker.clients import Server, run_closed_loop
from servetune.tuner.worker.engines import Engines, decoding_role, generation_role_type
from servetune.tuner.worker.handoff import ContextProcess
from servetune.tuner.worker.loop import Report
from servetune.tuner.worker.probes import Probes
from servetune.tuner.workloads import Conversation, build_conversations, prompts_digest

_WARM_UP_TOKENS = 4


class Serving:
    def __init__(
        self,
        config: Config,
        source: ModelSource,
        load_weights: Callable[[], Engines],
        environment: Environment,
        report: Report,
    ) -> None:
        """Raises BadInput for whatever would keep this config from running, before loading if it can."""
        self._environment, self._report = environment, report
        self._context_process = ContextProcess(config)
        self._conversations = build_conversations(config.workload, source, config.seed)
        self._longest_prompt = max(c.longest_prompt for c in self._conversations)
        self._context = max(c.longest_prompt + c.opening.max_tokens for c in self._conversations)
        self._probes = Probes(config, source, report)
        self._engines = load_weights()
        self._engines.plan_pool(config, decoding_role(config, self._context))
        if config.arm.name == "disaggregated":
            with self._context_process.serving(Trial(config), self._longest_prompt):
                pass

    def describe(self) -> Loaded:
        model = self._engines.model
        obstacle = triton_obstacle(model.dtype, model.device)
        return Loaded(tuple(mxfp8_shapes(model)), obstacle, prompts_digest(self._conversations))

    def measure(self, trial: Trial) -> Measurement:
        workload, figures = trial.config.workload, {}
        with self._server(trial) as (server, engine, capacity):
            brief = [
                Conversation(replace(c.opening, max_tokens=min(c.opening.max_tokens, _WARM_UP_TOKENS)))
                for c in self._conversations[: workload.warm_up]
            ]
            run_closed_loop(server, brief, workload.concurrency, lambda _: self._report(0))
            engine.counts = counts = StepCounts()
            if isinstance(server, GenerationRole):
                server.transfers = Transfers()
            records = run_closed_loop(server, self._conversations, workload.concurrency, self._report)
            if isinstance(server, GenerationRole):
                figures = {
                    "transfer_bytes": server.transfers.bytes,
                    "transfer_ms": 1e3 * server.transfers.seconds,
                }
        by_batch, by_size = (
            dict(sorted(c.items())) for c in (counts.decode_by_batch, counts.replays_by_size)
        )
        gemm_use = self._gemm_use(engine.gemms, trial)
        return Measurement(
            trial.config.draft.tokens,
            self._probes.marked(records, self._conversations),
            Steps(by_batch, by_size, counts.prefill, counts.prefill_replays, counts.preemptions),
            gemm_use,
            _kv_use(engine, capacity),
            self._environment,
            figures | self._probes.run(trial.config, self._engines.model, engine.gemms.eager, records),
        )

    def step_ms(self, trial: Trial) -> dict[int, float]:
        sizes, costs = trial.config.graphs.batch_sizes, {}
        prompts = [conversation.opening.prompt for conversation in self._conversations[: max(sizes)]]
        engine, _ = self._engines.build(trial, decoding_role(trial.config, self._context))
        for size, milliseconds in step_costs(engine, prompts):
            costs[size] = milliseconds
            self._report(len(costs) / len(sizes))
        return costs

    @contextmanager
    def _server(self, trial: Trial) -> Iterator[tuple[Server, Engine, int]]:
        role = decoding_role(trial.config, self._context)
        if trial.config.arm.name == "aggregated":
            engine, capacity = self._engines.build(trial, role)
            yield engine, engine, capacity
            return
        # The context role allocates first: on a shared GPU, this role's pool takes what is left.
        with self._context_process.serving(trial, self._longest_prompt) as (link, channel):
            engine, capacity = self._engines.build(trial, role)
            yield generation_role_type(trial.config)(engine, link, channel), engine, capacity

    def _gemm_use(self, gemms: GemmRoutes, trial: Trial) -> GemmUse:
        if not mxfp8_shapes(self._engines.model):
            return GemmUse("none", "none", None, (), ())

        def name(gemm: Gemm) -> str:
            return "triton" if isinstance(gemm, TritonGemm) else "native"

        launched = set(gemms.in_graphs.launched) if isinstance(gemms.in_graphs, TritonGemm) else set()
        tuned = launched & {shape for shape, _ in trial.tiles}
        shapes = tuple(sorted(tuned)), tuple(sorted(launched - tuned))
        return GemmUse(name(gemms.in_graphs), name(gemms.eager), gemms.fallback, *shapes)


def _kv_use(engine: Engine, capacity: int) -> KVUse:
    layout = engine.kv.layout
    target, draft = layout.bytes_per_token(TARGET), layout.bytes_per_token(DRAFT)
    share = target * layout.page_size / layout.page_bytes
    return KVUse(engine.kv.pools[0].pages, engine.kv.nbytes, target, draft, share, capacity)
