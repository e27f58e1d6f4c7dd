"""Reports: what they say, and that a browser shows them, alone and inside the MLflow UI."""

import csv
import re
import shlex
import shutil
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

import forked
from browser import watched_page
from servetune.dashboards.pages.tune.charts import charts_of
from servetune.dashboards.sections.charts import padding_of
from servetune.tuner.config.sections.serving import GraphsConfig
from servetune.tuner.stores.sqlite import sqlite_url
from servetune.tuner.tracking.mlflow_server import MlflowClient
from servetune.tuner.trials.results.tuning import TuneResult

HOSTILE = "=cmd|</script><img src=x onerror=alert(1)>[a](b)"
TUNE_CHARTS = [
    *("Decode batches and captured sizes", "Tiles against the floor", "Pareto front"),
    *("Search history", "Parameter importance"),
]


@pytest.fixture
def study(modelled):
    modelled.set(device="Modelled GPU")
    budget = [
        "search.trials=20",
        "search.tile_trials=2",
        "search.finalists=1",
        "search.confirm_repeats=2",
        "search.prune=false",
    ]
    modelled(
        "tune",
        "model.quantization=mxfp8",
        "graphs.batch_sizes=[64]",
        "gemm.tiles=null",
        *budget,
        f"model.path={HOSTILE}",
    )
    (folder,) = Path("servetune-home/runs").iterdir()
    return folder.resolve()


def test_padding_is_counted_in_rows():
    histogram = {1: 10, 3: 2, 4: 7, 9: 5}
    assert padding_of(histogram, GraphsConfig(batch_sizes=[4, 8], padding=True)) == (
        {1: 30, 3: 2, 4: 0, 9: 0},
        5,
    )
    assert padding_of(histogram, GraphsConfig(batch_sizes=[4, 8], padding=False)) == (
        dict.fromkeys(histogram, 0),
        17,
    )


def test_a_study_leads_with_its_decision_and_rebuilds_after_a_move(study, servetune, result):
    found = result(study)
    gain, markdown = found["confirmation"]["gain"], (study / "report.md").read_text()
    assert markdown.startswith(f"**Deploy the tuned config: {gain['mean']:+.1%} throughput**")
    assert f"95% interval {gain['low']:+.1%} to {gain['high']:+.1%}" in markdown
    rows = list(csv.DictReader((study / "report.csv").read_text().splitlines()))
    assert [float(row["output tokens/s"]) for row in rows] == [
        found["confirmation"][side]["metrics"]["output_tok_s"] for side in ("default", "tuned")
    ]
    charts = {chart.title: chart for chart in charts_of(TuneResult(**found))}
    assert list(charts) == TUNE_CHARTS
    floor = charts["Tiles against the floor"].plots[0].series[2]
    assert floor.points[0].y == pytest.approx(4096 * 4096 * 33 / 32 / 2500e3)
    assert sum(found["importance"].values()) == pytest.approx(1)

    moved = study.rename(Path("it's moved").resolve())
    (moved / "report.html").unlink()
    assert servetune("report", f"report.from={moved}").code == 0
    command = shlex.quote(f"export.from={moved}").replace("'", "&#39;").replace('"', "&#34;")
    assert f"servetune export {command} export.target=vllm" in (moved / "report.html").read_text()
    assert servetune("report", f"report.from={moved}", "out=copy").code == 0
    assert Path("copy/report.md").read_text() == (moved / "report.md").read_text()
    assert Path("copy/report.md").read_text().partition("```")[0] == markdown.partition("```")[0]
    servetune("report", f"report.from={moved}", "out=copy").assert_refused("earlier run")
    servetune("report", "report.from=copy").assert_refused("report.from:", "has no result.json")
    servetune("report").assert_refused("report.from is missing")


