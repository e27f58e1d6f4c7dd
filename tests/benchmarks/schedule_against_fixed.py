"""The draft schedule that a study proposed, against every fixed length, at 1, 8, 64 and 256 clients.

usage: python tests/benchmarks/schedule_against_fixed.py STUDY_FOLDER [REPEATS [LENGTH...]]

All sides have the study's best graph list and the same prefill graphs. They stay loaded and take turns, so
that each captures its graphs once, where `servetune compare` would capture them for every run.
REPEATS is one number, or one for each load, such as 4,4,8,40. Runs at 256 clients differ by several per cent.
"""

import statistics
import sys
from itertools import cycle
from pathlib import Path

from servetune.runtime.engine.builder import EngineBuilder
from servetune.tuner.analysis.gain import paired_gain
from servetune.tuner.traffic.workloads import conversations_and_notices, warm_up_of
from servetune.tuner.trials.results.tuning import TuneResult
from servetune.tuner.worker.clients import run_clients
from servetune.tuner.worker.specs import engine_spec, model_spec

REQUESTS = {1: 16, 8: 96, 64: 512, 256: 1024}  # by clients
# A step of 256 requests with their drafts must fit, or the time to launch it would hide what drafts cost.
PREFILL_GRAPHS = [32, 64, 128, 192, 256, 384, 512, 768, 1024, 1280, 1536, 1792, 2048, 2560, 3584]


def tokens_per_second(engine, conversations, clients):
    records = run_clients(engine, conversations, clients, lambda _: None)
    return sum(len(r.output_token_ids) for r in records) / max(r.finished_s for r in records)


def main(study, repeats="4", *lengths):
    result = TuneResult.model_validate_json(Path(study, "result.json").read_text())
    changes = {"engine.prefill_graphs": PREFILL_GRAPHS, "workload.requests": max(REQUESTS.values())}
    config = result.served_config.changed(changes)
    builder = EngineBuilder(model_spec(config))
    conversations, _ = conversations_and_notices(config.workload, builder.source, config.seed)
    sides = {"schedule": {"draft.schedule": result.schedule.proposed}} | {
        f"length {length}": {"draft.schedule": None, "draft.length": length}
        for length in map(int, lengths or result.schedule.tokens_per_step)
    }
    context, engines = max(conversation.longest for conversation in conversations), {}
    for name, draft in sides.items():
        engines[name], _ = builder.build(engine_spec(config.changed(draft), context))
        tokens_per_second(engines[name], warm_up_of(conversations, max(REQUESTS)), max(REQUESTS))
    print(f"The schedule is {result.schedule.proposed}.")
    for (clients, count), turns in zip(REQUESTS.items(), cycle(map(int, repeats.split(",")))):
        runs = {name: [] for name in engines}
        for turn in range(turns):
            for name in reversed(engines) if turn % 2 else engines:
                runs[name].append(tokens_per_second(engines[name], conversations[:count], clients))
        for name, speeds in runs.items() if turns else ():
            gain = paired_gain(runs["schedule"], speeds)
            change = f"{gain.mean:+.1%} ({gain.low:+.1%} to {gain.high:+.1%})"
            print(f"{clients:3} clients, {name}: {statistics.mean(speeds):9,.0f} tokens/s, {change}")


if __name__ == "__main__":
    main(*sys.argv[1:])
