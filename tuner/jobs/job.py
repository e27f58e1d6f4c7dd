"""What every measuring command shares: warm backends, a folder, a store and an MLflow run."""

import json
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter

from servetune.dashboards.report import report_files
from servetune.kernels.gemm.tiles import Shape
from servetune.tuner.analysis.metrics import Metrics, derive
from servetune.tuner.backends.base import Loaded, Progress
from servetune.tuner.backends.pool import AnyBackend, Pool
from servetune.tuner.base.console import progress_bar, say
from servetune.tuner.config.schema import Config
from servetune.tuner.jobs import run_folder
from servetune.tuner.jobs.given_tiles import GivenTiles, Origin, TileTable
from servetune.tuner.jobs.run_labels import run_params
from servetune.tuner.search.serving.contest import turns
from servetune.tuner.search.serving.space import Knobs
from servetune.tuner.stores.database import Database
from servetune.tuner.stores.studies import Ledger
from servetune.tuner.stores.timings import Timings
from servetune.tuner.tracking.runs import TrackedRun
from servetune.tuner.traffic.workloads import digest
from servetune.tuner.trials.trial import Environment, Failure, Measurement, RunFailed, Tiles, Trial

_MEASUREMENT = TypeAdapter(Measurement)

_Value = TypeVar("_Value")


def succeeded(outcome: _Value | Failure, what: str) -> _Value:
    if isinstance(outcome, Failure):
        raise RunFailed(f"{what} failed: {outcome.reason}")
    return outcome


@dataclass
class Job(Generic[AnyBackend]):
    command: str
    config: Config
    pool: Pool[AnyBackend]
    environment: Environment
    labels: dict[str, Any]  # the environment as it is reported
    loaded: Loaded
    database: Database
    tracked: TrackedRun
    ledger: Ledger | None = None  # of a command that can be resumed
    given: GivenTiles = field(default_factory=GivenTiles)
    notes: list[str] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)

    @property
    def backend(self) -> AnyBackend:
        return self.pool.backends[0]

    @property
    def default(self) -> Trial:
        """The config as the user gave it."""
        return Trial(self.config, self.given.tiles)

    def timings(self, config: Config) -> Timings:
        here = Origin.of(self.environment, config.gemm.activations)
        return Timings(self.database, here, self.ledger.study if self.ledger else None)

    def budget_spent(self) -> float:
        """The share of search.timeout_s that has passed."""
        limit = self.config.search.timeout_s
        return (time.monotonic() - self.started) / limit if limit else 0.0

    def note(self, message: str) -> None:
        """Tells the user now, and keeps it in the result."""
        if message not in self.notes:
            say(message, "yellow")
            self.notes.append(message)

    def heed(self, measurement: Measurement) -> None:
        """A server tells its version only once it runs."""
        self.labels["versions"] |= measurement.environment.versions
        for note in measurement.notes:
            self.note(note)

    def run_trial(
        self,
        name: str,
        stage: str,
        trial: Trial,
        progress: Progress,
        backend: AnyBackend | None = None,
        give_up_after_s: float = math.inf,
        keep: Callable[[Measurement | Failure], object] = lambda _: None,
    ) -> Measurement | Failure:
        """Measures a trial as a child run. What `keep` stores is stored in one write with that run."""

        def measure(on: AnyBackend) -> Measurement | Failure:
            return on.measure(trial, progress, give_up_after_s)

        child = self.tracked.child(name, stage)
        outcome = measure(backend) if backend else self.pool.on_one(measure)
        child.log(params=run_params(trial.config) | {"tuned_shapes": len(trial.tiles)})
        if isinstance(outcome, Failure):
            child.fail(outcome.reason, outcome.pruned)
        else:
            self.heed(outcome)
            child.tag("environment.backend", outcome.environment.backend)
            child.log(metrics=derive(outcome))
        with child.ending():
            keep(outcome)
        return outcome

    def once(
        self, key: str, kind: TypeAdapter[_Value], work: Callable[[Callable[[Any], None]], _Value | Failure]
    ) -> _Value | Failure:
        """What the study holds under `key`, or else what `work` gives, which must pass it to its argument.

        A study cannot go on without this, so one fault earns a second attempt, and no failure is stored.
        """
        ledger = self.ledger
        if ledger and (stored := ledger.get(key, kind)) is not None:
            return stored

        def keep(outcome: _Value | Failure) -> None:
            if ledger and not isinstance(outcome, Failure):
                ledger.put(key, kind, outcome)

        outcome = work(keep)
        if ledger and isinstance(outcome, Failure):
            say(f"Trying again after a fault: {outcome.reason}", "yellow")
            return work(keep)
        return outcome

    def measure_once(
        self,
        key: str,
        name: str,
        stage: str,
        trial: Trial,
        progress: Progress,
        backend: AnyBackend | None = None,
    ) -> Measurement | Failure:
        return self.once(
            key, _MEASUREMENT, lambda keep: self.run_trial(name, stage, trial, progress, backend, keep=keep)
        )

    def measure_in_turns(
        self, sides: Sequence[tuple[str, Trial]], repeats: int, stage: str
    ) -> list[list[Measurement] | Failure]:
        """Each side's runs. In a study, a side that fails drops out."""
        runs: list[list[Measurement]] = [[] for _ in sides]
        failures: dict[int, Failure] = {}
        lineup = digest([f"{Knobs.of(trial.config)} {trial.tiles}" for _, trial in sides])
        with progress_bar(" against ".join(name for name, _ in sides)) as progress:

            def report(fraction: float) -> None:
                progress((sum(map(len, runs)) + fraction) / (repeats * len(sides)))

            for repeat, index in (turn for turn in turns(len(sides), repeats) if turn[1] not in failures):
                (name, trial), key = sides[index], f"{stage}/{lineup}/{repeat}/{index}"
                outcome = self.measure_once(key, f"{stage} {repeat}: {name}", stage, trial, report)
                if isinstance(outcome, Failure) and self.ledger:
                    self.note(f"{name} is left out, since its {stage} run {outcome}.")
                    failures[index] = outcome
                else:
                    runs[index].append(succeeded(outcome, f"Repeat {repeat} of {name}"))
        return [failures.get(index, measured) for index, measured in enumerate(runs)]

    def write_tiles(self, tiles: Tiles, tuned_here: Collection[Shape], name: str = "tiles.json") -> Path:
        foreign = {shape: origin for shape, origin in self.given.foreign.items() if shape not in tuned_here}
        table = TileTable.holding(tiles, self.timings(self.config).here, foreign)
        content = table.model_dump(mode="json", exclude_defaults=True)
        return run_folder.write_json(self.config.out / name, content)

    def save(self, metrics: Metrics, sections: Mapping[str, Any], files: list[Path]) -> dict[str, Any]:
        """Writes result.json, last of the run's files, and returns it as stored."""
        result = {
            "format": run_folder.RESULT_FORMAT,
            "command": self.command,
            "config": self.config.plain(),
            "environment": self.labels,
            "stored_as": self.loaded.stored_as,
            "model_type": self.loaded.model_type,
            "gates": [],
            "metrics": metrics,
            **sections,
            "notes": self.notes,
            "mlflow_run_id": self.tracked.id,
        }
        result = json.loads(json.dumps(result))
        reports = run_folder.write_all(self.config.out, report_files(result, self.config.out))
        file = run_folder.write_json(self.config.out / run_folder.RESULT_FILE, result)
        self.tracked.log(metrics=metrics)
        for artifact in (*files, *reports, file):
            self.tracked.attach(artifact)
        return result
