"""The engines' lists, the solver, and the space of serving knobs."""

import itertools
import math
import random
from types import SimpleNamespace

import pytest

from servetune.tuner.backends.capabilities import OUR_RUNTIME
from servetune.tuner.config.graph_lists import candidate_sizes, default_sizes, sglang_sizes, vllm_sizes
from servetune.tuner.search.sampling.study import Study
from servetune.tuner.search.serving.batch_model import BatchModel
from servetune.tuner.search.serving.graph_planner import GraphPlanner
from servetune.tuner.search.serving.graph_solver import ListLimits, cheapest_sizes
from servetune.tuner.search.serving.knobs import KNOBS, default_settings, knob_choices
from servetune.tuner.search.serving.space import ServingSpace
from servetune.tuner.trials.failure import Failure
from servetune.tuner.trials.measurement import RequestRecord, Steps
from servetune.tuner.trials.timings import SizeCost


def test_the_cheapest_list_equals_brute_force_under_every_limit():
    outcomes = set()
    for seed in range(600):
        rng = random.Random(seed)
        # Sizes that are left out stand for banned ones. A larger size may be the faster.
        costs = {
            size: SizeCost(
                rng.uniform(1, 3) + size / 4,
                rng.randint(1, 9) << 20,
                rng.randint(0, size) << 21,
                rng.random(),
            )
            for size in rng.sample(range(1, 15), 9)
        }
        histogram = {batch: rng.randint(1, 5000) for batch in rng.sample(range(1, 13), rng.randint(1, 8))}
        memory, seconds = (
            rng.choice([math.inf, rng.randint(5, 45) << 20]),
            rng.choice([math.inf, 2 * rng.random()]),
        )
        count, cover = rng.randint(1, 6), rng.choice([0, rng.randint(1, 14)])
        totals = {
            sizes: sum(
                n * costs[min(s for s in sizes if s >= batch)].step_ms for batch, n in histogram.items()
            )
            for length in range(1, count + 1)
            for sizes in itertools.combinations(sorted(costs), length)
            if sizes[-1] >= max(*histogram, cover)
        }
        allowed = {
            sizes: total
            for sizes, total in totals.items()
            if sum(costs[s].own_bytes for s in sizes) + costs[sizes[-1]].pool_bytes <= memory
            and sum(costs[s].capture_s for s in sizes) <= seconds
        }
        found = cheapest_sizes(histogram, costs, ListLimits(count, memory, seconds), cover)
        if allowed:
            assert allowed[tuple(found)] == pytest.approx(min(allowed.values()), rel=1e-9), seed
            outcomes.add("bound" if min(allowed.values()) > min(totals.values()) else "free")
        else:
            assert found is None, seed
            outcomes.add("none")
    assert outcomes == {"free", "bound", "none"}


def test_a_tie_goes_to_the_shorter_list():
    assert cheapest_sizes({1: 5, 4: 5}, dict.fromkeys(range(1, 9), SizeCost(1.0)), ListLimits(8)) == [4]


def test_the_engines_lists():
    eights = list(range(16, 65, 8))
    assert default_sizes(64) == vllm_sizes(64, 0) == [1, 2, 4, 8, *eights]
    assert (default_sizes(1), default_sizes(200)[-4:]) == ([1], [120, 128, 192, 200])
    assert vllm_sizes(256, 3) == [1, *range(2, 64, 2), *range(64, 129, 4)]  # 512 tokens at most
    assert vllm_sizes(20, 0) == [1, 2, 4, 8, 16, 20]
    assert sglang_sizes(64, 0) == [1, 2, 4, 8, 12, *eights]
    assert sglang_sizes(50, 3) == [*range(1, 9), *range(10, 33, 2), 40, 44, 48, 50]
    assert sglang_sizes(600, 0)[-6:] == [480, 496, 512, 544, 576, 600]


def test_a_list_can_be_named(configs):
    jobs = configs("-m", "graphs.batch_sizes=sglang,all", "engine.max_batch=13", "draft=none")
    assert [job.graphs.batch_sizes for job in jobs] == [(1, 2, 4, 8, 12, 13), tuple(range(1, 14))]


def test_candidate_sizes_reach_the_largest_batch():
    for largest in range(1, 1025):
        sizes = candidate_sizes(largest)
        assert (sizes[-1], sizes) == (largest, sorted(set(sizes)))
        assert len(sizes) <= 64


