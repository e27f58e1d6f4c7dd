"""Around the expert GEMMs: choosing each token's experts, sorting the pairs by expert, and summing them.

A pair is one token with one of its experts, numbered token * top_k + choice. No shape depends on the
choices, so a graph can hold all of it.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from servetune.kernels.launch.chaining import await_earlier_kernels, chaining

_BLOCK = 1024


@dataclass(frozen=True)
class Router:
    top_k: int
    bias: torch.Tensor | None  # with one, scores are sigmoids and it steers the choice; else a softmax
    normalized: bool
    scale: float
    first: int  # of the experts on this rank
    count: int


@dataclass(frozen=True)
class Routes:
    experts: torch.Tensor  # int32 [tokens, top_k], among this rank's; -1 for another rank's
    weights: torch.Tensor  # float32 [tokens, top_k]


@dataclass(frozen=True)
class Groups:
    counts: torch.Tensor  # int32 [experts]
    order: torch.Tensor  # int32 [pairs]: the first expert's pairs, then the next one's; the rest is unset


def route(logits: torch.Tensor, router: Router) -> Routes:
    """From float32 [tokens, all experts]."""
    return (route_triton if logits.is_cuda else route_reference)(logits, router)


def group(experts: torch.Tensor, count: int) -> Groups:
    return (group_triton if experts.is_cuda else group_reference)(experts, count)


def combine(outputs: torch.Tensor, routes: Routes, shared: torch.Tensor | None) -> torch.Tensor:
    """The weighted sum of [pairs, hidden], plus `shared`. The rows of other ranks' experts are not read."""
    return (combine_triton if outputs.is_cuda else combine_reference)(outputs, routes, shared)


def route_reference(logits: torch.Tensor, router: Router) -> Routes:
    scores = logits.softmax(-1) if router.bias is None else logits.sigmoid()
    chosen = (scores if router.bias is None else scores + router.bias).topk(router.top_k).indices
    weights, own = scores.gather(1, chosen), chosen.int() - router.first
    weights = weights / weights.sum(-1, keepdim=True) if router.normalized else weights
    return Routes(torch.where((own >= 0) & (own < router.count), own, -1), weights * router.scale)


def group_reference(experts: torch.Tensor, count: int) -> Groups:
    keys = experts.flatten().masked_fill(experts.flatten() < 0, count)
    return Groups(keys.bincount(minlength=count)[:count].int(), keys.argsort(stable=True).int())


def combine_reference(outputs: torch.Tensor, routes: Routes, shared: torch.Tensor | None) -> torch.Tensor:
    by_token = outputs.float().view(*routes.experts.shape, -1)
    summed = torch.where(routes.experts[..., None] >= 0, by_token * routes.weights[..., None], 0.0).sum(1)
    return (summed if shared is None else summed + shared).to(outputs.dtype)


def route_triton(logits: torch.Tensor, router: Router) -> Routes:
    (tokens, experts), shape = logits.shape, (len(logits), router.top_k)
    routes = Routes(logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape))
    _route_kernel[(tokens,)](
        *(logits.contiguous(), router.bias, routes.experts, routes.weights),
        *(router.scale, router.first, router.count, router.normalized),
        *(experts, triton.next_power_of_2(experts), router.top_k, triton.next_power_of_2(router.top_k)),
        num_warps=1,
        **chaining(logits.device),
    )
    return routes


def group_triton(experts: torch.Tensor, count: int) -> Groups:
    groups = Groups(experts.new_empty(count), experts.new_empty(experts.numel()))
    _group_kernel[(count,)](
        experts, groups.counts, groups.order, experts.numel(), _BLOCK, **chaining(experts.device)
    )
    return groups


def combine_triton(outputs: torch.Tensor, routes: Routes, shared: torch.Tensor | None) -> torch.Tensor:
    (tokens, top_k), hidden = routes.experts.shape, outputs.shape[1]
    out = outputs.new_empty(tokens, hidden)
    _combine_kernel[(tokens, triton.cdiv(hidden, _BLOCK))](
        outputs, routes.experts, routes.weights, shared, out, top_k, hidden, _BLOCK, **chaining(out.device)
    )
    return out


@triton.jit
def _route_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    scale: float,
    first: int,
    count: int,
    NORMALIZED: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token, expert, choice = tl.program_id(0), tl.arange(0, PADDED_EXPERTS), tl.arange(0, PADDED_TOP_K)
    await_earlier_kernels(CHAINED)
    x = tl.load(logits + token * EXPERTS + expert, mask=expert < EXPERTS, other=float("-inf"))
    if bias is None:
        scores = tl.exp(x - tl.max(x))
        scores, merits = scores / tl.sum(scores), x
    else:
        scores = tl.sigmoid(x)
        merits = scores + tl.load(bias + expert, mask=expert < EXPERTS, other=float("-inf"))
    chosen, kept = tl.zeros((PADDED_TOP_K,), tl.int32), tl.zeros((PADDED_TOP_K,), tl.float32)
    for turn in tl.static_range(TOP_K):
        best = tl.argmax(merits, 0)
        chosen = tl.where(choice == turn, best - first, chosen)
        kept = tl.where(choice == turn, tl.sum(tl.where(expert == best, scores, 0.0)), kept)
        merits = tl.where(expert == best, float("-inf"), merits)
    if NORMALIZED:
        kept /= tl.sum(kept)
    own = (chosen >= 0) & (chosen < count)
    tl.store(experts + token * TOP_K + choice, tl.where(own, chosen, -1), mask=choice < TOP_K)
    tl.store(weights + token * TOP_K + choice, kept * scale, mask=choice < TOP_K)


@triton.jit(do_not_specialize=["pairs"])
def _group_kernel(
    experts: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    pairs: int,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program lists one expert's pairs. With no atomics, their order is the same every time."""
    own, earlier = tl.program_id(0), tl.zeros((BLOCK,), tl.int32)
    await_earlier_kernels(CHAINED)
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        expert = tl.load(experts + pair, mask=pair < pairs, other=-1)
        earlier += ((expert >= 0) & (expert < own)).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        is_own = tl.load(experts + pair, mask=pair < pairs, other=-1) == own
        tl.store(order + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, pair, mask=is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(counts + own, end - start)


@triton.jit
def _combine_kernel(
    outputs: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live, total = channel < HIDDEN, tl.zeros((BLOCK,), tl.float32)
    await_earlier_kernels(CHAINED)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        readable = tl.where(tl.load(experts + pair) >= 0, HIDDEN, 0)
        row = tl.load(outputs + pair * HIDDEN + channel, mask=channel < readable, other=0.0)
        total += tl.load(weights + pair) * row.to(tl.float32)
    if shared is not None:
        total += tl.load(shared + token * HIDDEN + channel, mask=live).to(tl.float32)
    tl.store(out + token * HIDDEN + channel, total, mask=live)
