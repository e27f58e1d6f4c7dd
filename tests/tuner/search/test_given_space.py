"""search.space: its ranges, and its keys on our own runtime."""

from pathlib import Path

import pytest
import yaml

from servetune.tuner.config.space import leaves_of

QUICK = ["search.confirm_repeats=2", "search.finalists=1", "search.prune=false"]


@pytest.mark.parametrize(
    ("given", "values"),
    [
        ({"low": 32, "high": 100, "step": 32}, [32, 64, 96]),
        ({"low": 0.8, "high": 0.9, "step": 0.05}, [0.8, 0.85, 0.9]),
        ({"low": 1, "high": 4}, [1, 2, 3, 4]),
        ({"low": 2, "high": 2}, [2]),
    ],
)
def test_a_range_gives_its_values(given, values):
    assert [(leaf.key, leaf.values) for leaf in leaves_of({"a": {"b": given}})] == [("a.b", values)]


def test_a_logarithmic_range_is_even_in_its_ratios():
    (leaf,) = leaves_of({"a": {"low": 256, "high": 65536, "log": True}})
    assert leaf.values[::4] == [1 << power for power in range(8, 17)]


def test_only_the_given_keys_are_searched_and_the_winner_runs_again(modelled, result, servetune):
    space = [
        "+search.space.graphs.batch_sizes=[[64],[3,6,9,12]]",
        "+search.space.engine.max_batch={low:2,high:40}",
        "+search.space.kv.dtype=[auto,fp8]",
    ]
    modelled.set(precisions={"none": (1, 0.99)})
    modelled(
        "tune",
        "graphs.batch_sizes=[64]",
        *space,
        "search.only_space=true",
        *QUICK,
        "search.trials=9",
        "gates.min_logit_agreement=0.95",
        "out=run",
    )
    found, saved = result("run"), yaml.safe_load(Path("run/best.yaml").read_text())
    assert (found["space"]["kv.dtype"], found["space"]["prefill_chunk"]) == (["float32", "fp8"], [2048])
    assert {2, 40} <= {trial["max_batch"] for trial in found["trials"]}
    assert {str(trial["graphs"]["batch_sizes"]) for trial in found["trials"]} == {"[64]", "[3, 6, 9, 12]"}
    assert (found["verdict"], saved["graphs"]["batch_sizes"]) == ("improved", [3, 6, 9, 12])
    assert servetune("measure", "--config-dir", "run", "--config-name", "best").code == 0


def test_a_higher_batch_limit_wins_with_graphs_for_its_batches(modelled, result):
    space = ["+search.space.engine.max_batch=[32]", "search.only_space=true", "search.max_graphs=2"]
    load = ["engine.max_batch=4", "workload.concurrency=32", "workload.requests=64"]
    modelled("tune", *space, *load, *QUICK, "out=run")
    saved = yaml.safe_load(Path("run/best.yaml").read_text())
    assert (saved["engine"]["max_batch"], saved["graphs"]["batch_sizes"]) == (32, [1, 2, 4, 8, 16, 24, 32])


def test_a_named_study_keeps_its_space(modelled):
    study = [*QUICK, "search.study=mine", "search.trials=1"]
    modelled("tune", *study, "+search.space.kv.page_size=[8]")
    modelled("tune", *study, code=None).assert_refused("search.space.kv.page_size was [8] and is now not set")
    modelled("tune", "+search.space.backend.args.x=[1]", code=None).assert_refused("our runtime has no such")
