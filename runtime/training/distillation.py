"""Distils a frozen target into EAGLE3 heads. Several heads can share each batch and its teacher pass."""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from servetune.kernels.gemm.routes import NativeGemm
from servetune.runtime.base.errors import BadInput
from servetune.runtime.drafts.head_files import save_compact, save_full
from servetune.runtime.kv.batch import upload
from servetune.runtime.models.base import Model
from servetune.runtime.models.teacher_forcing import run_over
from servetune.runtime.scheduling.request import Request
from servetune.runtime.training.trainable_head import TrainableHead, head_config

_STEP_DECAY = 0.8  # later draft steps count for less, since fewer of them are reached
_TEACHER_TEMPERATURE = 0.5  # acceptance asks for the target's top token, so its labels are sharpened
_GAIN_RATE = 4  # the last norm must grow severalfold to match the logits of a frozen lm_head
_WARM_UP = 0.03
_LAST_STRETCH = 0.95  # accuracy is reported from here on


@dataclass(frozen=True)
class TrainingSettings:
    kv_heads: tuple[int, ...]
    vocab_size: int
    unroll: int
    epochs: int
    batch_tokens: int
    learning_rate: float
    timeout_s: float | None
    seed: int


class Student:
    def __init__(self, config: dict[str, Any], settings: TrainingSettings, device: torch.device) -> None:
        self.config = config
        torch.manual_seed(settings.seed)
        self.head = TrainableHead(config).to(device)
        matrices, gains = ([p for p in self.head.parameters() if p.ndim == ndim] for ndim in (2, 1))
        self._optimizers = [
            torch.optim.Muon(matrices, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(gains, betas=(0.9, 0.95), weight_decay=0),
        ]
        self.hits: list[torch.Tensor] = []  # for each late batch: top-1 agreement by draft step

    def state(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self._optimizers]
        return {"head": self.head.state_dict(), "optimizers": optimizers, "hits": self.hits}

    def restore(self, state: dict[str, Any]) -> None:
        self.head.load_state_dict(state["head"])
        for optimizer, own in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(own)
        self.hits = [hit.to(self.head.fc.weight.device) for hit in state["hits"]]

    def update(self, loss: torch.Tensor, learning_rate: float) -> None:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.head.parameters(), 1.0)
        for optimizer, factor in zip(self._optimizers, (1, _GAIN_RATE), strict=True):
            optimizer.param_groups[0]["lr"] = learning_rate * factor
            optimizer.step()
            optimizer.zero_grad()


