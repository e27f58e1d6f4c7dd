"""`train-draft` in the worker: the target answers the prompts, and heads learn from the answers."""

import random
from dataclasses import replace
from typing import Any

import torch

from servetune.runtime.base.errors import BadInput
from servetune.runtime.models.source import ModelSource
from servetune.runtime.scheduling.request import Request
from servetune.runtime.training.distillation import Distillation, TrainingSettings
from servetune.tuner.config.graph_lists import default_sizes
from servetune.tuner.config.schema import Config
from servetune.tuner.processes.loop import Report
from servetune.tuner.traffic.bundled import gsm8k_training_prompts
from servetune.tuner.traffic.files import read_traffic
from servetune.tuner.traffic.workloads import check_fits, token_ids
from servetune.tuner.trials.trial import Trial
from servetune.tuner.worker.fit import check_fit
from servetune.tuner.worker.specs import Engines, decoding_role

# Requests start together in waves. Topping a wave up would turn most steps into eager prefill steps.
_WAVE = {"cuda": 1024, "cpu": 32}


class HeadTraining:
    def __init__(self, config: Config, source: ModelSource, report: Report) -> None:
        self._config, self._source, self._report = config, source, report
        if config.parallel.tp > 1:
            raise BadInput("parallel.tp: `train-draft` runs on one rank. Use 1.")
        train, heads = config.train, source.config.num_attention_heads
        self._kv_heads = train.kv_heads or (source.config.num_key_value_heads,)
        if any(heads % count for count in self._kv_heads):
            choices = ", ".join(str(count) for count in range(1, heads + 1) if heads % count == 0)
            raise BadInput(f"train.kv_heads must divide the target's {heads} heads. Choose from {choices}.")
        file = train.prompts and read_traffic(train.prompts, "train.prompts", with_times=False)
        prompts = file.prompts if file else gsm8k_training_prompts()
        self._prompts = []
        for prompt in prompts[: train.max_prompts]:
            self._prompts.append(token_ids(prompt, config.workload, source))
            check_fits(prompt.origin, len(self._prompts[-1]), train.max_tokens, source, "train.max_tokens")
        check_fit(config.changed({"draft.name": "none"}), source, [(config.seats[0], None)])
        self._engines = Engines(config, source)
        self._answers: list[Request] = []

    def generate_answers(self) -> dict[str, int]:
        """One greedy answer to each prompt, and sampled ones for the other `train.samples`."""
        train, rng = self._config.train, random.Random(self._config.seed)
        greedy, *sampled = (
            [
                Request(prompt, train.max_tokens, self._source.stop_tokens, rng.getrandbits(63))
                for prompt in self._prompts
            ]
            for _ in range(train.samples)
        )
        self._serve(greedy, 0.0)
        if sampled:
            self._serve([request for sample in sampled for request in sample], train.temperature)
        return {"answers": len(self._answers), "answer_tokens": sum(len(a.output) for a in self._answers)}

    def train(self) -> list[dict[str, Any]]:
        train = self._config.train
        settings = TrainingSettings(
            self._kv_heads,
            train.vocab_size,
            train.unroll,
            train.epochs,
            train.batch_tokens,
            train.learning_rate,
            train.timeout_s,
            self._config.seed,
        )
        distillation = Distillation(self._engines.model, self._source.config, self._answers, settings)
        distillation.run(self._report)
        heads = []
        for kv_heads, student in zip(self._kv_heads, distillation.students, strict=True):
            full, compact = (self._config.out / f"head-kv{kv_heads}{end}" for end in ("", "-compact"))
            distillation.save(student, full, compact)
            heads.append(
                {
                    "kv_heads": kv_heads,
                    "parameters": sum(parameter.numel() for parameter in student.head.parameters()),
                    "steps": distillation.steps,
                    "training_top1_by_step": torch.stack(student.hits).mean(0).tolist(),
                    "path": str(full),
                    "compact_path": str(compact),
                }
            )
        return heads

    def _serve(self, requests: list[Request], temperature: float) -> None:
        wave = min(_WAVE[self._config.device], len(requests))
        changes = {"draft.name": "none", "workload.temperature": temperature, "workload.top_p": 1.0}
        config = self._config.changed(changes)
        role = decoding_role(config, max(request.longest for request in requests))
        sizes = tuple(
            size for size in default_sizes(wave) if size == wave or size % 64 == 0 or size in (8, 32)
        )
        settings = replace(role.settings, max_batch=wave, prefill_chunk=8192, graph_sizes=sizes, padding=True)
        engine, _ = self._engines.build(Trial(config), replace(role, settings=settings))
        for start in range(0, len(requests), wave):
            for request in requests[start : start + wave]:
                engine.submit(request)
            while not engine.idle:
                engine.step()
                self._report(len(self._answers) / (len(self._prompts) * self._config.train.samples))
            self._answers += requests[start : start + wave]
