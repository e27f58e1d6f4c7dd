"""Each request's sampling settings and random draws, on the device, so that one graph serves any mix."""

import numpy as np
import torch

from servetune.kernels.fused.penalties import History, penalize
from servetune.kernels.fused.sampling import choose_tokens
from servetune.runtime.kv.batch import SlotTable, upload
from servetune.runtime.scheduling.request import GREEDY, Request, Sampling
from servetune.runtime.scheduling.scheduler import reach


class Sampler:
    def __init__(self, table: SlotTable, draft_length: int) -> None:
        self._draft_length = draft_length
        self._tokens, self._device = table.tokens, table.tokens.device
        self._settings = upload([_row(GREEDY, 0)] * len(table.tokens), self._device, torch.float32)
        # One draw per position, so that batching, preemption and drafts cannot change a request's samples.
        self._uniforms = torch.zeros_like(table.tokens, dtype=torch.float32)

    def admit(self, slot: int, request: Request) -> None:
        self._settings[slot] = upload(
            _row(request.sampling, len(request.prompt)), self._device, torch.float32
        )
        if request.sampling.temperature:
            count = reach(request.longest, self._draft_length)
            draws = np.random.default_rng(request.seed).random(count, dtype=np.float32)
            self._uniforms[slot, :count] = upload(draws, self._device, torch.float32)

    def choose(self, logits: torch.Tensor, slots: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The token for each of [rows, n] positions. A draft counts as had by the positions after it."""
        slots, positions = slots[:, None].expand_as(positions).flatten(), positions.flatten()
        choice, penalties = self._settings[slots].chunk(2, dim=1)
        scores = penalize(logits, penalties, History(self._tokens, slots, positions))
        return choose_tokens(scores, choice, self._uniforms[slots, positions])


def _row(sampling: Sampling, prompt_length: int) -> list[float]:
    return [
        *(sampling.temperature, sampling.top_p, sampling.top_k, sampling.min_p),
        *(sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty, prompt_length),
    ]
