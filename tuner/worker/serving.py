"""A loaded model and its workload, measured under one trial after another."""

import resource
import statistics
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from servetune.runtime.disaggregated.roles import GenerationRole, Transfers
from servetune.runtime.engine.graphs import Replays
from servetune.runtime.engine.loop import Engine, StepCounts
from servetune.runtime.kv.geometry import DRAFT, INDEX, TARGET
from servetune.runtime.linear.layers import Gemm, GemmRoutes, TritonGemm, triton_obstacle
from servetune.runtime.models.source import ModelSource
from servetune.tuner.backends.base import Loaded
from servetune.tuner.config.schema import Config
from servetune.tuner.processes.loop import Report
from servetune.tuner.traffic.workloads import arrival_times, build_conversations, prompts_digest, warm_up_of
from servetune.tuner.trials.trial import (
    Environment,
    Failure,
    GemmUse,
    KVUse,
    Measurement,
    SizeCost,
    Steps,
    Trial,
)
from servetune.tuner.worker.clients import Server, run_clients
from servetune.tuner.worker.fit import Outline, check_fit
from servetune.tuner.worker.handoff import ContextProcess
from servetune.tuner.worker.probes import Probes
from servetune.tuner.worker.ranks import Rank, RankGroup
from servetune.tuner.worker.specs import context_role, decoding_role, generation_role_type


class Serving:
    def __init__(
        self,
        config: Config,
        source: ModelSource,
        loaded: RankGroup | None,
        environment: Environment,
        report: Report,
    ) -> None:
        """Raises BadInput for whatever would keep this config from running, before loading if it can.

        `loaded` holds these weights already, under this layout.
        """
        self._environment, self._report = environment, report
        self._context_process = ContextProcess(config)
        self._conversations = build_conversations(config.workload, source, config.seed)
        self._longest_prompt = max(c.longest_prompt for c in self._conversations)
        self._context = max(c.longest_prompt + c.opening.max_tokens for c in self._conversations)
        self._probes = Probes(config, source, report)
        roles = decoding_role(config, self._context), context_role(config, self._longest_prompt)
        seated = list(zip(config.seats, roles, strict=False))
        if loaded:
            Outline(config, source).of(config.seats[0])  # its head may differ
        check_fit(config, source, seated[bool(loaded) :])
        self.ranks = loaded or RankGroup(config, config.seats[0], report)
        self.ranks.on_all(Rank.check_pool, config, roles[0])
        if config.arm.name == "disaggregated":
            with self._context_process.serving(Trial(config), self._longest_prompt):
                pass

    def describe(self) -> Loaded:
        model = self.ranks.own.engines.model
        obstacle, gemms = triton_obstacle(model.dtype, model.device), tuple(model.gemms().items())
        return Loaded(gemms, obstacle, prompts_digest(self._conversations))

    def measure(self, trial: Trial, give_up_after_s: float) -> Measurement | Failure:
        config, workload = trial.config, trial.config.workload
        arrivals = arrival_times(workload, config.seed)
        with self._server(trial) as (server, engine, capacity):
            brief = warm_up_of(self._conversations, workload.warm_up)
            run_clients(server, brief, workload.concurrency, lambda _: self._report(0))
            engine.counts = counts = StepCounts()
            if isinstance(server, GenerationRole):
                server.transfers = Transfers()
            records = run_clients(
                server, self._conversations, workload.concurrency, self._report, arrivals, give_up_after_s
            )
            figures = _footprint(engine)
            if isinstance(server, GenerationRole):
                figures["transfer_bytes"] = server.transfers.bytes
                figures["transfer_ms"] = 1e3 * server.transfers.seconds
        if (served := len({record.conversation for record in records})) < len(self._conversations):
            reason = f"{len(self._conversations) - served} requests were unsent after {give_up_after_s:.3g} s"
            return Failure(reason, pruned=True)
        by_batch, by_size = (
            dict(sorted(c.items())) for c in (counts.decode_by_batch, counts.replays_by_size)
        )
        gemm_use = self._gemm_use(engine.gemms, trial)
        if config.probes.logit_requests or config.probes.multiple_choice:
            figures |= self.ranks.on_all(Rank.probe, trial, records[: config.probes.logit_requests])
        return Measurement(
            trial.config.draft.tokens,
            self._probes.marked(records, self._conversations),
            Steps(by_batch, by_size, counts.prefill, counts.prefill_replays, counts.preemptions),
            gemm_use,
            _kv_use(engine, capacity),
            self._environment,
            figures,
            gpus=len(config.gpus),
            goodput=config.goodput,
        )

    def size_costs(self, trial: Trial) -> dict[int, SizeCost]:
        rows = max(trial.config.graphs.batch_sizes)
        prompts = [conversation.opening.prompt for conversation in self._conversations[:rows]]
        role = decoding_role(trial.config.changed({"engine.prefill_graphs": []}), self._context)
        with self.ranks.opened(trial, role) as (engine, _):
            return _size_costs(self.ranks.on_all(Rank.step_costs, prompts), engine.graphs.replays)

    @contextmanager
    def _server(self, trial: Trial) -> Iterator[tuple[Server, Engine, int]]:
        config = trial.config
        # The context role allocates first: on a shared GPU, this role's pool takes what is left.
        context = self._context_process.serving(trial, self._longest_prompt)
        with (
            context if config.arm.name == "disaggregated" else nullcontext() as handoff,
            self.ranks.opened(trial, decoding_role(config, self._context)) as (engine, capacity),
            self.ranks.serving(config.processes) as server,
        ):
            yield generation_role_type(config)(server, *handoff) if handoff else server, engine, capacity

    def _gemm_use(self, gemms: GemmRoutes, trial: Trial) -> GemmUse:
        if not self.ranks.own.engines.model.gemms():
            return GemmUse("none", "none", None, (), ())

        def name(gemm: Gemm) -> str:
            return "triton" if isinstance(gemm, TritonGemm) else "native"

        launched = set(gemms.in_graphs.launched) if isinstance(gemms.in_graphs, TritonGemm) else set()
        tuned = launched & {shape for shape, _ in trial.tiles}
        shapes = tuple(sorted(tuned)), tuple(sorted(launched - tuned))
        return GemmUse(name(gemms.in_graphs), name(gemms.eager), gemms.fallback, *shapes)


