"""`train-draft` in the worker: the target answers the prompts, and heads learn from the answers."""

import random
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from servetune.runtime.base.errors import BadInput
from servetune.runtime.base.notices import Notice
from servetune.runtime.drafts.eagle3 import Eagle3
from servetune.runtime.engine.builder import EngineBuilder
from servetune.runtime.scheduling.request import Request, Sampling
from servetune.runtime.training.distillation import Distillation, TrainingSettings
from servetune.tuner.config.graph_lists import default_sizes
from servetune.tuner.config.schema import Config
from servetune.tuner.processes.services import TrainingService
from servetune.tuner.traffic.training import training_prompts
from servetune.tuner.trials.results.benchmarks import TrainedHead
from servetune.tuner.trials.trial import Progress
from servetune.tuner.worker.fit import check_fit
from servetune.tuner.worker.specs import (
    draft_spec,
    engine_spec,
    model_spec,
    open_source,
)

# Requests start together in waves. Topping a wave up would turn most steps into eager prefill steps.
_WAVE = {"cuda": 1024, "cpu": 32}


class Training(TrainingService):
    def __init__(self, report: Progress) -> None:
        self._report = report
        self._by_config: dict[str, _HeadTraining] = {}

    def prepare(self, config: Config) -> tuple[Notice, ...]:
        return self._of(config).notices

    def generate_answers(self, config: Config) -> dict[str, int]:
        answers = self._of(config).answers
        return {"answers": len(answers), "answer_tokens": sum(len(answer.output) for answer in answers)}

    def train(self, config: Config) -> list[TrainedHead]:
        return self._of(config).train()

    def expand_head(self, config: Config, folder: Path) -> None:
        head = EngineBuilder(model_spec(config)).drafter(draft_spec(config.draft))
        if not (isinstance(head, Eagle3) and head.config.compact):
            raise BadInput("draft: only a compact head needs exporting. Name one, such as draft=gqa.")
        head.export(folder)

    def _of(self, config: Config) -> "_HeadTraining":
        key = config.model_dump_json()
        if key not in self._by_config:
            self._by_config[key] = _HeadTraining(config, self._report)
        return self._by_config[key]


class _HeadTraining:
    def __init__(self, config: Config, report: Progress) -> None:
        source = open_source(config.model)
        self._config, self._source, self._report = config, source, report
        if config.parallel.tp > 1:
            raise BadInput("parallel.tp: `train-draft` runs on one rank. Use 1.")
        train, heads = config.train, source.config.num_attention_heads
        self._kv_heads = train.kv_heads or (source.config.num_key_value_heads,)
        if any(heads % count for count in self._kv_heads):
            choices = ", ".join(str(count) for count in range(1, heads + 1) if heads % count == 0)
            raise BadInput(f"train.kv_heads must divide the target's {heads} heads. Choose from {choices}.")
        self._prompts, notices = training_prompts(
            train.prompts, train.max_prompts, train.max_tokens, source, config.workload.chat_template
        )
        check_fit(config.changed({"draft.name": "none"}), [(config.placements[0], None)])
        self._builder = EngineBuilder(model_spec(config))
        self.notices = (*notices, *source.warnings())

    @cached_property
    def answers(self) -> list[Request]:
        """One greedy answer to each prompt, and sampled ones for the other `train.samples`."""
        train, rng = self._config.train, random.Random(self._config.seed)
        greedy, *sampled = (
            [
                Request(prompt, train.max_tokens, self._source.stop_tokens, rng.getrandbits(63))
                for prompt in self._prompts
            ]
            for _ in range(train.samples)
        )
        others = [request for sample in sampled for request in sample]
        self._serve(greedy, 0.0, done=0)
        if others:
            self._serve(others, train.temperature, done=len(greedy))
        return greedy + others

    def train(self) -> list[TrainedHead]:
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
        distillation = Distillation(self._builder.model, self._source.config, self.answers, settings)
        distillation.run(self._report)
        heads = []
        for kv_heads, student in zip(self._kv_heads, distillation.students, strict=True):
            full, compact = (self._config.out / f"head-kv{kv_heads}{end}" for end in ("", "-compact"))
            distillation.save(student, full, compact)
            heads.append(
                TrainedHead(
                    kv_heads=kv_heads,
                    parameters=sum(parameter.numel() for parameter in student.head.parameters()),
                    steps=distillation.steps,
                    training_top1_by_step=torch.stack(student.hits).mean(0).tolist(),
                    path=str(full),
                    compact_path=str(compact),
                )
            )
        return heads

    def _serve(self, requests: list[Request], temperature: float, done: int) -> None:
        """`done` counts the answers before these."""
        wave = min(_WAVE[self._config.device], len(requests))
        config = self._config.changed({"draft.name": "none"})
        spec = engine_spec(config, max(request.longest for request in requests), samples=temperature > 0)
        sizes = tuple(
            size for size in default_sizes(wave) if size == wave or size % 64 == 0 or size in (8, 32)
        )
        settings = replace(spec.settings, max_batch=wave, prefill_chunk=8192, graph_sizes=sizes, padding=True)
        engine, _ = self._builder.build(replace(spec, settings=settings))
        for start in range(0, len(requests), wave):
            for request in requests[start : start + wave]:
                request.sampling = Sampling(temperature)
                engine.submit(request)
            while not engine.idle:
                engine.step()
                self._report((done + start) / (len(self._prompts) * self._config.train.samples))