class Distillation:
    def __init__(
        self, target: Model, target_config: Any, answers: Sequence[Request], settings: TrainingSettings
    ) -> None:
        self._target, self._settings = target, settings
        batches, rng = _batches(answers, settings.batch_tokens, settings.unroll), random.Random(settings.seed)
        if not batches:
            raise BadInput(
                "The target's answers are too short to train on. Lower train.unroll, or use other prompts."
            )
        self._order = [batch for _ in range(settings.epochs) for batch in rng.sample(batches, len(batches))]
        counts = np.bincount(np.concatenate([a.output for a in answers]), minlength=target_config.vocab_size)
        commonest = np.sort(np.argsort(-counts, kind="stable")[: settings.vocab_size])
        self._vocabulary = upload(commonest, target.device, torch.int64)
        self._lm_head = target.head.dense(target.dtype)[self._vocabulary]
        self.students = [
            Student(head_config(target_config, kv_heads, len(commonest)), settings, target.device)
            for kv_heads in settings.kv_heads
        ]
        self.steps, self.done, self._seconds = 0, 0.0, 0.0

    def run(self, report: Callable[[float], object], for_s: float = math.inf) -> list[float]:
        """Goes on for about `for_s`, and returns each head's mean loss in that time.

        If the training's time runs short, the learning-rate schedule is squeezed into what there is.
        """
        settings, start, earlier_s = self._settings, time.monotonic(), self._seconds
        losses: list[torch.Tensor] = []
        # cuDNN's attention plans anew for each sequence length, which takes longer than a batch does.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            while self.done < 1 and not (losses and self._seconds - earlier_s >= for_s):
                tokens, labelled = self._order[self.steps]
                self.steps += 1
                self.done = max(
                    self.steps / len(self._order), self._seconds / (settings.timeout_s or math.inf)
                )
                rate = settings.learning_rate * min(self.done / _WARM_UP, max(1.01 - self.done, 0.01))
                losses.append(self._train_on(tokens, labelled, rate, score=self.done >= _LAST_STRETCH))
                self._seconds = earlier_s + time.monotonic() - start
                report(min(self.done, 1))
        return torch.stack(losses).mean(0).tolist() if losses else []

    def state(self) -> dict[str, Any]:
        students = [student.state() for student in self.students]
        return {"steps": self.steps, "done": self.done, "seconds": self._seconds, "students": students}

    def restore(self, state: dict[str, Any]) -> None:
        self.steps, self.done, self._seconds = state["steps"], state["done"], state["seconds"]
        for student, own in zip(self.students, state["students"], strict=True):
            student.restore(own)

    def save(self, student: Student, full: Path, compact: Path) -> None:
        offsets = self._vocabulary - torch.arange(len(self._vocabulary), device=self._vocabulary.device)
        tensors = student.head.checkpoint_tensors() | {"lm_head.weight": self._lm_head, "d2t": offsets}
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise RuntimeError("training diverged; lower train.learning_rate")
        save_full(full, student.config, tensors)
        save_compact(compact, student.config, tensors)

    def _train_on(
        self, host_tokens: np.ndarray, host_labelled: np.ndarray, rate: float, score: bool
    ) -> torch.Tensor:
        """Returns each head's loss at the first draft step."""
        target, unroll = self._target, self._settings.unroll
        tokens, labelled = (
            upload(host_tokens, target.device),
            upload(host_labelled, target.device, torch.int64),
        )
        tap_layers = self.students[0].config["eagle_aux_hidden_state_layer_ids"]
        hidden, taps = run_over(target, tokens, NativeGemm("bf16"), target.dtype, tap_layers)
        teacher = hidden.flatten(0, 1)[labelled] @ self._lm_head.T
        labels = torch.softmax(teacher.float() / _TEACHER_TEMPERATURE, dim=-1)
        embedded, first_losses = target.embedding.rows[tokens], []
        for student in self.students:
            with torch.autocast(target.device.type, torch.bfloat16, enabled=target.dtype == torch.bfloat16):
                # What the teacher says at position p, draft step j says at slot p - j - 1.
                logits = [
                    output.flatten(0, 1).index_select(0, labelled - step - 1) @ self._lm_head.T
                    for step, output in enumerate(student.head(taps, embedded, unroll))
                ]
                losses = [torch.nn.functional.cross_entropy(step_logits, labels) for step_logits in logits]
            if score:
                student.hits.append(
                    torch.stack([(z.argmax(1) == teacher.argmax(1)).float().mean() for z in logits])
                )
            weighted = torch.stack([_STEP_DECAY**step * loss for step, loss in enumerate(losses)])
            student.update(weighted.sum(), rate)
            first_losses.append(losses[0].detach().float())
        return torch.stack(first_losses)


def _batches(
    answers: Sequence[Request], batch_tokens: int, unroll: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Padded [rows, length] tokens, and the flat positions whose next token belongs to an answer."""
    waiting = sorted(answers, key=lambda answer: len(answer.prompt) + len(answer.output))
    batches = []
    while waiting:
        length = -(-(len(waiting[-1].prompt) + len(waiting[-1].output)) // 16) * 16
        rows = [waiting.pop() for _ in range(min(max(batch_tokens // length, 1), len(waiting)))]
        tokens, labelled = np.zeros((len(rows), length), np.int32), np.zeros((len(rows), length), bool)
        for index, answer in enumerate(rows):
            end = len(answer.prompt) + len(answer.output)
            tokens[index, :end] = answer.prompt + answer.output
            labelled[index, max(len(answer.prompt) - 1, unroll) : end - 1] = True
        if labelled.any():
            batches.append((tokens, np.flatnonzero(labelled)))
    return batches
