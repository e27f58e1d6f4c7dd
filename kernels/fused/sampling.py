"""Choosing a token from each row of scores, each row with settings of its own.

A row inverts its distribution at a uniform draw. One that is truncated does so from its likeliest token down,
and any other in the vocabulary's order. The kernel sorts nothing, and a greedy row costs it one pass.
"""

import math

import torch
import triton
import triton.language as tl

from servetune.kernels.launch.chaining import await_earlier_kernels, chaining

_BLOCK = 8192
_LOWEST = tl.constexpr(-3e38)
_LOG2_E = tl.constexpr(math.log2(math.e))
_COLDEST = tl.constexpr(1e-30)  # its inverse is finite


def choose_tokens(scores: torch.Tensor, settings: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
    """`scores` is float32 [rows, vocabulary], and `uniforms` has a draw from [0, 1) for each row.

    `settings` is float32 [rows, 4]: the temperature (0 is greedy), top_p, top_k (0 keeps all) and min_p.
    """
    return (choose_tokens_triton if scores.is_cuda else choose_tokens_reference)(scores, settings, uniforms)


def choose_tokens_reference(
    scores: torch.Tensor, settings: torch.Tensor, uniforms: torch.Tensor
) -> torch.Tensor:
    temperature, top_p, top_k, min_p = settings.unbind(1)
    tokens, truncates = scores.argmax(-1), (top_p < 1) | (top_k > 0) | (min_p > 0)
    shifted = scores - scores.amax(-1, keepdim=True)  # a tiny temperature cannot overflow this

    def probabilities(rows: torch.Tensor) -> torch.Tensor:
        return torch.softmax(shifted[rows] / temperature[rows, None], dim=-1)

    if (rows := (temperature > 0) & ~truncates).any():
        tokens[rows] = _inverted(probabilities(rows), uniforms[rows])
    if (rows := (temperature > 0) & truncates).any():
        ranked, order = probabilities(rows).sort(descending=True, stable=True)
        last_rank = (top_k[rows, None].long().clamp(max=ranked.shape[1]) - 1) % ranked.shape[1]
        floor = torch.maximum(ranked.gather(1, last_rank), min_p[rows, None] * ranked[:, :1])
        kept = ranked * (ranked >= floor)
        mass = kept.cumsum(-1)
        kept *= mass - kept < top_p[rows, None] * mass[:, -1:]
        tokens[rows] = order.gather(1, _inverted(kept, uniforms[rows])[:, None])[:, 0]
    return tokens.int()


def _inverted(weights: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
    cumulative = weights.cumsum(-1)
    return ((cumulative >= uniforms[:, None] * cumulative[:, -1:]) & (weights > 0)).byte().argmax(-1)


def choose_tokens_triton(
    scores: torch.Tensor, settings: torch.Tensor, uniforms: torch.Tensor, block: int = _BLOCK
) -> torch.Tensor:
    rows, vocabulary = scores.shape
    tokens = scores.new_empty(rows, dtype=torch.int32)
    block = min(block, triton.next_power_of_2(vocabulary))
    _choose_tokens_kernel[(rows,)](
        *(scores.contiguous(), settings, uniforms.contiguous(), tokens),
        *(settings.stride(0), vocabulary, block),
        num_warps=max(block // 512, 1),
        **chaining(scores.device),
    )
    return tokens


@triton.jit
def _choose_tokens_kernel(
    scores: tl.tensor,
    settings: tl.tensor,
    uniforms: tl.tensor,
    tokens: tl.tensor,
    SETTINGS_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    scores += row * WIDTH
    settings += row * SETTINGS_STRIDE
    await_earlier_kernels(CHAINED)
    best, token = _argmax(scores, WIDTH, BLOCK)
    temperature = tl.load(settings)
    if temperature > 0:
        top_p, top_k, min_p = tl.load(settings + 1), tl.load(settings + 2), tl.load(settings + 3)
        sharpness = _LOG2_E / tl.maximum(temperature, _COLDEST)
        floor = tl.full((), _LOWEST, tl.float32)
        if min_p > 0:
            floor = tl.maximum(best + temperature * tl.log(min_p), floor)
        total, low, _ = _split(scores, floor, best, sharpness, WIDTH, BLOCK)
        if top_k > 0:  # at a sharpness of 0, every token weighs 1
            low, _ = _level_reaching(scores, top_k, low, best, 0.0, WIDTH, BLOCK)
            total, _, _ = _split(scores, low, best, sharpness, WIDTH, BLOCK)
        if top_p < 1:
            low, above = _level_reaching(scores, top_p * total, low, best, sharpness, WIDTH, BLOCK)
            each = tl.maximum(_weights(low, best, sharpness), _COLDEST)
            # Of the tokens that tie at that level, the nucleus takes only as many as it needs.
            total = tl.minimum(above + each * tl.maximum(tl.ceil((top_p * total - above) / each), 1), total)
        draw, high = tl.load(uniforms + row) * total, best
        if (top_p < 1) | (top_k > 0) | (min_p > 0):
            low, above = _level_reaching(scores, draw, low, best, sharpness, WIDTH, BLOCK)
            draw, high = draw - above, low
        token = _first_reaching(scores, draw, low, high, best, sharpness, token, WIDTH, BLOCK)
    tl.store(tokens + row, token)


@triton.jit
def _block(scores: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    index = start + tl.arange(0, BLOCK)
    return index, tl.load(scores + index, mask=index < WIDTH, other=float("-inf"))


@triton.jit
def _weights(x: tl.tensor, best: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    return tl.exp2((x - best) * sharpness)


@triton.jit
def _argmax(scores: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The largest score, and the first token that has it."""
    largest, tokens = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, WIDTH, BLOCK):
        index, x = _block(scores, start, WIDTH, BLOCK)
        tokens = tl.where(x > largest, index, tokens)
        largest = tl.where(x > largest, x, largest)
    best = tl.max(largest)
    return best, tl.min(tl.where(largest == best, tokens, WIDTH - 1))


@triton.jit
def _split(
    scores: tl.tensor,
    level: tl.tensor,
    best: tl.tensor,
    sharpness: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The weight of the scores from `level` up, the lowest of them, and the highest of the others."""
    weight = tl.zeros((BLOCK,), tl.float32)
    lowest, highest = weight + best, weight + _LOWEST
    _, ahead = _block(scores, 0, WIDTH, BLOCK)
    for start in range(0, WIDTH, BLOCK):
        x = ahead
        _, ahead = _block(scores, start + BLOCK, WIDTH, BLOCK)  # in flight while this one is summed
        is_in = x >= level
        weight = tl.where(is_in, weight + _weights(x, best, sharpness), weight)
        lowest = tl.where(is_in, tl.minimum(x, lowest), lowest)
        highest = tl.where(is_in, highest, tl.maximum(x, highest))
    return tl.sum(weight), tl.min(lowest), tl.max(highest)


@triton.jit
def _level_reaching(
    scores: tl.tensor,
    wanted: tl.tensor,
    low: tl.tensor,
    best: tl.tensor,
    sharpness: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The score, `low` at least, at which the weight from the top reaches `wanted`, and the weight above it.

    It bisects, and moves each bound onto a score of the row, so that few distinct scores take few passes.
    """
    high, above = best, tl.zeros((), tl.float32)
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where(middle > low, middle, high)
        weight, lowest, highest = _split(scores, middle, best, sharpness, WIDTH, BLOCK)
        reaches = weight >= wanted
        low = tl.where(reaches, lowest, low)
        high = tl.where(reaches, high, highest)
        above = tl.where(reaches, above, weight)
    return low, above


@triton.jit
def _first_reaching(
    scores: tl.tensor,
    wanted: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    best: tl.tensor,
    sharpness: tl.tensor,
    token: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Of the tokens with scores from `low` to `high`, in order. If rounding leaves them short, the last."""
    first, before = tl.full((), WIDTH, tl.int32), tl.zeros((), tl.float32)
    last = tl.full((BLOCK,), -1, tl.int32)
    for start in range(0, WIDTH, BLOCK):
        index, x = _block(scores, start, WIDTH, BLOCK)
        weight = tl.where((x >= low) & (x <= high), _weights(x, best, sharpness), 0.0)
        through = before + tl.sum(weight)
        if (first == WIDTH) & (through >= wanted):
            # A parallel scan is not exactly monotonic, so it could land on an excluded token.
            reached = (before + tl.cumsum(weight, 0) >= wanted) & (weight > 0)
            first = tl.min(tl.where(reached, index, WIDTH))
        before, last = through, tl.where(weight > 0, index, last)
    found = tl.where(first < WIDTH, first, tl.max(last))
    return tl.where(found >= 0, found, token)
