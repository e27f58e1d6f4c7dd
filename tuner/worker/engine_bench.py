"""`bench engine`'s workloads, on one quantisation of the model."""

import itertools
import time
from contextlib import closing

import torch

from servetune.kernels.gemm.tiles import Tiles
from servetune.runtime.base.errors import BadInput
from servetune.runtime.engine.spec import EngineSpec
from servetune.runtime.scheduling.pages import pages_for
from servetune.tuner.config.schema import Config
from servetune.tuner.processes.services import EngineBenchService
from servetune.tuner.traffic.workloads import build_conversations, salted
from servetune.tuner.trials.timings import EngineSpeed
from servetune.tuner.trials.trial import Progress, Trial
from servetune.tuner.worker.clients import Server, run_clients
from servetune.tuner.worker.fit import check_fit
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
            with ranks.opened(spec) as (engine, _):
                if on_gpu:
                    torch.cuda.synchronize()
                ready_s = time.perf_counter() - started
                each = pages_for(bench.decode_prompt + bench.decode_outputs[1], config.kv.page_size)
                if engine.kv.pools[0].pages * role.layout.replicas < max(bench.batches) * each:
                    raise BadInput(
                        f"bench.batches: the KV pool cannot hold {max(bench.batches)} requests. Use fewer."
                    )
                with ranks.serving(config.processes) as server:
                    return EngineSpeed(*_speeds(server, config, self._report), weight_bytes, ready_s)


def _spec(config: Config, tiles: Tiles = ()) -> EngineSpec:
    bench, source = config.bench, open_source(config.model)
    context = max(bench.decode_prompt + bench.decode_outputs[1], bench.mixed_prompt + bench.mixed_output)
    if context > source.context_limit:
        raise BadInput(
            f"bench: a request has {context} tokens, past the model's limit of {source.context_limit}. "
            "Lower bench.mixed_prompt, bench.decode_prompt or the outputs."
        )
    # No prompt is found again, so a prefix cache needs no room of its own.
    demand = Demand(context, context - 1, samples=config.workload.temperature > 0, tokens=0)
    return role_specs(config, demand, tiles).decoding


def _speeds(server: Server, config: Config, report: Progress) -> tuple[dict[int, float], float]:
    bench, source = config.bench, open_source(config.model)
    short, long = bench.decode_outputs
    passes = itertools.count()

    def seconds(requests: int, prompt: int, output: int, concurrency: int, share_done: float) -> float:
        lengths = {"requests": requests, "prompt_tokens": prompt, "max_tokens": output, "length_spread": 0.0}
        workload = config.workload.model_copy(update={"name": "synthetic", "shared_prefix": 0, **lengths})
        # Each pass sends the same prompts, and must not find them in a prefix cache.
        conversations = salted(build_conversations(workload, source, config.seed), str(next(passes)))
        records = run_clients(server, conversations, concurrency, lambda _: report(share_done))
        return max(record.finished_s for record in records)

    seconds(max(bench.batches), bench.decode_prompt, short, max(bench.batches), 0)  # a warm-up
    decode_ms = {}
    for done, batch in enumerate(bench.batches):
        share_done = done / (len(bench.batches) + 1)
        more, fewer = (seconds(batch, bench.decode_prompt, n, batch, share_done) for n in (long, short))
        if more <= fewer:
            raise RuntimeError(
                f"{long} tokens took no longer than {short}, so the step's time is lost in noise"
            )
        decode_ms[batch] = 1e3 * (more - fewer) / (long - short)
    share_done = len(bench.batches) / (len(bench.batches) + 1)
    mixed = seconds(
        bench.mixed_requests, bench.mixed_prompt, bench.mixed_output, bench.mixed_concurrency, share_done
    )
    return decode_ms, bench.mixed_requests * bench.mixed_output / mixed
