"""What a release stored must open in every later one. Never rewrite an archive: add one for a new format.

Each holds what the fixture's commands left on the modelled worker, without the reports and MLflow's files.
"""

import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import yaml

import servetune as api
from folders import DATA
from rounding import rounded
from servetune.tuner.analysis.reference import Reference
from servetune.tuner.jobs.given_tiles import read_tile_table

ARCHIVES = sorted((DATA / "released").glob("format_?.zip"))
STUDY = [
    *("model.quantization=nvfp4", "search.study=kept", "search.tile_trials=4", "search.trials=4"),
    *("search.finalists=1", "search.confirm_repeats=2"),
]


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name)
def released(request, modelled):
    """From `tune STUDY out=tuned` and `measure -m seed=0,1 out=sweep`."""
    shutil.unpack_archive(request.param)
    modelled.set(device="Modelled GPU")
    return modelled


def test_a_study_resumes_with_all_that_it_measured(released, result):
    released("tune", *STUDY, "out=again")
    before, after = result("tuned"), result("again")
    assert (after["study"]["resumed"], released.entries()) == (True, [])
    for section in ("trials", "tiles", "confirmation", "verdict", "best"):
        assert rounded(after[section]) == rounded(before[section])


def test_a_best_config_runs_with_its_tiles(released, servetune, result):
    outcome = servetune("measure", "--config-dir", "tuned", "--config-name", "best", "out=again")
    assert outcome.code == 0, outcome.stderr
    assert result("again")["config"]["graphs"] == result("tuned")["best"]["graphs"]
    speeds = [result(run)["metrics"]["output_tok_s"] for run in ("again", "tuned")]
    assert speeds[0] == pytest.approx(speeds[1], rel=0.005)


def test_results_give_reports_and_exports(released, servetune, result):
    for run in ("tuned", "sweep"):
        assert servetune("report", f"report.from={run}").code == 0
        assert "Modelled GPU" in Path(run, "report.html").read_text()
    assert servetune("export", "export.from=tuned", "export.target=trtllm", "out=x").code == 0
    graphs = yaml.safe_load(Path("x/trtllm.yaml").read_text())["cuda_graph_config"]
    assert graphs["batch_sizes"] == result("tuned")["best"]["graphs"]["batch_sizes"]


def test_the_python_api_loads_them(released, result):
    tuned, sweep = api.load("tuned"), api.load("sweep")
    assert (tuned.metrics, len(tuned.trials)) == (result("tuned")["metrics"], len(result("tuned")["trials"]))
    assert [job["output_tok_s"] for job in sweep.trials] == [
        result(f"sweep/{n}")["metrics"]["output_tok_s"] for n in (0, 1)
    ]
    assert len(api.load("sweep/0").requests) == 24


def test_a_reference_and_a_tile_table_open_whole(released, result):
    reference, table = Reference.read(Path("sweep/0")), read_tile_table(Path("tuned/tiles.json"))
    assert [len(request.output) for request in reference.requests] == [128] * 24
    assert len(table.entries) == sum(row["kept"] for row in result("tuned")["tiles"]) > 0
    assert {entry.shape.weights for entry in table.entries} == {"mxfp8", "nvfp4"}


def test_a_run_with_a_schedule_an_eval_and_precisions_opens_whole(servetune):
    """From a real `tune` on a CPU, with a search over four weight formats."""
    shutil.unpack_archive(DATA / "released/format_2_precisions.zip")
    reference = Reference.read(Path("tuned"))
    assert (len(reference.eval_marks), sum(reference.eval_marks)) == (24, 20)
    assert reference.conditions["draft.schedule"] == [[2, 3], [6, 0]]
    assert {one.drafted for request in reference.requests for one in request.rounds} == {3}
    assert servetune("report", "report.from=tuned").code == 0
    table = Path("tuned/report.md").read_text().partition("Precision")[2]
    assert re.search(r"nvfp4 .*FAILED.* 0\.883 ", table)
    assert re.search(r"fp8 .*passed.* 1\.000 .* 0\.750 ", table)


def test_a_study_from_before_rows_had_settings_goes_on_without_them(modelled, result):
    Path("rows.jsonl").write_text('{"prompt_token_ids": [1, 2], "temperature": 0.7}\n' * 24)
    study = ("workload=file", "workload.path=rows.jsonl", "search.trials=1", "search.confirm_repeats=2")
    modelled("tune", *study, "search.study=old", "workload.row_sampling=false")
    with closing(sqlite3.connect("servetune-home/studies.db")) as store, store:
        newer_keys = '$.settings."workload.row_sampling"', '$.settings."search.where"'
        store.execute("UPDATE servetune_studies SET conditions = json_remove(conditions, ?, ?)", newer_keys)
    for name, is_old in (("old", True), ("new", False)):
        modelled("tune", *study, f"search.study={name}", f"out={name}")
        assert result(name)["study"]["resumed"] == is_old
        assert result(name)["config"]["workload"]["row_sampling"] != is_old
