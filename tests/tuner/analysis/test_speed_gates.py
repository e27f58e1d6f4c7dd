"""Speed gates: their error rates in simulation, and whole commands."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.stats

from servetune.tuner.analysis.speed import needs_another_run, speed_gates

DROP = "gates.max_throughput_drop=0.03"
NIGHTS = 1000


def h100_residuals():
    runs = json.loads((Path(__file__).parents[2] / "data/h100_noise.json").read_text())["runs"].values()
    return np.concatenate([(np.log(r) - np.log(r).mean()) * np.sqrt(len(r) / (len(r) - 1)) for r in runs])


def timed(config, draw, reference=None):
    runs = [{"output_tok_s": draw()}]
    while needs_another_run(config, runs, reference):
        runs.append({"output_tok_s": draw()})
    return runs


@pytest.mark.parametrize("recorded_with_the_gate", [True, False])
@pytest.mark.parametrize("noise", ["h100", 0.02])
def test_a_gate_of_3_percent_passes_unchanged_runs_and_catches_a_drop_of_6(
    configs, noise, recorded_with_the_gate
):
    recording = configs("gates.record=new", *[DROP] * recorded_with_the_gate)[0].gates
    gated, rng = configs("gates.reference=old", DROP)[0].gates, np.random.default_rng(0)
    residuals = h100_residuals() if noise == "h100" else rng.normal(0, noise, 100_000)

    def night(speed):
        reference = timed(recording, lambda: np.exp(rng.choice(residuals)))
        runs = timed(gated, lambda: speed * np.exp(rng.choice(residuals)), reference)
        return not speed_gates(gated, runs, reference)[0].passed, len(runs)

    (false_alarms, runs), (caught, _) = (np.mean([night(s) for _ in range(NIGHTS)], 0) for s in (1, 0.94))
    print(f"{noise} {recorded_with_the_gate=}: {false_alarms=:.1%} {caught=:.1%} {runs=:.1f}")
    assert false_alarms <= 0.05
    assert caught >= 0.95


def test_the_interval_is_that_of_students_test(configs):
    ours, theirs = [11.0, 11.5, 10.8], [10.0, 10.2, 9.7, 10.1]
    config = configs("gates.reference=old", "gates.max_latency_rise=0.02")[0].gates
    (gate,) = speed_gates(config, *([{"ttft_ms_p50": ms} for ms in side] for side in (ours, theirs)))
    expected = scipy.stats.ttest_ind(np.log(ours), np.log(theirs)).confidence_interval()
    assert gate.speed.interval == pytest.approx(np.expm1(expected))
    assert (gate.name, gate.passed) == ("max_latency_rise/ttft_ms_p50", False)


def test_a_run_without_the_figure_fails(configs):
    config = configs("gates.reference=old", DROP)[0].gates
    (gate,) = speed_gates(config, [{"output_tok_s": 0.0}], [{"output_tok_s": 5.0}])
    assert (gate.passed, gate.value) == (False, None)


def test_a_slower_build_fails_in_junit_and_markdown(modelled, result):
    modelled("measure", "gates.record=ref", "out=first")
    assert len(modelled.calls("measure")) == 3
    gated = ("gates.reference=ref", DROP, "gates.max_latency_rise=0.1")
    modelled("measure", *gated, "out=same")
    assert len(modelled.calls("measure")) == 4
    assert [gate["passed"] for gate in result("same")["gates"]] == [True] * 3

    modelled.set(slowdown=1.25)
    outcome = modelled("measure", *gated, "out=slower", code=3)
    assert "max_throughput_drop is 0.20" in outcome.stderr
    failed = ElementTree.parse("slower/junit.xml").findall(".//testcase[failure]")
    assert [case.get("name") for case in failed] == ["max_throughput_drop"]
    assert "| max\\_throughput\\_drop | FAILED |" in Path("slower/report.md").read_text()


def test_a_look_that_cannot_tell_is_repeated_and_then_says_so(modelled, result):
    modelled.set(noise=0.2)
    modelled("measure", "out=ref")
    modelled("measure", "gates.reference=ref", DROP, "gates.max_runs=4", "out=run")
    (gate,) = result("run")["gates"]
    assert (gate["speed"]["runs"], gate["speed"]["reference_runs"], gate["conclusive"]) == (4, 1, False)
    assert [warning["code"] for warning in result("run")["warnings"]] == ["noisy_speed"]


def test_what_cannot_be_compared_is_refused(modelled):
    modelled("measure", "out=ref")
    gated = ("gates.reference=ref", DROP)
    modelled("measure", DROP, code=2).assert_refused("needs gates.reference")
    modelled("measure", "gates.reference=ref", "gates.max_throughput_drop=3", code=2).assert_refused("0.03")
    modelled("measure", *gated, "workload.concurrency=2", code=2).assert_refused("workload.concurrency=12")
    modelled("capacity", *gated, "goodput.ttft_ms=9", code=2).assert_refused("changes the load")
    modelled.set(device="Other CPU")
    modelled("measure", *gated, code=2).assert_refused("Modelled CPU", "Other CPU")
    earlier = json.loads(Path("ref/reference.json").read_text())
    del earlier["speed"]
    Path("ref/reference.json").write_text(json.dumps(earlier))
    modelled("measure", *gated, code=2).assert_refused("no speed figures")


def test_a_recording_leaves_a_config_that_runs_again(modelled):
    modelled("measure", "gates.record=ref", DROP, "out=run")
    modelled("measure", "--config-dir", "run", "--config-name", "as-run")


def test_a_collapse_at_another_url_exits_with_3(ask, engine, result):
    """The reference's figure is raised, so that this machine's speed has no part in the outcome."""
    ask("measure", *engine().at, out="ref")
    reference = json.loads(Path("ref/reference.json").read_text())
    reference["speed"]["runs"][0]["output_tok_s"] = 1e9
    Path("ref/reference.json").write_text(json.dumps(reference))
    ask("measure", *engine().at, "gates.reference=ref", DROP, code=3)
    assert [gate["name"] for gate in result("run")["gates"] if not gate["passed"]] == ["max_throughput_drop"]


def test_tune_holds_its_winner_to_the_reference(modelled, result):
    modelled("measure", "gates.record=ref")
    gated = ("gates.reference=ref", DROP, "search.trials=2")
    modelled("tune", *gated, "out=same")
    (gate,) = result("same")["gates"]
    assert (gate["name"], gate["passed"]) == ("max_throughput_drop", True)
    modelled.set(slowdown=3)
    modelled("tune", *gated, "out=slower", code=3)
    assert result("slower")["binding"]["name"] == "max_throughput_drop"
