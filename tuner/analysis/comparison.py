"""How one side of a matched comparison differs from the first: in its config, and in its metrics."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from servetune.tuner.analysis.acceptance import mean_drafts, paired_units, ratio_influence
from servetune.tuner.analysis.gain import gain_with_interval, paired_gain
from servetune.tuner.analysis.metrics import derive
from servetune.tuner.config.schema import Config
from servetune.tuner.trials.findings import Gain
from servetune.tuner.trials.measurement import Measurement

_TIMED = (
    *("output_tok_s", "total_tok_s", "goodput_req_s"),
    *("ttft_ms_p50", "ttft_ms_p99", "tpot_ms_p50", "tpot_ms_p99"),
)


def config_difference(first: Config, other: Config) -> dict[str, tuple[Any, Any]]:
    """`search` follows other keys, but has no part in a comparison."""
    return {key: values for key, values in first.differences(other).items() if not key.startswith("search.")}


def metric_changes(first: Sequence[Measurement], other: Sequence[Measurement]) -> dict[str, Gain]:
    """A metric that either side lacks is left out."""
    before, after = ([derive(measurement) for measurement in side] for side in (first, other))
    changes = {}
    for name in _TIMED:
        values = [[value for metrics in side if (value := metrics.get(name))] for side in (before, after)]
        if all(len(side) == len(first) for side in values):
            changes[name] = paired_gain(*values)
    return changes | acceptance_changes(first, other)


def acceptance_changes(first: Sequence[Measurement], other: Sequence[Measurement]) -> dict[str, Gain]:
    """Paired by conversation. Greedy repeats accept the same drafts, so their spread would say nothing."""
    units = paired_units(*([r for run in side for r in run.requests] for side in (first, other)))
    sides = np.array(list(units.values())).reshape(-1, 2, 2).transpose(1, 2, 0)
    if len(units) < 2 or not all(rounds.any() for _, rounds in sides):
        return {}
    lengths = [mean_drafts(side) for side in (first, other)]
    ratios = {
        "acceptance_length": list(map(tuple, sides)),
        "acceptance_rate": [
            (tokens - rounds, rounds * n) for (tokens, rounds), n in zip(sides, lengths, strict=True)
        ],
    }
    changes = {}
    for name, (before, after) in ratios.items():
        if before[0].any() and after[0].any():
            log_ratio = np.log(after[0].sum() / after[1].sum() * before[1].sum() / before[0].sum())
            changes[name] = gain_with_interval(log_ratio, ratio_influence(*after) - ratio_influence(*before))
    return changes
