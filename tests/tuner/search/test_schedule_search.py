"""Solving for a draft schedule, and what `tune` makes of drafts."""

import itertools
import json
import random
from pathlib import Path

import pytest
import yaml

from server_fixtures import started
from servetune.runtime.scheduling.draft_schedule import length_at
from servetune.runtime.scheduling.request import Round
from servetune.tuner.analysis.reference import Counts
from servetune.tuner.search.serving.batch_model import BatchModel
from servetune.tuner.search.serving.drafting import tokens_per_step
from servetune.tuner.search.serving.graph_solver import ListLimits
from servetune.tuner.search.serving.schedule_solver import cheapest_schedule
from servetune.tuner.trials.measurement import Steps
from servetune.tuner.trials.timings import SizeCost

QUICK = [
    "search.confirm_repeats=2",
    "search.finalists=1",
    "search.max_batches=[]",
    "search.prefill_chunks=[]",
]


def drafted_over(hits, length):
    """The rounds of a draft that is right wherever `hits` is true, and absent where it is None."""
    rounds, position = [], 1
    while position < len(hits) - 9:
        accepted = next((n for n in range(length) if not hits[position + n]), length)
        if hits[position] is not None:
            rounds.append(Round(position, accepted, 0, length))
        position += 1 + accepted
    return Counts(conversation=0, prompt="", output=(0,) * position, rounds=rounds, correct=None)


@pytest.mark.parametrize("streak", [1, 30], ids=["a head", "n-grams"])
def test_the_longest_length_foretells_the_shorter_ones(streak):
    rng = random.Random(0)
    kinds = [True, True, True, True, False] if streak == 1 else [True, None, False, None]
    texts = [
        [kind for kind in rng.choices(kinds, k=400) for _ in range(rng.randint(1, streak if kind else 1))]
        for _ in range(60)
    ]
    foretold = tokens_per_step([drafted_over(hits, 5) for hits in texts], range(6))
    for length, tokens in foretold.items():
        runs = [drafted_over(hits, length) for hits in texts]
        produced = sum(len(run.output) - 1 for run in runs)
        steps = produced - sum(one.accepted for run in runs for one in run.rounds)
        assert tokens == pytest.approx(produced / steps, rel=0.01)


@pytest.mark.parametrize("seed", range(20))
def test_no_list_with_any_lengths_is_more_than_a_percent_faster(seed):
    rng, sizes, yields = random.Random(seed), [1, 2, 4, 6, 9, 12], {0: 1.0, 2: 2.2, 5: 3.1}
    costs = {
        length: {size: SizeCost(rng.uniform(0.9, 1.1) * (4 + size * (1 + length))) for size in sizes}
        for length in yields
    }
    histogram, count = {batch: rng.randint(1, 30) for batch in range(1, 13)}, rng.randint(1, 4)

    def total(lengths):
        served = {batch: min(size for size in lengths if size >= batch) for batch in histogram}
        return sum(
            histogram[b] * costs[lengths[s]][s].step_ms / yields[lengths[s]] for b, s in served.items()
        )

    lists = [(*some, 12) for n in range(count) for some in itertools.combinations(sizes[:-1], n)]
    best = min(
        total(dict(zip(each, lengths, strict=True)))
        for each in lists
        for lengths in itertools.product(yields, repeat=len(each))
    )
    found, schedule = cheapest_schedule(histogram, costs, yields, ListLimits(count), 12)
    assert len(found) <= count
    assert {batch for batch, _ in schedule} <= set(found)
    assert best <= total({size: length_at(schedule, size) for size in found}) * (1 + 1e-9) <= 1.01 * best


def test_a_schedule_wins_where_drafts_pay_only_at_small_batches(modelled, result, servetune):
    modelled.set(drafting={"gqa": 2})
    arguments = ["draft=gqa", *QUICK, "search.trials=12", "search.max_graphs=5", "workload.concurrency=24"]
    modelled("tune", *arguments, "workload.max_tokens=8", "search.study=kept", "out=run")
    found, best = result("run"), yaml.safe_load(Path("run/best.yaml").read_text())
    schedule = best["draft"]["schedule"]
    assert (found["verdict"], schedule) == ("improved", found["best"]["draft_schedule"])
    assert schedule[0][1] > schedule[-1][1]
    assert {batch for batch, _ in schedule} <= set(best["graphs"]["batch_sizes"])
    assert len(best["graphs"]["batch_sizes"]) <= 5
    assert found["trials"][2]["draft_schedule"] == found["schedule"]["proposed"]
    assert {trial["draft_length"] for trial in found["trials"] if not trial["draft_schedule"]} >= {2, 3}
    assert not any("draft" in trial for trial in found["trials"]), "the user named the draft"
    assert "Draft length by batch" in Path("run/report.html").read_text()

    calls = len(modelled.entries())
    modelled("tune", *arguments, "workload.max_tokens=8", "search.study=kept", "out=again")
    assert (len(modelled.entries()), result("again")["best"]) == (calls, found["best"])
    assert servetune("measure", "--config-dir", "run", "--config-name", "best", "out=best").code == 0
    assert result("best")["config"]["draft"]["schedule"] == schedule


