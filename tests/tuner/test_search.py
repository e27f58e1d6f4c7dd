"""Spaces, studies and the statistics of a gain."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from servetune.kernels.gemm_rules import default_tile, legal_tiles
from servetune.kernels.gemm_tiles import Gpu, Shape
from servetune.tuner.config import GraphsConfig
from servetune.tuner.gain import paired_gain
from servetune.tuner.job import Job
from servetune.tuner.metrics import derive
from servetune.tuner.spaces.graphs import GraphSpace, Knobs, candidate_sizes, cheapest_sizes, default_sizes
from servetune.tuner.spaces.tiles import shapes_to_tune
from servetune.tuner.studies import Study, StudyStore
from servetune.tuner.tile_search import search_tiles
from servetune.tuner.tracking import tracked_run
from servetune.tuner.trial import Failure, RequestRecord

H100 = Gpu("H100", 90, 132, 232448)


def test_cheapest_list_equals_brute_force():
    for seed in range(300):
        rng = random.Random(seed)
        step_ms = {size: rng.uniform(1, 3) + size / 4 for size in [*rng.sample(range(1, 12), 6), 12]}
        histogram = {batch: rng.randint(1, 50) for batch in rng.sample(range(1, 13), rng.randint(1, 6))}
        limit = rng.randint(1, 5)

        def cost(sizes, histogram=histogram, step_ms=step_ms):
            return sum(n * step_ms[min(s for s in sizes if s >= batch)] for batch, n in histogram.items())

        lists = (sizes for n in range(1, limit + 1) for sizes in itertools.combinations(step_ms, n))
        found = cheapest_sizes(histogram, step_ms, limit)
        assert len(found) <= limit
        assert cost(found) == pytest.approx(min(cost(s) for s in lists if max(s) >= max(histogram)))


def test_default_and_candidate_sizes_reach_the_largest_batch():
    assert default_sizes(1) == [1]
    assert default_sizes(200)[-4:] == [120, 128, 192, 200]
    for largest in range(1, 1025):
        sizes = candidate_sizes(largest)
        assert (sizes[-1], sizes) == (largest, sorted(set(sizes)))
        assert len(sizes) <= 64


def test_a_study_tries_each_candidate_once_and_ends_with_the_space(tmp_path):
    outside = Knobs(GraphsConfig(batch_sizes=(1, 2, 64), padding=True), 3)
    space = GraphSpace([1, 2, 3, 4, 8], largest_batch=4, max_graphs=2, draft_lengths=[2, 3])
    study = Study(StudyStore(tmp_path), "graphs", space, "maximize", [outside], trials=50, seed=0)
    asked = []
    while knobs := study.ask():
        asked.append(knobs)
        assert knobs == outside or space.nearest(space.point(knobs), ()) == knobs
        study.tell(
            knobs,
            sum(knobs.graphs.batch_sizes) + knobs.draft_length / 10
            if knobs.graphs.padding
            else Failure("no"),
        )
    assert len(asked) == len(set(asked)) == 1 + 4 * 2 * 2 * 2
    assert study.ranked()[:2] == [outside, Knobs(GraphsConfig(batch_sizes=(3, 8), padding=True), 3)]
    assert len(study.ranked()) == 17


def test_shapes_to_tune_has_one_for_each_bucket():
    assert shapes_to_tune([(64, 32)], {1, 4, 9, 12, 17}) == [Shape(m, 64, 32) for m in (4, 12, 17)]


def test_the_tile_search_survives_failures_and_keeps_the_default_in_a_tie(configs, tmp_path, mlflow_runs):
    (config,) = configs("search.tile_trials=12", f"home={tmp_path}", device="cuda")
    sloped, flat, compiled = Shape(16, 4096, 4096), Shape(8, 4096, 4096), set()

    def time_tile(shape, tile, activations):
        assert (shape, tile) in compiled
        assert tile in legal_tiles(shape, activations, H100)
        if tile.stages == 2:
            return Failure("wrong result")
        return 20 - tile.stages * (1 if shape == sloped else 0.01)

    timer = SimpleNamespace(compile_tiles=compiled.update, time_tile=time_tile)
    with tracked_run(tmp_path, "tune", {}) as tracked:
        job = Job("tune", config, timer, None, None, (), tracked, [])
        faster, tied = search_tiles(job, [sloped, flat], H100)
    assert faster.tile.stages == max(tile.stages for shape, tile in compiled if shape == sloped) > 4
    assert (faster.default_us, tied.tile) == (16, default_tile(flat, H100))
    trials = [run for run in mlflow_runs(tmp_path) if run.data.tags.get("stage") == "tile"]
    assert len(trials) == len(compiled) == 24
    failed = [run.data.params["tile.stages"] for run in trials if run.info.status == "FAILED"]
    assert failed == ["2"] * sum(tile.stages == 2 for _, tile in compiled) != []


def test_gain_is_scipys_paired_interval_and_noise_is_rarely_called_one():
    rng = np.random.default_rng(0)
    before, after = rng.lognormal(5, 0.05, (2, 6))
    gain, interval = paired_gain(before, after), stats.ttest_rel(np.log(after), np.log(before))
    assert np.log1p([gain.low, gain.high]) == pytest.approx(interval.confidence_interval())
    draws = rng.lognormal(5, 0.01, (1000, 2, 5))
    assert sum(paired_gain(a, b).is_real for a, b in draws) < 40
    assert sum(paired_gain(a, 1.05 * b).is_real for a, b in draws) > 950


def test_metrics_follow_vllm_bench_serve():
    requests = (RequestRecord([0] * 10, [0] * 5, 0.0, 0.1, 0.5), RequestRecord([0] * 4, [0], 1.7, 2.0, 2.0))
    expected = {"output_tok_s": 3, "total_tok_s": 10, "ttft_ms_p50": 200, "ttft_ms_p99": 298}
    assert derive(SimpleNamespace(requests=requests, draft_length=0, figures={})) == pytest.approx(
        expected | {"tpot_ms_p50": 100, "tpot_ms_p99": 100}
    )
    assert derive(SimpleNamespace(requests=requests[1:], draft_length=0, figures={}))["tpot_ms_p50"] is None
