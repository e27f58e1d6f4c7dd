"""The tile search, replayed on H100 timings of every legal tile (tests/benchmarks/record_tiles.py)."""

import json
import lzma
import random
import statistics

import pytest

from folders import DATA
from servetune.kernels.gemm.rules import legal_tiles
from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.launch.gpu import Gpu
from servetune.kernels.shapes.gemm import Shape
from servetune.tuner.search.tiles.study import TileStudy
from servetune.tuner.search.tiles.trials import TILES_PER_ROUND

pytestmark = pytest.mark.thorough

RECORDING = json.loads(lzma.decompress((DATA / "h100_tiles.json.xz").read_bytes()))
GPU = Gpu(**RECORDING["gpu"])
SEEDS = range(20)


def regret(shape, times, seed, at_random):
    """A timing is one of the recorded passes, and the truth is their median. Both searches start from the
    default tile, and end with the same contest among their leaders."""
    rng, budget = random.Random(seed), int(0.15 * len(times))
    study = TileStudy(shape, GPU, list(times), "model", seed)
    if at_random:
        study.times = {
            tile: rng.choice(times[tile])
            for tile in [study.tiles[0], *rng.sample(study.tiles[1:], budget - 1)]
        }
    while len(study.times) < budget:
        for tile in study.ask(min(TILES_PER_ROUND, budget - len(study.times))):
            study.tell(tile, rng.choice(times[tile]))
    found = study.fastest(lambda tile: rng.choice(times[tile]))
    return statistics.median(times[found.tile]) / min(map(statistics.median, times.values())) - 1


@pytest.mark.parametrize("group", ["design", "held_out"])
def test_with_15_percent_of_the_trials_the_search_is_close_to_the_best_and_far_ahead_of_chance(group):
    ours, chance = [], []
    for pair in (pair for pair in RECORDING["pairs"] if pair["group"] == group):
        shape, times = Shape(*pair["shape"]), {Tile(*row["tile"]): row["us"] for row in pair["timings"]}
        assert list(times) == legal_tiles(shape, "bf16", GPU), "the space has changed: record it again"
        assert len(times) >= 300
        model, drawn = (
            [regret(shape, times, seed, at_random) for seed in SEEDS] for at_random in (False, True)
        )
        medians = [statistics.median(us) for us in times.values()]
        figures = {"default": medians[0] / min(medians) - 1, "median": statistics.median(model)}
        figures |= {"mean": statistics.mean(model), "mean at random": statistics.mean(drawn)}
        print(f"{shape}, {len(times)} tiles:", *(f"{name} {value:.2%};" for name, value in figures.items()))
        assert statistics.median(model) <= 0.02
        ours, chance = ours + model, chance + drawn
    print(f"{group}: mean regret {statistics.mean(ours):.2%}, and {statistics.mean(chance):.2%} at random")
    assert len(ours) == 5 * len(SEEDS)
    assert statistics.mean(ours) <= statistics.mean(chance) / 2