def test_a_sweep_has_one_parent_named_jobs_and_a_report_of_all_that_ran(modelled, mlflow_runs, servetune):
    modelled("measure", "-m", "workload.concurrency=2,12,0", "gates.max_tpot_ms_p50=2", "out=sweep", code=2)
    runs = {run.info.run_name: run for run in mlflow_runs()}
    parent = runs.pop("sweep of measure over workload.concurrency")
    assert {name: run.data.tags["mlflow.parentRunId"] for name, run in runs.items()} == dict.fromkeys(
        ("workload.concurrency=2", "workload.concurrency=12 [fails gates]"), parent.info.run_id
    )
    first, second = (run.data.params for run in runs.values())
    assert {key for key in first if first[key] != second[key]} == {"workload.concurrency"}
    assert parent.info.status == "FAILED"
    markdown = Path("sweep/report.md").read_text()
    assert markdown.startswith("**Fastest that passes its gates: workload.concurrency=2**")
    assert ("FAILED: max" in markdown, "no result: exit code 2" in markdown, "CPU figures" in markdown) == (
        True,
    ) * 3
    Path("sweep/report.md").unlink()
    assert servetune("report", "report.from=sweep").code == 0
    assert Path("sweep/report.md").read_text() == markdown


def test_users_text_stays_text_in_markdown_and_csv(modelled):
    modelled(
        "compare",
        "compare.key=draft.path",
        f"compare.values=['{HOSTILE.replace('/', '')}',b]",
        "draft=eagle3",
        "draft.path=a",
        "out=run",
    )
    rows = list(csv.DictReader(Path("run/report.csv").read_text().splitlines()))
    assert rows[0]["draft"] == f"'{HOSTILE.replace('/', '')} x3"
    markdown = Path("run/report.md").read_text()
    assert r"=cmd\|\<script\>\<img src=x onerror=alert(1)\>\[a\](b)" in markdown
    assert "<img" not in Path("run/report.html").read_text()


def test_a_copied_home_keeps_its_artifacts_and_takes_new_runs(modelled, mlflow_runs):
    modelled("measure")
    Path("servetune-home").rename("copy é%")
    modelled("measure", "home=copy é%")
    client = MlflowClient(sqlite_url(Path("copy é%/mlflow.db").resolve()))
    for run in mlflow_runs("copy é%"):
        assert {"report.html", "result.json"} <= {
            file.path for file in client.list_artifacts(run.info.run_id)
        }
    assert (len(mlflow_runs("copy é%")), Path("servetune-home").exists()) == (2, False)


def assert_shows_the_study(frame):
    frame.locator("figure .plot").nth(len(TUNE_CHARTS) - 1).wait_for()
    assert frame.locator("figcaption h3").all_inner_texts() == TUNE_CHARTS
    assert frame.locator("main h2").first.inner_text().startswith("Deploy the tuned config")
    assert HOSTILE in frame.locator("header").inner_text()
    assert frame.locator(".plot .point").count() > 20


@pytest.mark.services
def test_a_browser_shows_the_report_alone_and_in_the_ui_of_a_copied_home(study, result, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    run_id, origin = result(study)["mlflow_run_id"], f"http://127.0.0.1:{port}/"
    shutil.copy(study / "report.html", "alone.html")
    Path("servetune-home").rename("copied")

    def ui_answers():
        with suppress(OSError):
            return urllib.request.urlopen(f"{origin}health", timeout=5).status == 200

    command = [sys.executable, "-m", "servetune", "ui", "home=copied", f"ui.port={port}"]
    with Path("ui.txt").open("w") as said, subprocess.Popen(command, stderr=said) as ui:
        try:
            with watched_page(Path("alone.html").resolve().as_uri()) as page:
                page.goto(Path("alone.html").resolve().as_uri())
                assert_shows_the_study(page)
                page.screenshot(path=tmp_path / "alone.png", full_page=True)
            forked.wait_until(ui_answers)
            with watched_page(origin) as page:
                page.goto(re.search(r"http://\S+", Path("ui.txt").read_text())[0])
                page.get_by_text("tune [improved]").first.wait_for()
                page.goto(f"{origin}#/experiments/1/runs/{run_id}/artifacts")
                page.get_by_text("report.html").first.click()
                assert_shows_the_study(page.frame_locator("iframe"))
                page.screenshot(path=tmp_path / "mlflow.png")
        finally:
            ui.terminate()
