"""Prefill graphs for the steps that were too long for the configured ones."""

from collections import Counter
from collections.abc import Mapping, Sequence

from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serving import MAX_PREFILL_GRAPH
from servetune.tuner.search.serving.graph_solver import ListLimits, cheapest_sizes
from servetune.tuner.trials.measurement import Measurement
from servetune.tuner.trials.timings import SizeCost

_GRAIN = 32  # tokens; it leaves room for the decoding rows to vary
_WORTH_A_TRIAL = 0.1  # of the prefill steps


def prefill_steps(config: Config, run: Measurement) -> Mapping[int, int]:
    """By tokens. A server and a context role count none, so there a step is taken to hold one prompt."""
    if config.arm.name != "aggregated":
        chunk, decoding = config.context.prefill_chunk, 0
    elif run.steps:
        return run.steps.prefill_by_tokens
    else:
        batch = min(config.engine.max_batch, config.most_in_flight)
        chunk, decoding = config.engine.prefill_chunk, (batch - 1) * (1 + config.draft.tokens)
    lengths = (len(request.prompt_token_ids) for request in run.requests)
    return Counter(
        decoding + min(length - done, chunk) for length in lengths for done in range(0, length, chunk)
    )


def extended_sizes(sizes: Sequence[int], steps: Mapping[int, int], most_planned: int) -> list[int]:
    """`sizes`, and those that pad the longer steps least. A long step's time follows its tokens."""
    longer = Counter[int]()
    for tokens, count in steps.items():
        if sizes and sizes[-1] < tokens <= MAX_PREFILL_GRAPH:
            longer[tokens + -tokens % _GRAIN] += count
    if not longer or longer.total() < _WORTH_A_TRIAL * sum(steps.values()):
        return list(sizes)
    extended, costs = list(sizes), {size: SizeCost(size) for size in longer}
    for size in cheapest_sizes(longer, costs, ListLimits(most_planned)) or ():
        # Other traffic may fall into a gap, and would then be padded to its far side.
        while (between := extended[-1] + max(extended[-1] // 2 // _GRAIN, 1) * _GRAIN) < size:
            extended.append(between)
        extended.append(size)
    return extended
