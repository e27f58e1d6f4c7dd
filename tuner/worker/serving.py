"""A loaded model and its workload, measured under one trial after another."""

import resource
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from servetune.kernels.gemm.routes import Gemm, GemmRoutes, TritonGemm, why_no_triton
from servetune.runtime.base.notices import Notice
from servetune.runtime.disaggregated.roles import GenerationRole, Transfers
from servetune.runtime.engine.graphs import Replays
from servetune.runtime.engine.loop import Engine, StepCounts
from servetune.runtime.kv.geometry import DRAFT, INDEX, TARGET
from servetune.runtime.parallel.layout import Layout
from servetune.runtime.scheduling.draft_schedule import DecodeShape
from servetune.tuner.analysis.accuracy import marked
from servetune.tuner.base.identity import identity
from servetune.tuner.config.precision import precision_of
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serving import ModelConfig
from servetune.tuner.processes.calls import call_of
from servetune.tuner.processes.services import ServingService
from servetune.tuner.traffic.conversation import Conversation
from servetune.tuner.traffic.evals import Eval
from servetune.tuner.traffic.offers import offered
from servetune.tuner.traffic.workloads import (
    conversations_and_notices,
    prompts_digest,
    warm_up_of,
)
from servetune.tuner.trials.failure import Failure
from servetune.tuner.trials.measurement import Answer, GemmUse, KVUse, Measurement, Steps, hopeless_after
from servetune.tuner.trials.timings import SizeCost
from servetune.tuner.trials.trial import Loaded, Progress, Trial
from servetune.tuner.worker.clients import run_clients, unapplied_settings
from servetune.tuner.worker.device import environment_of
from servetune.tuner.worker.own_eval import eval_of
from servetune.tuner.worker.probes import Probes
from servetune.tuner.worker.rank import Rank
from servetune.tuner.worker.rank_group import RankGroup
from servetune.tuner.worker.roles import Roles
from servetune.tuner.worker.specs import (
    Demand,
    engine_spec,
    engine_type,
    open_source,
    role_specs,
)


class Servings(ServingService):
    def __init__(self, report: Progress, before_serving: Callable[[], None]) -> None:
        self._report, self._before_serving = report, before_serving
        self._by_config: dict[str, Serving] = {}
        self._weights: dict[tuple[ModelConfig, Layout], RankGroup] = {}

    def load(self, config: Config) -> Loaded:
        return self._of(config).describe()

    def measure(self, trial: Trial, give_up_after_s: float) -> Measurement | Failure:
        self._before_serving()
        return self._of(trial.loaded_config).measure(trial, give_up_after_s)

    def size_costs(self, trial: Trial) -> dict[int, SizeCost]:
        self._before_serving()
        return self._of(trial.loaded_config).size_costs(trial)

    def _of(self, config: Config) -> "Serving":
        """Configs that are loaded side by side share their weights if they can."""
        key, weights = config.model_dump_json(), (config.model, config.parallel.layout)
        if key not in self._by_config:
            self._by_config[key] = Serving(config, self._weights.get(weights), self._report)
            self._weights[weights] = self._by_config[key].ranks
        return self._by_config[key]


