"""Prompt lookup: what followed the end of a row's tokens when they last occurred."""

import torch
import triton
import triton.language as tl

from servetune.kernels.fused.penalties import History
from servetune.kernels.launch.chaining import await_earlier_kernels, chaining

_BLOCK = 1024


def look_up(history: History, shortest: int, longest: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """int32 [rows, length] tokens, and each row's count of them: `length`, or 0 where nothing matches.

    The longest match wins, and of those the latest. A copy that reaches the row's end goes on from its start.
    """
    work = look_up_triton if history.tokens.is_cuda else look_up_reference
    return work(history, shortest, longest, length)


def look_up_reference(
    history: History, shortest: int, longest: int, length: int
) -> tuple[torch.Tensor, torch.Tensor]:
    drafts = history.tokens.new_zeros(len(history.slots), length)
    counts = history.tokens.new_zeros(len(history.slots))
    for row, (slot, known) in enumerate(zip(history.slots.tolist(), history.lengths.tolist(), strict=True)):
        tokens = history.tokens[slot, :known]
        for size in range(min(longest, known - 1), shortest - 1, -1):
            starts = (tokens[:-1].unfold(0, size, 1) == tokens[-size:]).all(1).nonzero()
            if len(starts):
                following = tokens[int(starts[-1]) + size :]
                drafts[row], counts[row] = following[torch.arange(length) % len(following)], length
                break
    return drafts, counts


def look_up_triton(
    history: History, shortest: int, longest: int, length: int
) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, rows = history.tokens, len(history.slots)
    drafts, counts = tokens.new_empty(rows, length), tokens.new_empty(rows)
    _look_up_kernel[(rows,)](
        *(tokens, history.slots.contiguous(), history.lengths.contiguous(), drafts, counts, tokens.stride(0)),
        *(shortest, longest, length, triton.next_power_of_2(length), _BLOCK),
        **chaining(tokens.device),
    )
    return drafts, counts


@triton.jit(do_not_specialize=["tokens_stride"])
def _look_up_kernel(
    tokens: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    drafts: tl.tensor,
    counts: tl.tensor,
    tokens_stride: int,
    SHORTEST: tl.constexpr,
    LONGEST: tl.constexpr,
    LENGTH: tl.constexpr,
    PADDED_LENGTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    await_earlier_kernels(CHAINED)
    own, known = tokens + tl.load(slots + row).to(tl.int64) * tokens_stride, tl.load(lengths + row)
    sizes, ends = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, known, BLOCK):
        end = first + tl.arange(0, BLOCK)  # a match lies just before it
        matches, size = end < known, tl.zeros((BLOCK,), tl.int32)
        for back in tl.static_range(1, LONGEST + 1):
            earlier = tl.load(own + end - back, mask=(end >= back) & (end < known), other=-1)
            matches &= earlier == tl.load(own + tl.maximum(known - back, 0))
            size += matches.to(tl.int32)
        ends, sizes = tl.where(size >= sizes, end, ends), tl.maximum(size, sizes)
    best = tl.max(sizes)
    count, start = tl.where(best >= SHORTEST, LENGTH, 0), tl.max(tl.where(sizes == best, ends, 0))
    place = tl.arange(0, PADDED_LENGTH)
    copied = tl.load(own + start + place % tl.maximum(known - start, 1), mask=place < count, other=0)
    tl.store(drafts + row * LENGTH + place, copied, mask=place < LENGTH)
    tl.store(counts + row, count)
