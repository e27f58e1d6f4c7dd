"""Studies that an earlier release began go on under this one, on either store.

Each archive holds what NAMED, FRONT and KILLED left on the modelled worker, which gave the versions of
servetune and Python as 0.0.9 and 3.10.0. KILLED was killed in its fourth trial.
"""

import json
import shutil
from contextlib import closing
from pathlib import Path

import optuna
import pytest

from folders import DATA
from rounding import rounded
from servetune.tuner.stores import format_1
from servetune.tuner.stores.database import Database
from servetune.tuner.stores.steps import StudyStep
from servetune.tuner.stores.studies import STUDY_FORMAT
from servetune.tuner.trials.trial import Trial

pytestmark = pytest.mark.thorough

NAMED = ["model.quantization=nvfp4", "search.study=kept", "search.tile_trials=4", "search.finalists=2"]
FRONT = ["search.objective=pareto", "search.study=front", "search.trials=5", "search.finalists=1"]
KILLED = ["model.quantization=mxfp8", "search.tile_trials=4", "search.trials=6", "search.finalists=1"]
TODAY = {"servetune": "7.0.0", "python": "3.14.0", "transformers": "9.0.0"}


@pytest.fixture(params=range(1, STUDY_FORMAT + 1), ids="format {}".format)
def tune(request, storage, modelled):
    shutil.unpack_archive(
        DATA / f"released/format_{request.param}_studies_{'postgres' if storage else 'sqlite'}.zip"
    )
    if storage:
        import psycopg

        with psycopg.connect(storage) as connection:
            connection.execute(Path("studies.sql").read_text())
    modelled.set(device="Modelled GPU", versions=TODAY)

    def run(*arguments, code=0):
        return modelled(
            "tune", *arguments, "search.confirm_repeats=2", f"search.storage={storage or 'null'}", code=code
        )

    return run


def optuna_trials(storage):
    with closing(Database(Path("servetune-home").resolve(), storage)) as database:
        summaries = optuna.get_all_study_summaries(database.optuna.storage, include_best_trial=False)
    return {summary.study_name: summary.n_trials for summary in summaries}


def test_a_named_study_gives_its_result_again_without_measuring(tune, modelled, result, storage):
    in_optuna = optuna_trials(storage)
    for folder, arguments in (("named", [*NAMED, "search.trials=4"]), ("front", FRONT)):
        before = result(folder)
        tune(*arguments, f"out={folder}")
        for section in ("trials", "tiles", "confirmation", "verdict", "best", "pareto", "graphs", "space"):
            assert rounded(result(folder)[section]) == rounded(before[section])
    assert (modelled.entries(), optuna_trials(storage)) == ([], in_optuna)


def test_a_named_study_goes_on_to_more_trials_and_repeats_none(tune, modelled, result, storage, mlflow_runs):
    before = result("named")
    tune(*NAMED, "search.trials=7", "out=named")
    after = result("named")
    assert (after["study"]["resumed"], after["trials"][:4], len(after["trials"])) == (
        True,
        before["trials"],
        7,
    )
    stages = [run.data.tags.get("stage") for run in mlflow_runs() if run.data.tags["study"] == "kept"]
    assert (stages.count("serving"), stages.count("default")) == (3, 0)
    assert len(modelled.calls("measure")) == 3 + stages.count("runoff") + stages.count("confirm")
    assert modelled.calls("tile") == modelled.calls("sizes") == []
    assert optuna_trials(storage)["kept/serving"] == 7


def test_an_unnamed_study_that_was_killed_goes_on(tune, modelled, result):
    tune(*KILLED, "out=killed")
    assert (result("killed")["study"]["resumed"], len(result("killed")["trials"])) == (True, 6)
    assert "chunk 8192" in modelled.calls("measure")[0]
    assert len(modelled.calls("measure")) == 3 + 2 * 2  # its last three trials, and the confirmation
    assert modelled.calls("tile") == modelled.calls("sizes") == []


def test_its_tile_timings_serve_a_new_study(tune, modelled, result, storage):
    in_optuna = optuna_trials(storage)
    tune(*NAMED, "search.study=new", "search.trials=1", "out=new")
    assert (modelled.calls("tile"), result("new")["tiles"]) == ([], result("named")["tiles"])
    assert optuna_trials(storage) == in_optuna | {"new/serving": 1}


def test_it_still_refuses_what_changes_its_meaning(tune):
    tune(*NAMED, "seed=1", code=None).assert_refused("seed was 0 and is now 1")


def test_after_a_change_to_its_kernel_its_trials_are_stale(tune, modelled, result):
    before = result("named")["trials"]
    modelled.set(device="Modelled GPU", versions=TODAY | {"grouped_kernel": "changed"})
    tune(*NAMED, "search.trials=2", "out=named")
    stale = [trial for trial in result("named")["trials"] if trial.get("stale")]
    assert [trial["metrics"] for trial in stale] == [trial["metrics"] for trial in before]
    assert {"experts" in call for call in modelled.calls("tile")} == {True}


def test_the_keys_of_steps_that_the_modelled_worker_never_takes(configs):
    (drafting,), (running,) = configs("draft.length=4"), configs("backend.url=http://127.0.0.1:1")
    assert format_1.key_of(StudyStep("control", (Trial(drafting),))) == "control/4"
    assert format_1.settings_text(drafting) == (
        "[1,2,4,8,16,24,32,40,48,56,64] padded, draft length 4, batch 64, chunk 2048, 6 clients"
    )
    assert format_1.key_of(StudyStep("trial", (Trial(running),))) == "clients/6"
    upgraded = json.loads(format_1.upgraded("clients/6", b'{"gpus": 1}'))
    assert upgraded == {"settings": {"concurrency": 6}, "outcome": {"gpus": 1}}
