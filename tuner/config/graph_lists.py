"""Lists of CUDA-graph batch sizes that come from a rule. Sizes count requests."""

import math
from collections.abc import Callable, Iterable

from servetune.tuner.config.sections.serving import MAX_BATCH

_MAX_CANDIDATES = 64


def default_sizes(max_batch: int, drafts: int = 0) -> list[int]:
    """TensorRT-LLM's list with padding: 1, 2, 4, every 8 up to 128, then every 64."""
    return _ending_at(max_batch, [1, 2, 4, *range(8, 128, 8), *range(128, max_batch, 64)])


def vllm_sizes(max_batch: int, drafts: int) -> list[int]:
    """vLLM 0.35 on Hopper. Its grid counts tokens and stops at 512, so a large batch may have no graph."""
    per_request = 1 + drafts
    grid = [1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)]
    tokens = [*grid, *(requests * per_request for requests in [*grid, max_batch] if drafts)]
    cap = min(2 * max_batch * per_request, 512)
    return sorted({min(math.ceil(count / per_request), max_batch) for count in tokens if count <= cap})


def sglang_sizes(max_batch: int, drafts: int) -> list[int]:
    """SGLang 1.0."""
    if drafts:
        rule = [*range(1, 9), *range(10, 33, 2), *range(40, 65, 4), *range(72, 257, 8)]
        return _ending_at(max_batch, [*rule, *range(272, max_batch, 16)])
    rule = [1, 2, 4, 8, 12, *range(16, 257, 8), *range(272, 512, 16), *range(512, max_batch, 32)]
    return _ending_at(max_batch, rule)


# Each takes the largest batch and the draft length.
ENGINE_LISTS: dict[str, Callable[[int, int], list[int]]] = {
    "trtllm": default_sizes,
    "vllm": vllm_sizes,
    "sglang": sglang_sizes,
}
NAMED_LISTS = ENGINE_LISTS | {"all": lambda max_batch, drafts: list(range(1, max_batch + 1))}


def candidate_sizes(largest_batch: int) -> list[int]:
    """Every size up to the largest batch. Past 64 of them, the small ones and an even spread."""
    if largest_batch <= _MAX_CANDIDATES:
        return list(range(1, largest_batch + 1))
    stride = 8 * math.ceil(largest_batch / 8 / (_MAX_CANDIDATES - 8))
    return [*range(1, 8), *range(stride, largest_batch, stride), largest_batch]


def sizes_above(batch: int, count: int) -> list[int]:
    """The next sizes of the default rule."""
    return [size for size in default_sizes(MAX_BATCH) if size > batch][:count]


def _ending_at(max_batch: int, rule: Iterable[int]) -> list[int]:
    return [size for size in rule if size < max_batch] + [max_batch]
