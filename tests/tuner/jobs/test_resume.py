"""Kills, interrupts, and many processes on one store."""

import os
import random
import signal
import sqlite3
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import optuna
import pytest
import yaml
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import select, text

import forked
from forked import is_alive, wait_until
from servetune.tuner.stores import tables
from servetune.tuner.stores.database import Database

pytestmark = pytest.mark.thorough

HOME = Path("servetune-home")
QUICK = ["search.confirm_repeats=2", "search.finalists=1"]


def stored(storage):
    """Every finished measurement and tile timing, in order."""
    with closing(Database(HOME.resolve(), storage)) as database:
        outcomes, timings = (
            database.read(select(t).order_by("id")) for t in (tables.outcomes, tables.tile_timings)
        )
    return [row for row in outcomes if not row.key.startswith(("sizes", "tiles"))], timings


def optuna_trials(storage):
    with closing(Database(HOME.resolve(), storage)) as database:
        store = database.optuna.storage
        names = optuna.get_all_study_names(store)
        return [trial for name in names for trial in optuna.load_study(study_name=name, storage=store).trials]


@pytest.mark.exhaustive("postgres")
def test_kills_at_random_moments_lose_and_repeat_nothing(storage, modelled, mlflow_runs, result, request):
    modelled.set(device="Modelled GPU", seconds=0.02)
    arguments = [
        "tune",
        *modelled.arguments,
        "model.quantization=mxfp8",
        "search.tile_trials=6",
        "search.trials=24",
    ]
    arguments += ["out=run", f"search.storage={storage or 'null'}"]
    rng, calls_in_all = random.Random(0), 4 * 6 + 4 * 12 + 3 + 25 + 3 * 2 + 2 * 6
    # The first kills fall while the stores are being created, and the others after a random call.
    early, later = (4, 16) if request.config.getoption("--exhaustive") and not storage else (2, 6)
    moments = [*[0] * early, *sorted(rng.sample(range(1, calls_in_all - 8), later))]
    before = [], []
    for moment in moments:
        calls, command = len(modelled.calls("measure")), forked.start(*arguments, with_stores=False)
        target = moment and max(moment, len(modelled.entries()) + 1)
        wait_until(lambda: len(modelled.entries()) >= target or not command.is_alive())  # noqa: B023
        time.sleep(rng.uniform(0, 0.1 if moment else 3))
        command.kill()
        command.join()
        assert command.exitcode == -signal.SIGKILL, Path("output.txt").read_text()
        if moment:  # before that, opening the stores here would finish making them for the next command
            after = stored(storage)
            assert [now[: len(then)] for then, now in zip(before, after, strict=True)] == list(before)
            if before[0]:  # only the one that was under way is not stored
                assert len(modelled.calls("measure")) - calls - (len(after[0]) - len(before[0])) in (0, 1)
            before = after
    modelled(*arguments[:1], *arguments[1 + len(modelled.arguments) :])

    outcomes, timings = stored(storage)
    assert (outcomes[: len(before[0])], timings[: len(before[1])]) == before
    assert len({row.study for row in outcomes}) == 1
    assert len({(row.m, row.n, str(row.tile)) for row in timings}) == len(timings) == 4 * 6
    assert (len(result("run")["trials"]), result("run")["study"]["resumed"]) == (24, True)
    runs = mlflow_runs()
    stages = Counter(run.data.tags.get("stage") for run in runs)
    assert [stages[name] for name in ("default", "tile", "serving", "runoff", "confirm")] == [
        1,
        24,
        24,
        6,
        12,
    ]
    assert Counter(run.info.status for run in runs if "stage" not in run.data.tags)["FINISHED"] == 1
    assert "RUNNING" not in {run.info.status for run in runs}
    assert all(run.data.params for run in runs if run.info.status == "FINISHED")
    trials = optuna_trials(storage)
    assert (len(trials), all(trial.state.is_finished() for trial in trials)) == (24 + 24, True)
    wait_until(lambda: not any(is_alive(pid) for pid, *_ in modelled.entries()))


def test_eight_processes_start_on_one_empty_home_and_all_finish(storage, modelled, mlflow_runs, result):
    arguments = [
        "tune",
        *modelled.arguments,
        *QUICK,
        "search.trials=3",
        f"search.storage={storage or 'null'}",
    ]
    commands = [forked.start(*arguments, f"out={n}", with_stores=False) for n in range(8)]
    for command in commands:
        command.join()
    assert [command.exitcode for command in commands] == [0] * 8, Path("output.txt").read_text()
    assert len({result(str(n))["study"]["name"] for n in range(8)}) == 8
    assert Counter(run.info.status for run in mlflow_runs()) == {"FINISHED": 8 * (1 + 3 + 4)}


