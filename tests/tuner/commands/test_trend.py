"""`servetune trend`, on runs of a modelled worker."""

import csv
import shutil
from pathlib import Path

import pytest

from long_series import extend_series


def trend(servetune, *arguments):
    outcome = servetune("trend", "out=trend", *arguments)
    assert outcome.code == 0, outcome.stderr
    return outcome


def test_it_names_the_run_of_a_step_and_what_differed(modelled, servetune, storage, result, mlflow_runs):
    store = [f"search.storage={storage}"] if storage else []
    for night in range(7):
        changed = night >= 4
        modelled.set(
            **(
                {"slowdown": 1.25, "versions": {"torch": "3"}, "device": "B", "commit": "c2"}
                if changed
                else {}
            )
        )
        names = ("tracking.series=nightly", f"tracking.label=00{night}", f"out=night{night}")
        modelled("measure", *store, *names, f"engine.prefill_chunk={2048 if changed else 1024}")
        shutil.rmtree(f"night{night}")
    outcome = trend(servetune, *store, "tracking.series=nightly")
    (step,) = [each for each in result("trend")["trend"]["changes"] if each["metric"] == "output_tok_s"]
    assert (step["kind"], step["run"], step["is_worse"]) == ("step", 4, True)
    assert step["size"]["mean"] == pytest.approx(-0.2)
    assert {each["key"]: each["after"] for each in step["differences"]} == {
        "device": "B",
        "version of torch": "3",
        "model.revision": "c2",
        "engine.prefill_chunk": 2048,
    }
    assert "Output tokens/s fell by 20.0% at run 5 (004)" in outcome.stdout
    assert str(Path("trend/report.html").resolve()) in outcome.stdout.replace("\n", "")
    assert {(run.data.tags["series"], run.data.tags["label"]) for run in mlflow_runs()} == {
        ("nightly", f"00{night}") for night in range(7)
    }
    page = Path("trend/report.html").read_text()
    assert servetune("report", "report.from=trend").code == 0
    assert Path("trend/report.html").read_text() == page
    servetune("export", "export.from=trend", "export.target=vllm").assert_refused("trend")


def test_an_empty_series_is_refused_with_the_names_that_there_are(modelled, servetune):
    servetune("trend").assert_refused("tracking.series is missing")
    servetune("trend", "tracking.series=nightly").assert_refused("holds no run of 'nightly'")
    assert not list(Path().iterdir())
    modelled("measure", "-m", "tracking.series=nightly", "engine.max_batch=4,8", "seed=1,2")
    refused = servetune("trend", "tracking.series=nightly")
    refused.assert_refused("Its series are 'nightly/engine.max_batch=4', 'nightly/engine.max_batch=8'.")
    assert (
        "Too early to tell, with 2 runs"
        in trend(servetune, "tracking.series=nightly/engine.max_batch=4").stdout
    )


def test_a_label_without_a_series_still_tags_its_run(modelled, mlflow_runs):
    modelled("measure", "tracking.label=abc")
    assert mlflow_runs()[0].data.tags["label"] == "abc"


@pytest.mark.parametrize(
    ("levels", "headline"),
    [
        ([1] * 20, "Steady over 20 runs"),
        ([1] * 19 + [0.8], "lower than usual in the latest, run 20"),
        ([1] * 10 + [0.8] * 10 + [1] * 10, "at run 21"),
        ([0.998**n for n in range(60)], "% a run, from run 1"),
        ([1] * 4000 + [0.95] * 1000, "at run 4001"),
    ],
    ids=["steady", "latest", "mended", "drift", "long"],
)
def test_the_page_leads_with_what_matters_now(modelled, servetune, levels, headline):
    modelled("measure", "tracking.series=seed")
    extend_series(levels, "s")
    trend(servetune, "tracking.series=s")
    assert headline in Path("trend/report.md").read_text().partition("\n")[0]
    page = Path("trend/report.html").read_text()
    assert "<b>=" not in page
    assert len(page) < 1_000_000
    assert len(list(csv.DictReader(Path("trend/report.csv").read_text().splitlines()))) == len(levels)