def test_drafts_that_the_device_ends_before_the_host_is_ready_cost_nothing(modelled, result):
    arguments = ["draft=gqa", *QUICK, "search.trials=3", "workload.concurrency=24", "workload.requests=24"]
    for name, host_ms_per_row in {"fast": 0.01, "slow": 1.5}.items():
        modelled.set(drafting={"gqa": 2}, host_ms_per_row=host_ms_per_row)
        modelled("tune", *arguments, f"search.study={name}", f"out={name}")
    fast, slow = (result(name)["schedule"] for name in ("fast", "slow"))
    assert (length_at(fast["proposed"], 24), length_at(slow["proposed"], 24)) == (0, 2)
    assert slow["host_ms"]["24"] == pytest.approx(36)


def test_the_hosts_time_passes_over_a_stall_and_is_not_extrapolated():
    seen = {batch: 0.5 + batch / 100 for batch in range(10, 110, 10)} | {90: 40.0}
    steps = Steps({}, {}, 0, 0, 0, host_ms_by_batch=seen)
    modelled = BatchModel(None, None, {}, steps).host_ms([1, 90, 256])
    assert modelled == pytest.approx({1: 0.51, 90: 1.4, 256: 1.5})
    assert BatchModel(None, None, {}, Steps({}, {}, 0, 0, 0)).host_ms([8]) == {8: 0}


def test_a_given_schedule_counts_each_of_its_graphs_against_the_limit(modelled, result):
    modelled.set(drafting={"gqa": 2})
    space = "+search.space.draft.schedule=[[[3,4],[7,2],[64,0]]]"
    modelled("tune", "draft=gqa", *QUICK, space, "search.max_graphs=4", "search.trials=8", "out=run")
    scheduled = [trial for trial in result("run")["trials"] if trial["draft_schedule"]]
    assert scheduled
    for trial in scheduled:
        sizes = trial["graphs"]["batch_sizes"]
        served = {
            (min(s for s in sizes if s >= b), length_at(trial["draft_schedule"], b)) for b in range(1, 13)
        }
        assert (trial["draft_length"], len(served) <= 4) == (4, True)


@pytest.mark.parametrize(
    ("arguments", "accepts", "tried", "winner"),
    [
        (["model.path=any/model"], {"ngram": 3}, {"none", "ngram"}, "ngram"),
        (["model.path=any/model"], {"ngram": 0}, {"none", "ngram"}, "auto"),
        ([], {"gqa": 0, "ngram": 0}, {"gqa", "ngram", "none"}, "none"),
        (["model.path=any/model", "workload=synthetic"], {"ngram": 3}, {"none"}, "auto"),
        (["gates.min_acceptance_length=1.5"], {"gqa": 1, "ngram": 3}, {"gqa"}, "auto"),
    ],
)
def test_the_draft_is_a_knob_unless_it_is_named_or_the_text_is_made_up(
    arguments, accepts, tried, winner, modelled, result
):
    modelled.set(drafting=accepts)
    modelled.arguments = ["workload.requests=8", "workload.concurrency=2"]
    modelled("tune", *arguments, *QUICK, "search.trials=12", "out=run")
    trials = result("run")["trials"]
    assert {trial["draft"] for trial in trials} == tried
    assert all((trial["draft"] == "none") == (trial["draft_length"] == 0) for trial in trials)
    assert yaml.safe_load(Path("run/best.yaml").read_text())["draft"]["name"] == winner


def test_a_named_head_can_be_set_against_the_others(modelled, result, servetune):
    modelled.set(drafting={"eagle3": 0, "ngram": 3})
    space = ["draft=eagle3", "draft.path=org/head", "+search.space.draft=[eagle3,ngram,none]"]
    modelled("tune", *space, *QUICK, "workload.concurrency=2", "search.only_space=true", "out=run")
    assert [trial["draft"] for trial in result("run")["trials"]] == ["eagle3", "ngram", "none"]
    assert servetune("measure", "--config-dir", "run", "--config-name", "best", "out=best").code == 0
    assert [result("best")["config"]["draft"][key] for key in ("name", "path")] == ["ngram", None]


@pytest.mark.thorough
@pytest.mark.parametrize("base", ["stock", "export"])
def test_vllm_is_started_with_each_schedule_that_is_searched(base, ask, result):
    own = "+backend.args.speculative-config={method:ngram,num_speculative_tokens:3}"
    drafting = "draft=ngram" if base == "export" else own
    small = ["workload.requests=4", "workload.max_tokens=8", "search.draft_lengths=[3]", "search.trials=6"]
    ask("tune", *started(drafts=3), drafting, *small, *QUICK[:2], "+backend.env.MOCK_RECEIVED=received")
    found = result("run")
    expected = [[[1, 2, 3], [3, 4, fewer]] for fewer in (1, 0)]
    if base == "stock":
        assert [t["draft_schedule"] for t in found["trials"] if t["draft_schedule"]][:2] == expected
        logs = "".join(log.read_text() for log in Path("run/servers").glob("*/server.log"))
        assert all(json.dumps(schedule) in logs for schedule in expected)
    else:
        files = (yaml.safe_load(file.read_text()) for file in Path("run/servers").glob("*/vllm.yaml"))
        given = [file["speculative-config"].get("num_speculative_tokens_per_batch_size") for file in files]
        assert all([[1, 2, 3], [3, 64, fewer]] in given for fewer in (1, 0))