def search_of(config, histogram):
    requests = [RequestRecord([n] * 200, [], 0, 0, 0) for n in range(config.workload.requests)]
    steps, default = Steps(histogram, {}, 0, 0, 0), default_settings(config)
    choices = knob_choices(config, KNOBS, SimpleNamespace(requests=requests, steps=steps), OUR_RUNTIME)
    batches = BatchModel(config, default, choices, steps)
    costs = {size: SizeCost(1 + size, 10**6, 0, 0.1) for size in batches.candidate_sizes()}
    graphs = GraphPlanner(config, batches, {config.draft.tokens: costs})
    space = ServingSpace(default, choices, graphs, config.seed)
    return SimpleNamespace(choices=choices, batches=batches, graphs=graphs, space=space)


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_every_sampled_trial_is_new_keeps_the_limits_and_covers_its_batches(sampler, configs):
    limits = ["search.max_graphs=4", "gates.max_graph_memory_mb=3.5", "search.banned_sizes=[2,6]"]
    (config,) = configs(*limits, "engine.max_batch=4", "workload.concurrency=6")
    search = search_of(config, {1: 2, 2: 9, 3: 4, 4: 50})
    assert search.choices == {
        "concurrency": [6],
        "draft": ["gqa", "ngram", "none"],
        "draft_length": [2, 3, 4, 5],
        "draft_schedule": [None],  # it is solved for
        "prefill_chunk": [512, 2048],  # 8192 would run as 2048 does
        "max_batch": [2, 4, 6],
        "prefix_cache": [False],  # the prompts share nothing
        "prefill_graphs": [None],  # a CPU has none to extend
    }
    study, asked = Study(search.space, ["maximize"], sampler, seed=0), []
    while len(asked) < 60:
        asked.append(knobs := study.ask())
        study.tell(knobs, [knobs["draft_length"]] if knobs["max_batch"] > 2 else Failure("no"))
        assert len(knobs.batch_sizes) <= 3
        assert not {2, 6} & set(knobs.batch_sizes)
        assert knobs.batch_sizes[-1] >= knobs["max_batch"]
    assert len(set(asked)) == 60
    assert {knobs["max_batch"] for knobs in asked} == {2, 4, 6}


def test_a_small_space_runs_out(configs):
    small = ["workload.concurrency=2", "search.max_batches=[]", "search.paddings=[true]"]
    (config,) = configs("draft=none", "workload=synthetic", *small)
    study = Study(search_of(config, {1: 3, 2: 3}).space, ["maximize"], "tpe", seed=0)
    assert sorted(knobs.batch_sizes for knobs in iter(study.ask, None)) == [(1, 2), (2,)]


def test_an_open_loop_is_covered_past_the_batches_that_one_run_met(configs):
    closed, arriving = (configs("draft=none", *extra)[0] for extra in ([], ["workload.rate=2"]))
    assert search_of(closed, {1: 9, 3: 1}).graphs.proposed() == [1, 3]
    assert search_of(arriving, {1: 9, 3: 1}).graphs.proposed() == [1, 3, 8]


def test_an_open_loops_trial_is_not_named_as_having_clients(configs):
    closed, arriving = (configs("workload.concurrency=8", *extra)[0] for extra in ([], ["workload.rate=2"]))
    assert str(default_settings(closed)).endswith(", 8 clients")
    assert str(default_settings(arriving)).endswith(", at most 8 in flight")


def test_batches_follow_the_limit_only_if_they_had_reached_it(configs):
    (config,) = configs("engine.max_batch=4", "workload.concurrency=8")
    for histogram, doubled, halved in [({1: 2, 4: 9}, {2: 2, 8: 9}, {1: 2, 2: 9}), ({3: 5}, {3: 5}, {2: 5})]:
        batches = search_of(config, histogram).batches
        assert [batches.histogram_for(batches.default.with_values({"max_batch": n})) for n in (8, 2)] == [
            doubled,
            halved,
        ]


@pytest.mark.parametrize(
    ("given", "grown"), [([2, 4], (2, 4, 8, 12)), ([2, 32], (2, 32)), ([2], (2,)), ([], ())]
)
def test_only_a_configured_list_that_reaches_the_batch_limit_follows_it(given, grown, configs):
    (config,) = configs("engine.max_batch=4", f"graphs.batch_sizes={given}".replace(" ", ""))
    default = default_settings(config)
    raised = default.with_values({"max_batch": 12})
    assert raised.batch_sizes == raised.with_values({"prefill_chunk": 64}).batch_sizes == grown
    assert raised.with_values({"max_batch": 4}) == default
    assert default.with_graphs([3, 4], padding=True).with_values({"max_batch": 12}).batch_sizes == (3, 4)
