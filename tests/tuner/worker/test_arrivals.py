"""Clients, arrivals and the metrics that follow from them."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from servetune.runtime.scheduling.request import Request
from servetune.tuner.analysis.metrics import derive
from servetune.tuner.config.sections.limits import GoodputConfig
from servetune.tuner.traffic.conversation import Conversation, Turn
from servetune.tuner.traffic.workloads import arrival_times
from servetune.tuner.trials.measurement import RequestRecord
from servetune.tuner.worker import clients


class OneTokenASecond:
    """A server, and the clock that its clients read."""

    def __init__(self):
        self.now, self.running = 0.0, []

    @property
    def idle(self):
        return not self.running

    def submit(self, request):
        self.running.append(request)

    def step(self):
        self.now += 1
        grown = self.running
        for request in grown:
            request.output.append(0)
        self.running = [request for request in grown if not request.finished]
        return grown

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def serve(monkeypatch):
    def times(count, concurrency, *arguments):
        monkeypatch.setattr(clients, "time", server := OneTokenASecond())
        conversations = [Conversation((Turn(Request([1], 2)),))] * count
        records = clients.run_clients(server, conversations, concurrency, lambda _: None, *arguments)
        return np.array([(r.sent_s, r.first_token_s, r.finished_s) for r in records]).round(6).tolist()

    return times


def test_a_closed_loop_sends_as_soon_as_a_client_is_free(serve):
    assert serve(3, 2) == [[0, 1, 2], [0, 1, 2], [2, 3, 4]]


def test_requests_are_sent_when_they_arrive_and_any_wait_counts(serve):
    assert serve(3, 3, [0, 0.5, 10]) == [[0, 1, 2], [0.5, 2, 3], [10, 11, 12]]
    assert serve(3, 1, [0, 0.5, 0.6]) == [[0, 1, 2], [0.5, 3, 4], [0.6, 5, 6]]


@pytest.mark.parametrize(("arrivals", "third_sent_s"), [(None, 7), ([0, 0], 20)])
def test_a_turn_waits_for_its_think_time_and_its_arrival_and_keeps_its_client(
    arrivals, third_sent_s, monkeypatch
):
    monkeypatch.setattr(clients, "time", server := OneTokenASecond())
    request = Request([1], 2)
    turns = Turn(request), Turn(request, think_s=3), Turn(request, after_opening_s=20)
    conversations = [Conversation(turns), Conversation(turns[:1])]
    records = clients.run_clients(server, conversations, 1, lambda _: None, arrivals)
    assert [r.finished_s for r in records] == pytest.approx([2, 7, third_sent_s + 2, third_sent_s + 4])
    assert [r.sent_s for r in records[:3]] == pytest.approx([0, 5, third_sent_s])


def test_a_run_that_is_given_up_sends_no_more(serve):
    assert serve(9, 1, None, 3) == [[0, 1, 2], [2, 3, 4]]


@pytest.mark.parametrize("burstiness", [1, 0.25])
def test_gaps_between_arrivals_are_gamma_distributed(burstiness, configs):
    (config,) = configs("workload.rate=50", f"workload.burstiness={burstiness}", "workload.requests=5001")
    gaps = np.diff(arrival_times(config.workload, seed=0))
    assert (gaps.sum(), config.workload.concurrency) == (pytest.approx(100), 5001)
    assert stats.kstest(gaps, stats.gamma(burstiness, scale=1 / 50 / burstiness).cdf).pvalue > 0.01
    assert arrival_times(config.workload.model_copy(update={"requests": 1}), seed=0) == [0]


def metrics_of(requests, **limits):
    goodput = GoodputConfig(**dict.fromkeys(GoodputConfig.model_fields) | limits)
    facts = {"draft_length": 0, "figures": {}, "gpus": 2, "kv": None, "is_of_a_server": False}
    return derive(SimpleNamespace(requests=requests, goodput=goodput, answers=(), **facts))


def test_metrics_follow_vllm_bench_serve():
    requests = (RequestRecord([0] * 10, [0] * 5, 0.0, 0.1, 0.5), RequestRecord([0] * 4, [0], 1.7, 2.0, 2.0))
    expected = {"output_tok_s": 3, "output_tok_s_per_gpu": 1.5, "total_tok_s": 10, "user_tok_s": 10}
    expected |= {"ttft_ms_p50": 200, "ttft_ms_p99": 298, "tpot_ms_p50": 100, "tpot_ms_p99": 100}
    assert metrics_of(requests) == pytest.approx(expected)
    assert metrics_of(requests[1:])["tpot_ms_p50"] is None
    limits = [
        {"ttft_ms": 400},
        {"ttft_ms": 200},
        {"tpot_ms": 90},
        {"latency_ms": 400},
        {"ttft_ms": 200, "tpot_ms": 90},
    ]
    assert [metrics_of(requests, **limit)["goodput_req_s"] for limit in limits] == [1, 0.5, 0.5, 0.5, 0]


@pytest.mark.parametrize("arm", ["aggregated", "disaggregated"])
@pytest.mark.thorough
def test_poisson_arrivals_are_paced_and_served_in_full(arm, servetune, checkpoints, result, device):
    arguments = [
        f"model.path={checkpoints('llama')}",
        f"arm={arm}",
        "model.dtype=float32",
        "workload.requests=6",
    ]
    arguments += ["workload.max_tokens=5", "goodput.ttft_ms=1e6", "compare.repeats=2"]
    outcome = servetune(
        "compare", *arguments, "compare.key=workload.rate", "compare.values=[null,10]", "out=run"
    )
    assert outcome.code == 0, outcome.stderr
    closed, arriving = (side["metrics"] for side in result("run")["sides"])
    assert arriving["goodput_req_s"] < 6 / 0.5  # the last request arrives after half a second
    assert arriving["output_tok_s"] / arriving["goodput_req_s"] == pytest.approx(
        closed["output_tok_s"] / closed["goodput_req_s"]
    )
