"""What a study may outlive: other words, newer keys, and changes to code that it did or did not run."""

import shutil
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from sqlalchemy import select, update

from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.shapes.gemm import Shape
from servetune.tuner.base.files import write_json
from servetune.tuner.base.identity import digest, identity
from servetune.tuner.jobs import given_tiles
from servetune.tuner.jobs.given_tiles import read_tile_table
from servetune.tuner.search.serving import knobs
from servetune.tuner.stores import conditions, tables
from servetune.tuner.stores.database import Database
from servetune.tuner.trials.settings import Settings

pytestmark = pytest.mark.thorough

STUDY = ["search.study=s", "search.trials=3", "search.tile_trials=4", "search.finalists=1"]
STUDY += ["search.confirm_repeats=2", "out=run"]
GPU = {"device": "Modelled GPU"}


def test_an_identity_follows_values_alone():
    @dataclass
    class Before:
        size: int

    @dataclass
    class After:
        added: str = "default"
        size: int = 0

    assert identity({"a": 1.0, "b": (Before(2),)}) == identity({"b": [After(size=2)], "a": 1})
    assert len({*map(identity, (Before(2), Before(3), After("other", 2), 1, True, "1", [1], None))}) == 8
    assert identity({"a": [1, 2.5]}) == digest([1, {"a": [1, 2.5]}])  # stored keys depend on this encoding


def test_rewording_a_label_repeats_no_measurement(modelled, monkeypatch):
    modelled.set(**GPU)
    modelled("tune", *STUDY, "model.quantization=mxfp8")
    calls = modelled.entries()
    for kind in (Settings, Shape, Tile):
        monkeypatch.setattr(kind, "__str__", lambda _: "other words")
        monkeypatch.setattr(kind, "__repr__", lambda _: "other words")
    modelled("tune", *STUDY, "model.quantization=mxfp8")
    assert modelled.entries() == calls


@pytest.mark.parametrize("named", [True, False])
def test_a_key_that_is_newer_than_the_study_binds_it_only_once_it_is_set(named, modelled, result):
    study = [*STUDY, "out=null"] if named else [*STUDY, "search.study=null", "out=null"]
    modelled("tune", *study)
    calls = modelled.entries()
    with closing(Database(Path("servetune-home").resolve())) as database:
        ((older,),) = database.read(select(tables.studies.c.conditions))
        del older["settings"]["kv.page_size"]
        database.write(update(tables.studies).values(conditions=older, finished=False))
    modelled("tune", *study, "out=again")
    assert (result("again")["study"]["resumed"], modelled.entries()) == (True, calls)
    if named:
        refused = modelled("tune", *study, "kv.page_size=32", code=None)
        refused.assert_refused("kv.page_size was its default and is now 32")


def test_a_resumed_study_keeps_the_knobs_that_it_began_with(modelled, monkeypatch, result):
    modelled("tune", *STUDY)
    space = result("run")["space"]
    newer = knobs.Knob("page_size", "kv.page_size", lambda *_: [8, 32], "nothing", "page")
    knobs.KNOBS.append(newer)
    try:
        modelled("tune", *STUDY, "search.trials=6")
    finally:
        knobs.KNOBS.remove(newer)
    assert (result("run")["space"], len(result("run")["trials"])) == (space, 6)


@pytest.mark.parametrize(
    ("machine", "arguments", "changed"),
    [
        ("Modelled CPU", ["model.quantization=nvfp4"], ["gemm_kernel", "grouped_kernel"]),
        ("Modelled GPU", ["model.quantization=none"], ["gemm_kernel", "grouped_kernel"]),
        ("Modelled GPU", ["model.quantization=mxfp8"], ["grouped_kernel"]),
        ("Modelled GPU", ["model.quantization=nvfp4", "gemm.backend=native"], ["gemm_kernel"]),
    ],
)
def test_a_kernel_binds_no_study_that_did_not_run_it(machine, arguments, changed, modelled, result):
    modelled.set(device=machine)
    modelled("tune", *STUDY, *arguments)
    before, calls = result("run"), modelled.entries()
    modelled.set(device=machine, versions=dict.fromkeys(changed, "changed"))
    modelled("tune", *STUDY, *arguments)
    assert (result("run")["trials"], modelled.entries()) == (before["trials"], calls)


def test_stale_trials_are_listed_and_cannot_win(modelled, result):
    study = [*STUDY, "model.quantization=mxfp8"]
    modelled.set(**GPU)
    modelled("tune", *study)
    first = result("run")
    modelled.set(**GPU, versions={"gemm_kernel": "changed"}, slowdown=2)
    assert "3 earlier trials are stale, since gemm_kernel changed" in modelled("tune", *study).stderr
    found = result("run")
    fresh, stale = found["trials"][:3], found["trials"][3:]
    assert [(t["stale"], t["feasible"], t["metrics"]) for t in stale] == [
        (True, False, t["metrics"]) for t in first["trials"]
    ]
    assert not any("stale" in trial for trial in fresh)
    for metrics in (
        found["metrics"],
        found["confirmation"]["default"]["metrics"],
        *(t["metrics"] for t in fresh),
    ):
        assert metrics["output_tok_s"] < 0.6 * first["metrics"]["output_tok_s"]
    assert Path("run/report.html").read_text().count("<td>stale</td>") == 3

    # Back on the first code, its trials count again.
    modelled.set(**GPU)
    calls = modelled.entries()
    modelled("tune", *study)
    assert (result("run")["confirmation"], modelled.entries()) == (first["confirmation"], calls)


def test_a_new_meaning_of_a_measurement_makes_every_study_stale(modelled, monkeypatch):
    modelled("tune", *STUDY)
    monkeypatch.setattr(conditions, "MEASUREMENT_VERSION", 2)
    assert "stale, since measurement changed" in modelled("tune", *STUDY).stderr


def test_newer_shipped_tiles_make_a_study_stale_and_a_changed_table_of_the_users_is_refused(
    modelled, monkeypatch
):
    modelled.set(**GPU)
    modelled("tune", *STUDY, "model.quantization=mxfp8")
    table = read_tile_table(shutil.copy("run/tiles.json", Path("mine.json")))
    monkeypatch.setattr(given_tiles, "shipped_tables", lambda: [table])
    assert "since shipped_tiles changed" in modelled("tune", *STUDY, "model.quantization=mxfp8").stderr

    own = [*STUDY, "model.quantization=mxfp8", "gemm.tiles=mine.json", "search.study=own", "out=null"]
    modelled("tune", *own)
    write_json(Path("mine.json"), replace(table, entries=table.entries[1:]).plain())
    modelled("tune", *own, code=None).assert_refused("the tile table was")