class Serving:
    def __init__(self, config: Config, loaded: RankGroup | None, report: Progress) -> None:
        """Raises BadInput for whatever would keep this config from running, before loading if it can.

        `loaded` holds these weights already, under this layout.
        """
        self._config, self._source, self._report = config, open_source(config.model), report
        self._conversations, self._workload_notices = conversations_and_notices(
            config.workload, self._source, config.seed
        )
        self._demand = _demand_of(self._conversations)
        self._probes, self._eval = Probes(config, report), eval_of(config, self._source)
        self._marks: dict[str, tuple[Answer, ...]] = {}  # by precision, since nothing else changes them
        self._roles = Roles(config, role_specs(config, self._demand), report, loaded)
        self.ranks = self._roles.ranks

    def describe(self) -> Loaded:
        config, source, model = self._config, self._source, self.ranks.own.builder.model
        notes = [
            *self._workload_notices,
            *unapplied_settings(self._conversations, source.tokenizer is not None),
            *self._probes.notices,
            *(self._eval.notices if self._eval else ()),
            *(unapplied_settings(self._eval.conversations, has_tokenizer=True) if self._eval else ()),
            *source.warnings(),
            *self._roles.warnings(config, self._demand.context),
        ]
        return Loaded(
            tuple(model.gemms().items()),
            why_no_triton(model.dtype, model.device),
            prompts_digest(self._conversations),
            source.stored_as,
            source.model_type,
            tuple(notes),
            self._eval.digest if self._eval else None,
        )

    def measure(self, trial: Trial, give_up_after_s: float) -> Measurement | Failure:
        config, workload = trial.config, trial.config.workload
        conversations, arrivals = offered(self._conversations, workload, config.seed, trial.offer)
        specs = role_specs(config, self._demand, trial.tiles)
        with self._roles.serving(config, specs) as (server, engine, capacity):
            brief = warm_up_of(self._conversations, workload.warm_up)
            run_clients(server, brief, trial.clients, lambda _: self._report(0))
            engine.counts = counts = StepCounts()
            if isinstance(server, GenerationRole):
                server.transfers = Transfers()
            records = run_clients(
                server,
                conversations,
                trial.clients,
                self._report,
                arrivals,
                give_up_after_s,
                self._source.decode,
                hopeless_after(trial.most_misses, config.goodput),
            )
            figures = _footprint(engine)
            if isinstance(server, GenerationRole):
                figures["transfer_bytes"] = server.transfers.bytes
                figures["transfer_ms"] = 1e3 * server.transfers.seconds
        served = len({record.conversation for record in records})
        if served < len(conversations) and not trial.is_only_timed:
            reason = f"{len(conversations) - served} requests were unsent after {give_up_after_s:.3g} s"
            return Failure(reason, pruned=True)
        gemm_use = self._gemm_use(engine.gemms, trial)
        if (config.probes.logit_requests or config.probes.multiple_choice) and not trial.is_only_timed:
            probed, gemm = records[: config.probes.logit_requests], specs.decoding.gemm
            figures |= self.ranks.on_all(call_of(Rank.probe, config, gemm, probed))
        kv_use = _kv_use(engine, capacity)
        del server, engine  # the eval builds another
        own_eval = self._eval if config.probes.eval and not trial.is_only_timed else None
        answers, notes = self._answers(own_eval, trial) if own_eval else ((), [])
        return Measurement(
            trial.config.draft.tokens,
            records if trial.is_only_timed else self._probes.marked(records, conversations),
            _steps_of(counts),
            gemm_use,
            kv_use,
            environment_of(config.device),
            figures,
            gpus=len(config.gpus),
            goodput=config.goodput,
            notes=tuple(notes),
            answers=answers,
        )

    def _answers(self, own_eval: Eval, trial: Trial) -> tuple[tuple[Answer, ...], list[Notice]]:
        """On an engine of its own, so that its lengths have no part in the timed one's sizes."""
        config, precision = trial.config, identity(precision_of(trial.config))
        if precision in self._marks:
            return self._marks[precision], []
        conversations, decode = own_eval.conversations, self._source.decode
        specs = role_specs(config.changed({"kv.pages": None}), _demand_of(conversations), trial.tiles)
        with self._roles.serving(config, specs) as (server, _, _):
            records = run_clients(server, conversations, config.engine.max_batch, self._report, decode=decode)
        answers, notes = marked(own_eval, records, decode([r.output_token_ids for r in records]) or ())
        self._marks[precision] = tuple(Answer(answer.correct) for answer in answers)
        return answers, notes

    def size_costs(self, trial: Trial) -> dict[int, SizeCost]:
        rows = max(trial.config.graphs.batch_sizes)
        prompts = [conversation.opening.prompt for conversation in self._conversations[:rows]]
        config = trial.config.changed({"engine.prefill_graphs": []})
        sampling = self._conversations[0].opening.sampling
        spec = engine_spec(config, self._demand.context, trial.tiles, self._demand.samples)
        with self.ranks.opened(spec, engine_type(config)) as (engine, _):
            step_ms = self.ranks.on_all(call_of(Rank.step_costs, prompts, sampling))
            return _size_costs(step_ms, engine.graphs.replays)

    def _gemm_use(self, gemms: GemmRoutes, trial: Trial) -> GemmUse:
        if not self.ranks.own.builder.model.gemms():
            return GemmUse("none", "none", None, (), ())

        def name(gemm: Gemm) -> str:
            return "triton" if isinstance(gemm, TritonGemm) else "native"

        launched = set(gemms.in_graphs.launched) if isinstance(gemms.in_graphs, TritonGemm) else set()
        tuned = launched & {shape for shape, _ in trial.tiles}
        shapes = tuple(sorted(tuned)), tuple(sorted(launched - tuned))
        return GemmUse(name(gemms.in_graphs), name(gemms.eager), gemms.fallback, *shapes)


def _demand_of(conversations: Sequence[Conversation]) -> Demand:
    turns = [(turn.longest_prompt(c.turns), turn.request) for c in conversations for turn in c.turns]
    return Demand(
        max(c.longest for c in conversations),
        max(c.longest_prompt for c in conversations),
        samples=not all(request.sampling.is_argmax for _, request in turns),
        tokens=sum(prompt + request.max_tokens for prompt, request in turns),
    )


def _steps_of(counts: StepCounts) -> Steps:
    return Steps(
        dict(sorted(counts.decode_by_batch.items())),
        dict(sorted(counts.replays_by_size.items())),
        counts.prefill,
        counts.prefill_replays,
        counts.preemptions,
        dict(sorted(counts.prefill_by_tokens.items())),
        dict(sorted(counts.host_ms_by_batch.items())),
    )


def _size_costs(step_ms: dict[int, float], replays: Replays[DecodeShape]) -> dict[int, SizeCost]:
    """What the pool wastes is charged to every list. Capture times differ by chance alone, so are pooled."""
    each = {shape.size: footprint for shape, footprint in replays.footprints.items()}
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
