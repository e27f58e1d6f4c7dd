"""`bench engine`'s workloads, on one quantisation of the model."""

import itertools
import time
from contextlib import closing

import torch

from servetune.kernels.gemm.tiles import Tiles
from servetune.runtime.base.errors import BadInput
from servetune.runtime.engine.spec import EngineSpec
from servetune.runtime.scheduling.pages import pages_for
from servetune.tuner.config.bench_cases import PRESETS, Pass
from servetune.tuner.config.schema import Config
from servetune.tuner.processes.calls import call_of
from servetune.tuner.processes.services import EngineBenchService
from servetune.tuner.traffic.workloads import build_conversations, salted
from servetune.tuner.trials.timings import EngineSpeed
from servetune.tuner.trials.trial import Progress, Trial
from servetune.tuner.worker.clients import Server, run_clients
from servetune.tuner.worker.fit import check_fit
from servetune.tuner.worker.rank import Rank
from servetune.tuner.worker.rank_group import RankGroup
from servetune.tuner.worker.specs import Demand, open_source, role_specs


class EngineBench(EngineBenchService):
    def __init__(self, report: Progress) -> None:
        self._report = report

    def check(self, config: Config) -> None:
        role = config.placements[0], _spec(config)
        for quantization in config.bench.quantizations:
            check_fit(config.changed({"model.quantization": quantization}), [role])

    def run(self, trial: Trial) -> EngineSpeed:
        config, bench = trial.config, trial.config.bench
        on_gpu, role = config.device == "cuda", config.placements[0]
        spec = _spec(config, trial.tiles)
        started, held = time.perf_counter(), torch.cuda.memory_allocated() if on_gpu else 0
        with closing(RankGroup(config, role, self._report)) as ranks:
            weight_bytes = torch.cuda.memory_allocated() - held if on_gpu else None
            # vLLM has to simulate the routing of random weights, and draws it uniformly.
            if bench.vllm and config.model.random_weights and open_source(config.model).has_experts:
                ranks.on_all(call_of(Rank.route_uniformly))
            with ranks.opened(spec) as (engine, _):
                if on_gpu:
                    torch.cuda.synchronize()
                ready_s = time.perf_counter() - started
                _check_pool(config, engine.kv.pools[0].pages * role.layout.replicas)
                with ranks.serving(config.processes) as server:
                    by_case = _figures(server, config, self._report)
        found = {case: by_case[name] for name, case in config.bench_cases.items()}
        sampling = config.workload.temperature, config.workload.top_p
        decode_ms = {batch: found[bench.step_case(batch, sampling)] for batch in bench.batches}
        return EngineSpeed(decode_ms, found[bench.mixed_case(sampling)], weight_bytes, ready_s, by_case)


def _check_pool(config: Config, pages: int) -> None:
    """A step is timed with its whole batch in the pool."""
    for name, case in config.bench_cases.items():
        timed, key = case.timed, f"bench.presets ({name})" if name in PRESETS else "bench.batches"
        if case.is_a_step and pages < timed.clients * pages_for(
            timed.prompt + timed.output, config.kv.page_size
        ):
            raise BadInput(f"{key}: the KV pool cannot hold {timed.clients} requests. Use fewer.")


def _spec(config: Config, tiles: Tiles = ()) -> EngineSpec:
    source, passes = open_source(config.model), [case.timed for case in config.bench_cases.values()]
    context = max(each.prompt + each.output for each in passes)
    if context > source.context_limit:
        raise BadInput(
            f"bench: a request has {context} tokens, past the model's limit of {source.context_limit}. "
            "Lower bench.mixed_prompt, bench.decode_prompt or the outputs, or leave out a preset."
        )
    # No prompt is found again, so a prefix cache needs no room of its own.
    demand = Demand(context, context - 1, samples=any(each.temperature > 0 for each in passes), tokens=0)
    return role_specs(config, demand, tiles).decoding


def _figures(server: Server, config: Config, report: Progress) -> dict[str, float]:
    source, cases = open_source(config.model), config.bench_cases
    passes, figures = itertools.count(), dict[str, float]()

    def seconds(wanted: Pass) -> float:
        workload = config.workload.model_copy(
            update={"name": "synthetic", "shared_prefix": 0, "length_spread": 0.0}
            | {"requests": wanted.requests, "prompt_tokens": wanted.prompt, "max_tokens": wanted.output}
            | {"temperature": wanted.temperature, "top_p": wanted.top_p}
        )
        # Each pass sends the same prompts, and must not find them in a prefix cache.
        conversations = salted(build_conversations(workload, source, config.seed), str(next(passes)))
        records = run_clients(
            server, conversations, wanted.clients, lambda _: report(len(figures) / len(cases))
        )
        return max(record.finished_s for record in records)

    for name, case in cases.items():
        figures[name] = case.figure(seconds)
    return figures
