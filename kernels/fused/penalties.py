"""Penalties on the tokens that a row has had. They follow from its tokens alone, so nothing keeps counts."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from servetune.kernels.launch.chaining import await_earlier_kernels, chaining

_BLOCK = 1024


@dataclass(frozen=True)
class History:
    """Row i has had tokens[slots[i], :lengths[i]]."""

    tokens: torch.Tensor  # int32 [slots, positions]
    slots: torch.Tensor
    lengths: torch.Tensor


def penalize(logits: torch.Tensor, penalties: torch.Tensor, history: History) -> torch.Tensor:
    """Returns float32 scores. `penalties` is float32 [rows, 4]: the repetition penalty, which covers all of a
    row's tokens, the presence and frequency penalties, and the length of the prompt, which those two skip."""
    return (penalize_triton if logits.is_cuda else penalize_reference)(logits, penalties, history)


def penalize_reference(logits: torch.Tensor, penalties: torch.Tensor, history: History) -> torch.Tensor:
    scores = logits.to(torch.float32, copy=True)
    for row, (repetition, presence, frequency, prompt_length) in enumerate(penalties.tolist()):
        if (repetition, presence, frequency) == (1, 0, 0):
            continue
        tokens = history.tokens[history.slots[row], : history.lengths[row]]
        seen = scores[row, tokens]
        scores[row, tokens] = torch.where(seen > 0, seen / repetition, seen * repetition)
        counts = tokens[int(prompt_length) :].bincount(minlength=scores.shape[1])
        scores[row] -= presence * (counts > 0) + frequency * counts
    return scores


def penalize_triton(logits: torch.Tensor, penalties: torch.Tensor, history: History) -> torch.Tensor:
    logits = logits.contiguous()
    scores = logits.to(torch.float32, copy=True)
    _penalize_kernel[(len(logits),)](
        *(
            logits,
            scores,
            penalties,
            history.tokens,
            history.slots.contiguous(),
            history.lengths.contiguous(),
        ),
        *(history.tokens.stride(0), penalties.stride(0), logits.shape[1], _BLOCK),
        **chaining(logits.device),
    )
    return scores


@triton.jit(do_not_specialize=["tokens_stride"])
def _penalize_kernel(
    logits: tl.tensor,
    scores: tl.tensor,
    penalties: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    tokens_stride: int,
    PENALTIES_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    scores += row * WIDTH
    penalties += row * PENALTIES_STRIDE
    await_earlier_kernels(CHAINED)
    repetition, presence, frequency = tl.load(penalties), tl.load(penalties + 1), tl.load(penalties + 2)
    if (repetition != 1) | (presence != 0) | (frequency != 0):
        had = tokens + tl.load(slots + row).to(tl.int64) * tokens_stride
        prompt_length, length = tl.load(penalties + 3).to(tl.int32), tl.load(lengths + row).to(tl.int32)
        _set_scores(logits, scores, had, tl.zeros_like(length), prompt_length, repetition, 0.0, BLOCK)
        tl.debug_barrier()  # a token of both the prompt and the output must end with the output's score
        _set_scores(logits, scores, had, prompt_length, length, repetition, presence, BLOCK)
        tl.debug_barrier()
        for start in range(prompt_length, length, BLOCK):
            position = start + tl.arange(0, BLOCK)
            token = tl.load(had + position, mask=position < length, other=0)
            tl.atomic_add(scores + token, -frequency, mask=position < length, sem="relaxed")


@triton.jit
def _set_scores(
    logits: tl.tensor,
    scores: tl.tensor,
    had: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    repetition: tl.tensor,
    presence: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """From the logits, so that a token that comes twice gets the same score twice."""
    for start in range(first, end, BLOCK):
        position = start + tl.arange(0, BLOCK)
        token = tl.load(had + position, mask=position < end, other=0)
        x = tl.load(logits + token).to(tl.float32)
        tl.store(
            scores + token, tl.where(x > 0, x / repetition, x * repetition) - presence, mask=position < end
        )
