"""The gates' error rates, on counts from real runs.

tests/data/h100_counts holds the reference.json of `servetune measure` runs on an H100, with the GQA head, a
bf16 target and the full GSM8K probe. Each file's `made_with` says what else was set.
"""

import lzma
import random
from functools import cache

import numpy as np
import pytest
from scipy import stats

from folders import DATA
from servetune.runtime.base.errors import BadInput
from servetune.runtime.scheduling.request import Round
from servetune.tuner.analysis.acceptance import pooled
from servetune.tuner.analysis.gates import fixed_gates, paired_gates
from servetune.tuner.analysis.reference import Counts, Reference, conditions_of
from servetune.tuner.config.sections.limits import GatesConfig
from servetune.tuner.trials.measurement import RequestRecord

HEALTHY = (
    "concurrency_4",
    "one_graph_16",
    "concurrency_32",
    "disaggregated_32",
    "unified_48",
    "concurrency_64",
)
DRAWS = 200


@cache
def recorded(name):
    file = DATA / f"h100_counts/{name}.json.xz"
    return Reference.model_validate_json(lzma.decompress(file.read_bytes()))


@pytest.fixture
def settings(configs) -> GatesConfig:
    return configs()[0].gates


def length(run):
    return np.mean([1 + one.accepted for counts in run for one in counts.rounds])


def flagged_share(settings, degraded, label):
    """Draws 200 prompts with replacement, and two healthy runs, of which one goes through `degraded`."""
    rng, flagged, drops = random.Random(0), 0, []
    for _ in range(DRAWS):
        prompts = rng.choices(range(200), k=200)
        run, reference = (recorded(name).requests for name in rng.sample(HEALTHY, 2))
        run = [degraded(run[p], rng).model_copy(update={"conversation": i}) for i, p in enumerate(prompts)]
        reference = [reference[p] for p in prompts]
        gates = paired_gates(settings, run, reference)
        assert len(gates) > 3
        flagged += not all(gate.passed for gate in gates)
        drops.append(gates[0].drop)
    print(f"{label}: mean drop {np.mean(drops):.2%}, flagged in {flagged} of {DRAWS} draws")
    return flagged / DRAWS, np.mean(drops)


@pytest.mark.thorough
def test_a_healthy_run_is_rarely_flagged(settings):
    assert flagged_share(settings, lambda counts, _: counts, "healthy")[0] <= 0.05


@pytest.mark.thorough
def test_a_5_percent_drop_across_all_requests_is_flagged(settings):
    def refusing_more(counts, rng):
        rounds = []
        for position, accepted, size, _ in counts.rounds:
            if accepted and rng.random() < 0.059:  # one accepted draft is refused, which takes one more round
                kept = rng.randrange(accepted)
                rounds += [Round(position, kept, size), Round(position + kept + 1, accepted - kept - 1, size)]
            else:
                rounds.append(Round(position, accepted, size))
        return counts.model_copy(update={"rounds": tuple(rounds)})

    share, drop = flagged_share(settings, refusing_more, "spread evenly")
    assert (share >= 0.95, drop) == (True, pytest.approx(0.05, abs=0.003))


@pytest.mark.thorough
@pytest.mark.exhaustive
def test_a_5_percent_drop_from_a_few_broken_handoffs_is_flagged(settings):
    broken = recorded("drop_draft_kv").requests
    share, drop = flagged_share(
        settings,
        lambda counts, rng: broken[counts.conversation] if rng.random() < 0.17 else counts,
        "some handoffs",
    )
    assert (share >= 0.95, drop) == (True, pytest.approx(0.05, abs=0.003))


def test_the_floors_that_missed_the_handoff_bug_pass_it_here_too(settings):
    floors = settings.model_copy(update={"min_acceptance_length": 3.3, "min_acceptance_rate": 0.76})
    passed = [
        gate.passed for gate in fixed_gates(floors, {"acceptance_length": 3.33, "acceptance_rate": 0.777})
    ]
    assert passed == [True, True]
    gates = fixed_gates(floors, {"acceptance_length": 3.29, "acceptance_rate": None})
    assert [(gate.name, gate.passed) for gate in gates] == [
        ("min_acceptance_length", False),
        ("min_acceptance_rate", False),
    ]


def test_a_collapse_at_one_rare_size_is_found_though_the_total_passes(settings):
    reference = recorded("concurrency_32").requests

    def collapsed(counts):
        first, *rest = counts.rounds
        singly = tuple(Round(first.position + i, 0, 3) for i in range(1 + first.accepted))
        return counts.model_copy(update={"rounds": singly + tuple(rest)})

    run = [*map(collapsed, reference[:20]), *reference[20:]]
    assert [gate.name for gate in paired_gates(settings, run, reference) if not gate.passed] == [
        "acceptance_length/3"
    ]


@pytest.mark.parametrize(("lost", "gained"), [(0, 0), (6, 0), (7, 0), (20, 9), (20, 7), (3, 12)])
def test_the_accuracy_gate_is_mcnemars_exact_test(lost, gained, settings):
    def run(marks):
        return [
            Counts(conversation=i, prompt="", output=(), rounds=(), correct=mark)
            for i, mark in enumerate(marks)
        ]

    theirs = [True] * lost + [False] * gained + [True, False] * 10
    (gate,) = paired_gates(settings, run([not mark for mark in theirs[:-20]] + theirs[-20:]), run(theirs))
    assert gate.passed == (stats.binom.cdf(gained, lost + gained, 0.5) >= settings.alpha / 4)


def test_the_interval_covers_the_true_length_95_times_in_100():
    population, rng, covered = recorded("concurrency_32").requests, random.Random(0), 0
    truth = length(population)
    for _ in range(400):
        drawn = enumerate(rng.choices(population, k=100))
        found = pooled([RequestRecord([], [], 0, 0, 0, i, counts.rounds) for i, counts in drawn], 3)
        covered += found.length_interval[0] <= truth <= found.length_interval[1]
        assert found.length == pytest.approx(1 + 3 * found.rate)
    assert 0.9 <= covered / 400 <= 0.98


@pytest.mark.parametrize(
    ("overrides", "prompts", "message"),
    [
        (["draft.length=4"], None, "draft.length=3, and this run has 4"),
        (["draft=none"], None, "draft.length=3, and this run has 0"),
        (["workload.temperature=0.7"], None, "workload.temperature=0.0"),
        (["workload.max_tokens=256"], None, "workload.max_tokens=512"),
        (["workload.requests=100"], None, "workload.requests=200"),
        ([], "another digest", "other prompts"),
    ],
)
def test_a_reference_made_otherwise_is_refused(overrides, prompts, message, configs):
    reference = recorded("concurrency_32")
    digest = reference.conditions["prompts"]
    (alike,), (other,) = configs("draft=mha", "seed=5", device="cuda"), configs(*overrides, device="cuda")
    reference.check_comparable(conditions_of(alike, digest, alike.draft.tokens))
    with pytest.raises(BadInput, match=message):
        reference.check_comparable(conditions_of(other, prompts or digest, other.draft.tokens))
