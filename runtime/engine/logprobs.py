"""Log-probabilities, for the requests that ask. They come after the step, so no graph pays for them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, islice

import torch

from servetune.kernels.gemm.routes import Gemm
from servetune.runtime.engine.step import StepResult
from servetune.runtime.kv.batch import upload
from servetune.runtime.linear.layers import Linear
from servetune.runtime.scheduling.request import Logprobs, Request
from servetune.runtime.scheduling.scheduler import Plan

_ROWS_AT_A_TIME = 256  # since a row is as wide as the vocabulary


@dataclass(frozen=True)
class _Span:
    """Positions of one request, with what the LM head takes at each and the token that follows it."""

    request: Request
    hidden: torch.Tensor
    tokens: torch.Tensor
    prompt_start: int | None  # None for the step's output


class StepLogprobs:
    def __init__(self, plan: Plan, result: StepResult, head: Linear, gemm: Gemm) -> None:
        """Launches the work and its copy to the host."""
        self._spans = list(_spans(plan, result))
        self._parts: list[list[torch.Tensor]] = []
        if not self._spans:
            return
        listed = max(span.request.top_logprobs or 0 for span in self._spans)
        hidden = torch.cat([span.hidden for span in self._spans]).split(_ROWS_AT_A_TIME)
        tokens = torch.cat([span.tokens for span in self._spans]).long().split(_ROWS_AT_A_TIME)
        for rows, following in zip(hidden, tokens, strict=True):
            logprobs = head(rows, gemm).float().log_softmax(-1)
            top = logprobs.topk(min(listed, logprobs.shape[1]))
            found = logprobs.gather(1, following[:, None])[:, 0], top.indices, top.values
            self._parts.append([part.to("cpu", non_blocking=True) for part in found])

    def commit(self) -> None:
        """Once the copies have ended, and the requests have the step's tokens."""
        rows = (row for part in self._parts for row in zip(*(each.tolist() for each in part), strict=True))
        for span in self._spans:
            request, start = span.request, span.prompt_start
            found = [
                Logprobs(actual, list(zip(tokens, values, strict=True))[: request.top_logprobs or 0])
                for actual, tokens, values in islice(rows, len(span.tokens))
            ]
            if start is None:
                request.logprobs += found[: len(request.output) - len(request.logprobs)]
            else:  # a preempted prompt is scored again
                request.prompt_logprobs[start : start + len(found)] = found


def _spans(plan: Plan, result: StepResult) -> Iterator[_Span]:
    offsets = accumulate((row.query_length for row in plan.rows), initial=0)
    for index, (row, offset) in enumerate(zip(plan.rows, offsets, strict=False)):
        request, start = row.request, row.scored_from
        if start is not None:
            assert result.every_hidden is not None
            following = request.prompt[start + 1 : start + 1 + row.query_length]
            hidden = result.every_hidden[offset : offset + len(following)]
            yield _Span(request, hidden, upload(following, hidden.device), start)
        if request.top_logprobs is not None:
            yield _Span(request, result.hidden[index], result.produced[index, 1:], None)
