"""The search for a capacity against the truth of known queues, simulated and over HTTP.

python tests/benchmarks/capacity_on_queues.py simulated   # beside even sweeps of ten rates
python tests/benchmarks/capacity_on_queues.py http
"""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import mock_engine
from batching_queue import BATCHING, BatchingQueue
from queues import LONG_TAILED, STEADY, STEP_S, Queue
from servetune.tuner.analysis.capacity import estimate
from servetune.tuner.search.capacity.rates import Goal, RateSearch
from servetune.tuner.traffic.offers import Offer

QUEUES = {"steady": STEADY, "long-tailed": LONG_TAILED}
SEEDS, ROWS = range(200), 2000


def searched(queue, seed, budget):
    search = RateSearch(Goal(0.9, 0.1, budget), partial(queue.serve, seed=seed))
    search.run(search.first_guess(64))
    return search


def swept(queue, seed, requests):
    """It is told the throughput for free."""
    rates, count = queue.throughput * np.linspace(0.1, 1, 10), round(requests / 10)
    return [queue.serve(Offer(rate, count, count, n), seed) for n, rate in enumerate(rates)]


def show(name, requests, found, truth):
    covered = np.mean([each.low <= truth <= each.high for each in found])
    width, error = np.median([each.width for each in found]), [abs(each.rate / truth - 1) for each in found]
    print(f"{name}: {requests=:.0f} {covered=:.1%} {width=:.1%} error p95={np.quantile(error, 0.95):.1%}")


def show_searches(name, queue, budget, truth):
    """Returns the requests that a search sends on average."""
    searches = [searched(queue, seed, budget) for seed in SEEDS]
    spent = np.mean([search.spent for search in searches])
    show(name, spent, [search.found for search in searches], truth)
    return spent


def simulated():
    for name, queue in (QUEUES | {"batching": BATCHING}).items():
        truth = queue.capacity()
        spent = show_searches(f"{name}, search", queue, 10_000, truth)
        sweeps = [swept(queue, seed, 2 * spent) for seed in SEEDS]  # which the product's own fit reads
        for title, burstiness in {"sweep": None, "sweep, corrected for luck": 1}.items():
            show(f"{name}, {title}", 2 * spent, [estimate(runs, 0.9, burstiness) for runs in sweeps], truth)
        show_searches(f"{name}, search on a CPU's budget", queue, 600, truth)
    for name, queue in {
        "loose": Queue(8, 0.1, 0.5, 2000),
        "large batches": BatchingQueue(400, 30, 256),
        "full batches": BatchingQueue(prompt_token_s=1.5e-5),
    }.items():
        show_searches(f"{name}, search", queue, 10_000, queue.capacity())


def http():
    for name, queue in QUEUES.items():
        tokens = np.maximum(np.round(queue.lengths(np.random.default_rng(0), ROWS) / STEP_S), 1)
        truth = queue.capacity(lengths=tuple(tokens * STEP_S))
        server = mock_engine.running(slots=queue.slots, step_s=STEP_S, drafts=0)
        with tempfile.TemporaryDirectory() as folder, server as engine:
            Path(folder, "model").mkdir()
            Path(folder, "model/config.json").write_text('{"model_type": "mock", "vocab_size": 500}')
            rows = ({"prompt_token_ids": [1, 2, 3], "max_tokens": int(count)} for count in tokens)
            Path(folder, "p.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
            arguments = ["model.path=model", "workload.path=p.jsonl", f"workload.requests={ROWS}", "out=run"]
            arguments += [f"workload.max_tokens={int(tokens.max())}", "capacity.max_requests=10000"]
            arguments += [f"backend.url={engine.url}", f"goodput.ttft_ms={queue.ttft_ms}"]
            command = [sys.executable, "-m", "servetune", "capacity", *arguments]
            subprocess.run(command, cwd=folder, check=True, stdout=sys.stderr)
            found = json.loads(Path(folder, "run/result.json").read_text())["capacity"]
        print(f"{name}: {found['rate']:.1f} ({found['low']:.1f} to {found['high']:.1f}), {truth=:.1f}")


if __name__ == "__main__":
    {"simulated": simulated, "http": http}[sys.argv[1]]()
