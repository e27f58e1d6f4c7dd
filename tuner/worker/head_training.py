"""`train-draft` in the worker: the target answers the prompts, and heads learn from the answers."""

import random
import shutil
from dataclasses import replace
from pathlib import Path

import torch

from servetune.runtime.base.errors import BadInput
from servetune.runtime.drafts.eagle3 import Eagle3
from servetune.runtime.engine.builder import EngineBuilder
from servetune.runtime.engine.loop import Engine
from servetune.runtime.scheduling.request import Request, Sampling
from servetune.runtime.training.checkpoints import load_checkpoint, save_checkpoint
from servetune.runtime.training.distillation import Distillation, TrainingSettings
from servetune.tuner.base.files import write_rows
from servetune.tuner.base.identity import digest
from servetune.tuner.config.graph_lists import default_sizes
from servetune.tuner.config.schema import Config
from servetune.tuner.processes.services import TrainingService
from servetune.tuner.traffic.training import training_prompts, with_some_held_out
from servetune.tuner.trials.results.benchmarks import TrainedHead, TrainingStretch
from servetune.tuner.trials.trial import Loaded, Progress
from servetune.tuner.worker.fit import Outline, check_fit
from servetune.tuner.worker.specs import (
    draft_spec,
    engine_spec,
    model_spec,
    open_source,
)

# Requests start together in waves. Topping a wave up would turn most steps into eager prefill steps.
_WAVE = {"cuda": 1024, "cpu": 32}
_STATE_FILE, _HELD_OUT_FILE = "heads.pt", "held-out.jsonl"


class Training(TrainingService):
    def __init__(self, report: Progress) -> None:
        self._report = report
        self._by_config: dict[str, _HeadTraining] = {}

    def prepare(self, config: Config) -> Loaded:
        return self._of(config).loaded

    def open_folder(self, folder: Path) -> bool:
        was_there = folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        return was_there

    def write_held_out(self, config: Config, folder: Path) -> tuple[Path, int]:
        rows = [{"prompt_token_ids": prompt} for prompt in self._of(config).held_out]
        if rows:
            write_rows(folder / _HELD_OUT_FILE, rows)
        return folder / _HELD_OUT_FILE, len(rows)

    def generate_answers(self, config: Config, folder: Path) -> dict[str, int]:
        answers = self._of(config).answers(folder)
        return {"answers": len(answers), "answer_tokens": sum(len(answer.output) for answer in answers)}

    def train(self, config: Config, folder: Path) -> TrainingStretch:
        distillation = self._of(config).distillation(folder)
        first_step = distillation.steps
        if losses := distillation.run(self._report, config.train.checkpoint_s):
            save_checkpoint(folder / _STATE_FILE, distillation.state())
        return TrainingStretch(first_step, distillation.steps, min(distillation.done, 1), losses)

    def save_heads(self, config: Config, folder: Path) -> list[TrainedHead]:
        return self._of(config).save_heads(folder)

    def copy_out(
        self, config: Config, folder: Path, heads: list[TrainedHead]
    ) -> tuple[list[TrainedHead], list[Path]]:
        def copied(path: str) -> str:
            return str(shutil.copytree(path, config.out / Path(path).name))

        moves = [{"path": copied(head.path), "compact_path": copied(head.compact_path)} for head in heads]
        files = [Path(shutil.copy(file, config.out)) for file in folder.glob(_HELD_OUT_FILE)]
        return [head.model_copy(update=move) for head, move in zip(heads, moves, strict=True)], files

    def remove_folder(self, folder: Path) -> None:
        shutil.rmtree(folder)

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
        prompts, notices = training_prompts(
            train.prompts, train.max_prompts, train.max_tokens, source, config.workload.chat_template
        )
        self._prompts, self.held_out = with_some_held_out(prompts, train.holdout, config.seed)
        Outline(config)  # it refuses a head that could not be compared, before any training
        check_fit(config.changed({"draft.name": "none"}), [(config.placements[0], None)])
        self._builder = EngineBuilder(model_spec(config))
        self.loaded = Loaded(prompts_digest=digest(prompts), notes=(*notices, *source.warnings()))
        self._answers: list[Request] = []
        self._distillation: Distillation | None = None

    def answers(self, folder: Path) -> list[Request]:
        """One greedy answer to each prompt, and sampled ones for the other `train.samples`."""
        if self._answers:
            return self._answers
        train, rng = self._config.train, random.Random(self._config.seed)
        greedy, *sampled = (
            [
                Request(prompt, train.max_tokens, self._source.stop_tokens, rng.getrandbits(63))
                for prompt in self._prompts
            ]
            for _ in range(train.samples)
        )
        others = [request for sample in sampled for request in sample]
        self._serve(greedy, 0.0, 0, folder)
        if others:
            self._serve(others, train.temperature, len(greedy), folder)
        self._answers = greedy + others
        return self._answers

    def distillation(self, folder: Path) -> Distillation:
        if self._distillation:
            return self._distillation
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
        distillation = Distillation(self._builder.model, self._source.config, self.answers(folder), settings)
        if state := load_checkpoint(folder / _STATE_FILE):
            distillation.restore(state)
        self._distillation = distillation
        return distillation

    def save_heads(self, folder: Path) -> list[TrainedHead]:
        distillation = self.distillation(folder)
        heads = []
        for kv_heads, student in zip(self._kv_heads, distillation.students, strict=True):
            full, compact = (folder / f"head-kv{kv_heads}{end}" for end in ("", "-compact"))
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

    def _serve(self, requests: list[Request], temperature: float, done: int, folder: Path) -> None:
        """`done` counts the answers before these. Each wave is saved, and not served if it is there."""
        wave, start, engine = min(_WAVE[self._config.device], len(requests)), 0, None
        while start < len(requests):
            file = folder / f"answers-{done + start}.pt"
            if (outputs := load_checkpoint(file)) is None:
                engine, own = (
                    engine or self._engine_for(requests, wave, temperature),
                    requests[start : start + wave],
                )
                for request in own:
                    request.sampling = Sampling(temperature)
                    engine.submit(request)
                while not engine.idle:
                    engine.step()
                    self._report((done + start) / (len(self._prompts) * self._config.train.samples))
                save_checkpoint(file, outputs := [request.output for request in own])
            for request, output in zip(requests[start:], outputs, strict=False):
                request.output = output
            start += len(outputs)

    def _engine_for(self, requests: list[Request], wave: int, temperature: float) -> Engine:
        config = self._config.changed({"draft.name": "none"})
        spec = engine_spec(config, max(request.longest for request in requests), samples=temperature > 0)
        sizes = tuple(
            size for size in default_sizes(wave) if size == wave or size % 64 == 0 or size in (8, 32)
        )
        settings = replace(spec.settings, max_batch=wave, prefill_chunk=8192, graph_sizes=sizes, padding=True)
        return self._builder.build(replace(spec, settings=settings))[0]