def _size_costs(step_ms: dict[int, float], replays: Replays) -> dict[int, SizeCost]:
    """What the pool wastes is charged to every list. Capture times differ by chance alone, so are pooled."""
    each = replays.footprints
    results = sum(footprint.result_bytes for footprint in each.values())
    waste = max(replays.pool_bytes - results - each[max(each)].scratch_bytes, 0)
    seconds = statistics.mean(footprint.capture_s for footprint in each.values())
    return {
        size: SizeCost(ms, each[size].result_bytes, each[size].scratch_bytes + waste, seconds)
        for size, ms in step_ms.items()
    }


def _footprint(engine: Engine) -> dict[str, float]:
    if engine.device.type == "cuda":
        free, total = torch.cuda.mem_get_info()
        in_use = total - free
    else:
        in_use = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    replays = engine.graphs.replays
    return {
        "memory_gb": in_use / 1e9,
        "graph_memory_mb": replays.pool_bytes / 1e6,
        "capture_s": sum(footprint.capture_s for footprint in replays.footprints.values()),
    }


def _kv_use(engine: Engine, capacity: int) -> KVUse:
    layout = engine.kv.layout
    target, draft = (
        layout.bytes_per_token(TARGET) + layout.bytes_per_token(INDEX),
        layout.bytes_per_token(DRAFT),
    )
    share = target * layout.page_size / layout.page_bytes
    return KVUse(engine.kv.pools[0].pages, engine.kv.nbytes, target, draft, share, capacity)