@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_the_best_so_far_and_the_same_command_goes_on(
    interrupt, modelled, result, mlflow_runs
):
    modelled.set(faults={"chunk 8192": "hang"})
    arguments = [*QUICK, "search.trials=6", "out=run"]
    command = forked.start("tune", *modelled.arguments, *arguments)
    wait_until(lambda: any("chunk 8192" in call for call in modelled.calls("measure")))
    os.kill(command.pid, interrupt)
    command.join()
    kept, best = result("run"), Path("run/best.yaml").read_text()
    assert (command.exitcode, kept["interrupted"], kept["verdict"]) == (130, True, "keep_default")
    leader = max((t for t in kept["trials"] if t["in_space"]), key=lambda t: t["metrics"]["output_tok_s"])
    assert yaml.safe_load(best)["graphs"] == leader["graphs"] != kept["config"]["graphs"]
    assert best.startswith("# The search was interrupted")
    assert [warning["code"] for warning in kept["warnings"]] == ["unconfirmed"]

    modelled.set()
    modelled("measure", "out=run", code=None).assert_refused("earlier run")
    modelled("tune", *arguments, "seed=1", code=None).assert_refused("earlier run")
    assert "Resuming study" in modelled("tune", *arguments).stderr
    assert result("run")["trials"][: len(kept["trials"])] == kept["trials"]
    assert (result("run")["interrupted"], Path("run/best.yaml").read_text().startswith("# Run")) == (
        False,
        True,
    )
    assert len(modelled.calls("measure")) == 6 + 1 + 4
    assert sorted(run.info.status for run in mlflow_runs() if "stage" not in run.data.tags) == [
        "FINISHED",
        "KILLED",
    ]
    modelled("tune", *arguments, code=None).assert_refused("earlier run")


def test_a_named_study_measures_nothing_twice_and_can_be_extended(modelled, result):
    arguments = [*QUICK, "search.study=mine (é)", "out=run"]
    modelled("tune", *arguments, "search.trials=3")
    first, calls = result("run"), len(modelled.entries())
    modelled("tune", *arguments, "search.trials=3")
    assert (len(modelled.entries()), result("run")["confirmation"]) == (calls, first["confirmation"])
    modelled("tune", *arguments, "search.trials=5")
    assert (result("run")["trials"][:3], len(result("run")["trials"])) == (first["trials"], 5)
    assert not {"mine (é)"} & set(
        map(str, yaml.safe_load(Path("run/best.yaml").read_text())["search"].values())
    )


def test_a_changed_space_or_device_is_refused_with_the_difference(modelled):
    arguments = [*QUICK, "search.study=mine", "search.trials=1"]
    modelled("tune", *arguments)
    changed = modelled("tune", *arguments, "search.max_graphs=3", "search.paddings=[true]", code=None)
    changed.assert_refused(
        "search.max_graphs was 8 and is now 3", "paddings was [true,false] and is now [true]"
    )
    modelled.set(device="Another CPU", versions={"torch": "3"})
    modelled("tune", *arguments, code=None).assert_refused(
        "the device was Modelled CPU and is now Another CPU", "the torch version was 2.11 and is now 3"
    )
    assert len(list(HOME.glob("runs/*"))) == 1


def test_a_study_runs_in_one_process_at_a_time(storage, modelled):
    modelled.set(faults={"measure": "hang"})
    arguments = ["search.study=mine", f"search.storage={storage or 'null'}"]
    command = forked.start("tune", *modelled.arguments, *arguments)
    try:
        wait_until(modelled.entries)
        modelled("tune", *arguments, code=None).assert_refused("is running in another process")
    finally:
        command.kill()


def test_each_job_of_a_sweep_is_a_study_of_its_own(modelled, result):
    arguments = ["-m", "seed=1,2", *QUICK, "search.trials=2", "search.study=mine", "out=sweep"]
    modelled("tune", *arguments)
    calls = modelled.entries()
    modelled("tune", *arguments)
    assert [result(f"sweep/{n}")["study"] for n in range(2)] == [
        {"name": f"mine/{n}", "resumed": True} for n in range(2)
    ]
    assert modelled.entries() == calls


def test_a_job_waits_until_its_gpu_is_free(modelled):
    modelled.set(device="Modelled GPU", gpu_id="shared", faults={"measure": "hang"})
    holder = forked.start("measure", *modelled.arguments)
    try:
        wait_until(modelled.entries)
        modelled.set(device="Modelled GPU", gpu_id="another")
        modelled("measure", "home=elsewhere")
        modelled.set(device="Modelled GPU", gpu_id="shared")
        waiter = forked.start("measure", *modelled.arguments, "home=elsewhere")
        wait_until(lambda: "Waiting for GPU shared" in Path("output.txt").read_text())
        assert len(modelled.calls("measure")) == 2
    finally:
        holder.kill()
    waiter.join()
    assert (waiter.exitcode, len(modelled.calls("measure"))) == (0, 3)


def test_the_migrations_build_the_tables_that_the_code_uses(storage, tmp_path):
    with closing(Database(tmp_path, storage)) as database, database.transaction() as connection:
        ours = {"include_name": lambda name, kind, _: kind != "table" or name in tables.metadata.tables}
        assert compare_metadata(MigrationContext.configure(connection, opts=ours), tables.metadata) == []


def test_a_store_that_is_damaged_or_newer_is_refused_and_left_alone(servetune):
    HOME.mkdir()
    (HOME / "studies.db").write_text("not a database, but someone's notes" * 9)
    servetune("tune").assert_refused("studies.db cannot be opened", "not a database")
    assert (HOME / "studies.db").read_text().startswith("not a")
    (HOME / "studies.db").unlink()
    with closing(Database(HOME.resolve())) as database:
        database.write(text("update servetune_version set version_num = '9999'"))
    servetune("tune").assert_refused("newer servetune")
    with closing(sqlite3.connect(HOME / "studies.db")) as connection:
        assert connection.execute("select * from servetune_version").fetchall() == [("9999",)]
