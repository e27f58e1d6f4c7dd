"""`capacity` and `tune search.objective=capacity`."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest

import forked
from queues import STEADY
from servetune.tuner.search.capacity import runs

# The modelled worker is then the queue STEADY, whose requests also take 2 to 9 ms to prefill.
QUEUE = ("engine.max_batch=8", "goodput.ttft_ms=55", "capacity.max_requests=3000", "out=run")


@pytest.fixture
def queue(modelled):
    modelled.arguments = ("draft=none", "workload=synthetic", "workload.requests=24", "workload.max_tokens=8")
    modelled.set(request_s=STEADY.seconds)
    return modelled


def test_the_answer_has_a_rate_replicas_and_a_cost(queue, result, mlflow_runs):
    outcome = queue("capacity", *QUEUE, "capacity.demand=500", "cost.gpu_hour=2.5", "parallel.tp=2")
    found = result("run")["capacity"]
    assert found["low"] < found["rate"] < found["high"]
    assert found["rate"] == pytest.approx(STEADY.capacity(count=30_000), rel=0.1)
    assert (found["binding"], found["gpus"]) == ("ttft_ms", 2)
    assert found["replicas"] == math.ceil(500 / found["rate"])
    assert found["cost_per_million_output_tokens"] == pytest.approx(2 * 2.5e6 / (found["rate"] * 8 * 3600))
    assert {point["holds"] for point in found["curve"]} == {True, False}
    assert all({"rate", "attainment", "ttft_ms_p99"} <= set(point) for point in found["curve"])
    assert f"needs {found['replicas']} replicas" in outcome.stdout
    assert "size replicas with backend=servetune" in outcome.stdout
    assert Path("run/report.md").read_text().startswith("**One replica holds")
    (parent,) = [run for run in mlflow_runs() if "mlflow.parentRunId" not in run.data.tags]
    assert parent.data.metrics["capacity_req_s"] == found["rate"]
    assert result("run")["warnings"] == []


def test_a_search_of_short_runs_says_that_its_rate_may_be_too_high(queue, result):
    queue("capacity", *QUEUE, "capacity.max_requests=600")
    assert [warning["code"] for warning in result("run")["warnings"]] == ["short_runs"]


def test_bursts_that_miss_at_any_rate_get_a_warning(queue, result):
    bursty = (
        "workload.rate=10",
        "workload.burstiness=0.02",
        "goodput.ttft_ms=300",
        "capacity.max_requests=6000",
    )
    queue("capacity", *QUEUE, *bursty)
    assert [warning["code"] for warning in result("run")["warnings"]] == ["shallow_limit"]


def test_an_interrupted_search_goes_on_to_the_same_answer(queue, result, monkeypatch):
    queue("capacity", *QUEUE, "out=whole")
    offers, served = queue.calls("offer"), runs._served

    def interrupting(job, trial, offer):
        if offer.draw == 5:
            raise KeyboardInterrupt
        return served(job, trial, offer)

    with monkeypatch.context() as patch:
        patch.setattr(runs, "_served", interrupting)
        queue("capacity", *QUEUE, code=130)
    assert "Resuming" in queue("capacity", *QUEUE, "capacity.demand=100").stderr
    assert queue.calls("offer") == 2 * offers
    assert result("run")["capacity"]["rate"] == result("whole")["capacity"]["rate"]


@pytest.mark.thorough
def test_a_killed_search_repeats_only_the_run_that_was_under_way(queue, result):
    queue("capacity", *QUEUE, "out=whole", "search.study=whole")
    offers = queue.calls("offer")
    queue.set(request_s=STEADY.seconds, faults={f"offer {offers[4]}": "hang"})
    running = forked.start("capacity", *queue.arguments, *QUEUE, "search.study=killed")
    forked.wait_until(lambda: len(queue.calls("offer")) == len(offers) + 5)
    running.kill()
    running.join()
    queue.set(request_s=STEADY.seconds)
    queue("capacity", *QUEUE, "search.study=killed")
    assert queue.calls("offer") == offers + offers[:5] + offers[4:]
    assert result("run")["capacity"] == result("whole")["capacity"]


def test_a_trace_keeps_its_bursts(queue, result):
    """Its bursts of 12 overflow the 8 slots at a mean rate that random arrivals would hold."""
    rows = (
        {"timestamp": 1000 * (n // 12) + 5 * (n % 12), "input_length": 9, "output_length": 8}
        for n in range(24)
    )
    Path("trace.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    queue.arguments = ("draft=none", "workload.path=trace.jsonl")
    queue("capacity", *QUEUE)
    assert 0 < result("run")["capacity"]["rate"] < 0.5 * STEADY.capacity(count=30_000)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "none is given"),
        (["goodput.ttft_ms=50", "cost.gpu_hour=-2"], "cost.gpu_hour"),
        (["goodput.ttft_ms=50", "capacity.attainment=90"], "capacity.attainment"),
        (["goodput.ttft_ms=50", "capacity.demand=0"], "capacity.demand"),
        (["goodput.ttft_ms=50", "search.objective=pareto"], "has no effect on `capacity`"),
    ],
)
def test_bad_input_is_refused(queue, arguments, words):
    queue("capacity", *arguments, code=2).assert_refused(words)


def test_a_limit_that_nothing_keeps_exits_with_3(queue, result):
    outcome = queue("capacity", *QUEUE, "goodput.latency_ms=20", code=3)
    assert "Even one request at a time takes 100 ms" in outcome.stderr
    assert (result("run")["capacity"]["rate"], result("run")["capacity"]["binding"]) == (None, "latency_ms")
    assert 'name="min_attainment"' in Path("run/junit.xml").read_text()


def test_a_slow_client_is_not_blamed_on_the_server(queue, monkeypatch):
    measured = runs.measured_rate_run

    def lagging(run, offer, config):
        return measured(replace(run, figures={"client_lag_ms": 400}), offer, config)

    monkeypatch.setattr(runs, "measured_rate_run", lagging)
    outcome = queue("capacity", *QUEUE, "goodput.latency_ms=20", code=1)
    assert "own client is too slow" in outcome.stderr
    assert "backend.client_processes" in outcome.stderr


@pytest.mark.thorough
def test_tune_finds_the_highest_rate_and_what_it_saves(queue, result):
    search = ("search.objective=capacity", "search.max_batches=[4,8,16]", "search.trials=6")
    sizes = ("capacity.trial_requests=200", "capacity.demand=1000", "cost.gpu_hour=2")
    outcome = queue("tune", *QUEUE, *search, *sizes, "search.confirm_repeats=3")
    tuned = result("run")
    assert (tuned["verdict"], tuned["best"]["max_batch"]) == ("improved", 16)
    assert tuned["capacity"]["rate"] == pytest.approx(
        replace(STEADY, slots=16).capacity(count=30_000), rel=0.1
    )
    saving = tuned["saving"]
    assert saving["default"]["rate"] == pytest.approx(STEADY.capacity(count=30_000), rel=0.15)
    assert saving["gpus"] == saving["default"]["replicas"] - tuned["capacity"]["replicas"] > 0
    assert saving["per_hour"] == 2 * saving["gpus"]
    assert f"{saving['gpus']} GPUs" in outcome.stdout
    assert ("open loop" in outcome.stderr, "in flight" in outcome.stderr) == (True, False)
    queue.arguments = ()
    queue("capacity", "--config-dir", "run", "--config-name", "best", "out=again")
    assert result("again")["capacity"]["rate"] == pytest.approx(tuned["capacity"]["rate"], rel=0.15)


def test_a_tune_whose_winner_misses_its_limits_says_so_first(modelled, result):
    modelled("tune", "goodput.ttft_ms=0.1", "search.objective=throughput", "search.trials=2", "out=run")
    assert "misses_limits" in [warning["code"] for warning in result("run")["warnings"]]
    report = Path("run/report.md").read_text()
    assert report.startswith("**100% of the requests miss")
    assert "servetune capacity" in report


@pytest.mark.thorough
def test_a_sweep_ranks_its_jobs_by_capacity(queue):
    queue(
        "capacity",
        "-m",
        "engine.max_batch=4,8",
        "goodput.ttft_ms=55",
        "capacity.max_requests=1000",
        "out=run",
    )
    assert "max\\_batch=8" in Path("run/report.md").read_text().partition("\n")[0]


@pytest.mark.thorough
@pytest.mark.parametrize("processes", [1, 2])
def test_over_http_an_overloaded_rate_does_not_hold(ask, engine, result, processes):
    """Whether a lower rate holds depends on this machine's load, so only the overload is asserted."""
    server = engine(engine="vllm", drafts=0, slots=1, step_s=0.001)
    limits = ("goodput.ttft_ms=1000", "capacity.max_requests=600", "search.timeout_s=0.001")
    clients = (f"backend.client_processes={processes}", "workload.rate=60", "workload.concurrency=24")
    ask("capacity", *server.at, *limits, *clients, code=3)
    (point,) = result("run")["capacity"]["curve"]
    assert (point["rate"], point["holds"]) == (60, False)
    assert "search_cut_short" in [warning["code"] for warning in result("run")["warnings"]]


