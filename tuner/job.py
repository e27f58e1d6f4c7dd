"""What every measuring command shares: checked input, a warm backend, a folder and an MLflow run."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from servetune.tuner import auto, run_folder
from servetune.tuner.backends.base import Loaded, Progress
from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.config import Config
from servetune.tuner.console import progress_bar, say
from servetune.tuner.exports.native import TILES_FILE
from servetune.tuner.metrics import Metrics, derive
from servetune.tuner.studies import StudyStore
from servetune.tuner.tile_table import TileSource, TileTable
from servetune.tuner.tracking import TrackedRun, tracked_run
from servetune.tuner.trial import Environment, Failure, Measurement, RunFailed, Tiles, Trial
from servetune.tuner.worker.process import Worker

CPU_LABEL = "These are CPU figures. They do not carry over to a GPU."

_Value = TypeVar("_Value")


def succeeded(outcome: _Value | Failure, what: str) -> _Value:
    if isinstance(outcome, Failure):
        raise RunFailed(f"{what} failed: {outcome.reason}")
    return outcome


@dataclass
class Job:
    command: str
    config: Config
    backend: BuiltinBackend
    environment: Environment
    loaded: Loaded
    given_tiles: Tiles
    tracked: TrackedRun
    notes: list[str]
    started: float = field(default_factory=time.monotonic)

    @property
    def default(self) -> Trial:
        """The config as the user gave it."""
        return Trial(self.config, self.given_tiles)

    @cached_property
    def studies(self) -> StudyStore:
        return StudyStore(self.config.home)

    def budget_spent(self) -> float:
        """The share of search.timeout_s that has passed."""
        limit = self.config.search.timeout_s
        return (time.monotonic() - self.started) / limit if limit else 0.0

    def note(self, message: str) -> None:
        """Tells the user now, and keeps it in the result."""
        say(message, "yellow")
        self.notes.append(message)

    def run_trial(self, name: str, stage: str, trial: Trial, progress: Progress) -> Measurement | Failure:
        """Measures a trial as a child run."""
        with self.tracked.child(name, stage) as child:
            child.log(params=trial.config.plain() | {"tuned_shapes": len(trial.tiles)})
            outcome = self.backend.measure(trial, progress)
            if isinstance(outcome, Failure):
                child.fail(outcome.reason)
            else:
                child.log(metrics=derive(outcome))
        return outcome

    def measure_in_turns(
        self, sides: Sequence[tuple[str, Trial]], repeats: int, stage: str
    ) -> list[list[Measurement]]:
        """Each side's runs. Every other round goes backwards, so that drift favours none."""
        runs: list[list[Measurement]] = [[] for _ in sides]
        with progress_bar(" against ".join(name for name, _ in sides)) as progress:

            def report(fraction: float) -> None:
                progress((sum(map(len, runs)) + fraction) / (repeats * len(sides)))

            for repeat in range(repeats):
                for index in sorted(range(len(sides)), reverse=repeat % 2 == 1):
                    name, trial = sides[index]
                    outcome = self.run_trial(f"{stage} {repeat}: {name}", stage, trial, report)
                    runs[index].append(succeeded(outcome, f"Repeat {repeat} of {name}"))
        return runs

    def write_tiles(self, tiles: Tiles) -> Path:
        table = TileTable.of(tiles, self.config.gemm.activations, self.environment)
        return run_folder.write_json(self.config.out / TILES_FILE, table.model_dump(mode="json"))

    def save(self, metrics: Metrics, sections: Mapping[str, Any], files: list[Path]) -> dict[str, Any]:
        """Writes result.json, last of the run's files, and returns it as stored."""
        result = {
            "format": run_folder.RESULT_FORMAT,
            "command": self.command,
            "config": self.config.plain(),
            "environment": _labelled(self.environment, self.config, self.command),
            "gates": [],
            "metrics": metrics,
            **sections,
            "notes": self.notes,
            "mlflow_run_id": self.tracked.id,
        }
        file = run_folder.write_json(self.config.out / "result.json", result)
        self.tracked.log(metrics=metrics)
        for artifact in (*files, file):
            self.tracked.attach(artifact)
        return json.loads(file.read_bytes())


def _labelled(environment: Environment, config: Config, command: str) -> dict[str, Any]:
    random_weights = config.model.random_weights or command == "bench gemm"
    labels = {"timings": "measured", "weights": "random" if random_weights else "real"}
    if config.fault != "none":
        labels["fault"] = config.fault
    return asdict(environment) | labels | ({} if environment.gpu else {"caveat": CPU_LABEL})


@contextmanager
def warm_backend(
    given: Mapping[str, Any], with_model: bool = True
) -> Iterator[tuple[BuiltinBackend, Config, Environment]]:
    """A worker on its device, and the config as that device and the model's checkpoint settle it."""
    config = auto.settle(given)
    run_folder.check_writable("home", config.home)
    run_folder.check_unused(config.out)
    worker = Worker(config.home / "cache" / "triton")
    try:
        backend = BuiltinBackend(worker, config.worker.timeout_s)
        environment = backend.claim_device(given["device"])
        stored_mxfp8 = with_model and backend.open_model(config.model)
        if with_model:
            say(f"Loading {config.model.path} on {environment.device}")
        yield backend, auto.settle(given, environment.device_type, stored_mxfp8), environment
    finally:
        worker.stop()


@contextmanager
def open_job(
    command: str,
    given: Mapping[str, Any],
    prepare: Callable[[BuiltinBackend, Config], Loaded],
    with_model: bool = True,
) -> Iterator[Job]:
    """Nothing is written to `out` or to MLflow until `prepare` has found the rest of the input good."""
    tile_source = TileSource(auto.settle(given).gemm)
    with warm_backend(given, with_model) as (backend, config, environment):
        loaded = prepare(backend, config)
        tiles, notes = tile_source.usable(loaded.mxfp8_weights, environment)
        if config.gemm.backend != given["gemm"]["backend"]:
            notes.append(f"{auto.BACKEND_VARIABLE} sets gemm.backend to {config.gemm.backend}.")
        if config.fault != "none":
            notes.append(f"fault={config.fault} is injected. These figures show a deliberate defect.")

        for folder in (config.home, config.out):
            folder.mkdir(parents=True, exist_ok=True)
        name = f"{command} {Path(config.model.path).name}" if with_model else command
        tags = {"command": command, "environment": _labelled(environment, config, command)}
        with tracked_run(config.home, name, tags) as tracked:
            tracked.log(params=config.plain())
            job = Job(command, config, backend, environment, loaded, tiles, tracked, notes=[])
            for note in notes:
                job.note(note)
            yield job
