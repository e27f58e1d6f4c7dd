"""What a report or an MLflow run claims follows from the figures beside it."""

import re
from pathlib import Path

import pytest

from servetune.dashboards.base.chart import Axis
from servetune.dashboards.formats.scales import scale_of
from servetune.dashboards.pages.run import page_of
from servetune.dashboards.sections.charts import batches_chart
from servetune.dashboards.sections.gates import status_of, tally
from servetune.tuner.analysis.gates import fixed_gates
from servetune.tuner.config.sections.serving import GraphsConfig
from servetune.tuner.trials.findings import Gate
from servetune.tuner.trials.results.serving import CompareResult
from servetune.tuner.trials.results.tuning import TuneResult

pytestmark = pytest.mark.thorough

QUICK = ["search.confirm_repeats=2", "search.finalists=1"]


def number(cell):
    return float(cell.replace(",", "").rstrip("%"))


def tables_of(page):
    return {
        s.title: block for s in page.findings.sections for block in s.blocks if not isinstance(block, str)
    }


def assert_changes_follow(table):
    changed = [row.cells[:3] for row in table.rows if row.cells[2].endswith("%")]
    assert changed
    for before, after, change in changed:
        assert 100 * (number(after) / number(before) - 1) == pytest.approx(number(change), abs=0.1, rel=0.01)


def test_a_gate_that_cannot_fail_is_not_counted(configs):
    real = Gate("acceptance_length", True, 2.0, 1.9, 2.0)
    idle = Gate("gsm8k_accuracy", True, 0.0, 0.0, 0.0)
    assert tally([real, idle], False) == "Gates: 1 of 1 passed. Not counted: 1 gate that cannot fail."
    floors = configs("gates.min_acceptance_length=1", "gates.min_acceptance_rate=0")[0].gates
    gates = fixed_gates(floors, {"acceptance_length": 1.5, "acceptance_rate": 0.2})
    assert [status_of(each).text for each in (gates, [idle], [])] == ["none can fail"] * 2 + ["none set"]


def test_a_sweep_says_that_no_gate_was_set_marks_its_winner_and_stays_small(modelled):
    modelled("measure", "-m", "workload.concurrency=2,12,4", "out=sweep")
    markdown = Path("sweep/report.md").read_text()
    assert markdown.startswith("**Fastest: workload.concurrency=12**")
    assert "No gate was set" in markdown
    assert "[1: workload.concurrency=12](1/report.md) **(fastest)**" in markdown
    assert "(../report.md)" in Path("sweep/1/report.md").read_text()
    assert len(list(Path("servetune-home/artifacts").glob("*/artifacts/1/report.html"))) == 1
    assert sum(file.stat().st_size for file in Path().rglob("*") if file.is_file()) < 3 * 1e6


def test_a_comparison_shows_what_is_shared_the_winner_and_its_gain(modelled, result, mlflow_runs):
    modelled("compare", "compare.key=kv.dtype", "compare.values=[auto,fp8]", "out=same")
    assert "KV cache" not in str(page_of(CompareResult(**result("same")), Path()).findings.context)
    modelled("compare", "compare.key=engine.max_batch", "compare.values=[2,12]", "out=run")
    found = CompareResult(**result("run"))
    assert_changes_follow(tables_of(page_of(found, Path()))["engine.max_batch=12 against engine.max_batch=2"])
    (run,) = (run for run in mlflow_runs() if run.info.run_id == found.mlflow_run_id)
    assert ("[engine.max_batch=12 wins]" in run.info.run_name, "engine.max_batch" in run.data.params) == (
        True,
        False,
    )
    assert run.data.metrics["gain_mean"] == found.sides[1].gain.mean
    assert run.data.metrics["output_tok_s"] == found.sides[1].metrics["output_tok_s"]


def test_a_studys_page_has_one_gain_one_name_for_each_trial_and_a_front_that_nothing_beats(modelled, result):
    modelled(
        "tune", "graphs.batch_sizes=[64]", "search.objective=pareto", "search.trials=10", *QUICK, "out=run"
    )
    found = TuneResult(**result("run"))
    page = page_of(found, Path("run"))
    tables, charts = tables_of(page), {chart.title: chart for chart in page.findings.charts}
    assert_changes_follow(tables["The closing contest"])
    assert tables["The closing contest"].rows[0].cells[2] in page.findings.decision.headline
    assert f"The winner is {found.confirmation.tuned.name}." in page.findings.decision.grounds

    trials = tables[f"Trials ({len(found.trials)})"]
    settings = [tuple(row.cells[trials.headers.index("TPOT p50, ms") + 1 :]) for row in trials.rows]
    assert len(set(settings)) == len(settings)
    _, others, front = (series.points for series in charts["Pareto front"].plots[0].series)
    assert not any(other.x > point.x and other.y > point.y for other in others for point in front)
    assert {point.label for point in front} == {point.name for point in found.pareto}
    assert {point.label for point in (*others, *front)} <= {row.name for row in trials.rows}
    assert found.mlflow_run_id[:8] in page.title
    assert page.identity[:2] == [f"{found.finished_at:%Y-%m-%d %H:%M:%S %z}", f"study {found.study.name}"]


@pytest.mark.parametrize(
    ("load", "is_light"),
    [
        (["workload.rate=5", "goodput.ttft_ms=1e6"], True),
        (["workload.rate=5", "goodput.ttft_ms=1e-6"], False),
        (["goodput.ttft_ms=1e6"], False),
    ],
)
def test_a_study_says_when_its_arrivals_leave_nothing_to_gain(load, is_light, modelled):
    modelled("tune", *load, "search.trials=1", *QUICK, "out=run")
    assert ("keeps the limits for 100.0% of the requests" in Path("run/report.md").read_text()) == is_light


def test_an_infeasible_study_gives_its_limit_in_units_and_shows_in_mlflow(modelled, result, mlflow_runs):
    modelled("tune", "gates.max_ttft_ms_p99=1", "search.trials=3", *QUICK, "out=run", code=3)
    markdown, closest = Path("run/report.md").read_text(), result("run")["binding"]["closest_trial"]
    assert re.search(r"TTFT p99 is [\d.]+ ms, over its limit of 1 ms", markdown)
    assert ("% off" in markdown, f"| {closest} **(closest)**" in markdown) == (False, True)
    names = [run.info.run_name for run in mlflow_runs() if run.data.tags["gates"] == "failed"]
    assert sorted(re.search(r"\[([a-z ]+)]", name)[1] for name in names) == [
        *["fails gates"] * 3,
        "infeasible",
    ]


@pytest.mark.parametrize(
    ("scale", "values"),
    [
        ("whole", [0, 1]),
        ("whole", [3]),
        ("log", [3, 4]),
        ("log", [1, 1e5]),
        ("linear", [7, 7.01]),
        ("linear", [400, 400 + 1e-13]),
    ],
)
def test_an_axis_fits_its_data(scale, values):
    fitted = scale_of(Axis("", scale), values, 10)
    assert all(0 < fitted.at(value) <= 1 for value in values)
    assert len({label for _, label in fitted.ticks}) == len(fitted.ticks) >= min(len(values), 2)
    assert all(len(label) < 10 for _, label in fitted.ticks)
    assert scale != "whole" or all(label.isdigit() for _, label in fitted.ticks)


def test_graph_sizes_that_no_batch_reached_do_not_stretch_the_axis():
    (chart,) = batches_chart({1: 5, 4: 9}, GraphsConfig(batch_sizes=[1, 2, 4, 8, 64], padding=True))
    assert max(point.x for series in chart.plots[0].series for point in series.points) == 4