@pytest.mark.thorough
@pytest.mark.parametrize("arm", ["aggregated", "disaggregated"])
def test_a_real_model_is_served_at_each_rate(servetune, checkpoints, result, arm):
    """Every rate keeps limits of an hour, but a backlog may grow on a busy machine."""
    model = (f"model.path={checkpoints('llama')}", "draft=none", f"arm={arm}", "workload=synthetic")
    work = ("workload.requests=8", "workload.max_tokens=2", "workload.prompt_tokens=8", "workload.rate=4")
    limits = ("goodput.latency_ms=3600000", "capacity.max_requests=30", "search.timeout_s=0.001")
    outcome = servetune("capacity", *model, *work, *limits, "out=run")
    assert outcome.code in (0, 3), outcome.stderr
    (point,) = result("run")["capacity"]["curve"]
    assert (point["rate"], point["requests"], point["attainment"]) == (4, 10, 1)


@pytest.mark.parametrize(
    ("arguments", "gpus"),
    [
        (["backend=vllm", "parallel.tp=2", "backend.args.data-parallel-size=3"], 6),
        (["backend=vllm", "backend.flags=-tp 4 --pipeline-parallel-size=2"], 8),
        (["backend=sglang", "backend.flags=--tp-size 8 --dp-size 8 --enable-dp-attention"], 8),
        (["backend.url=http://127.0.0.1:1", "cost.gpus=4"], 4),
    ],
)
def test_a_replica_counts_the_gpus_of_its_flags(configs, arguments, gpus):
    assert configs(*arguments)[0].replica_gpus == gpus
