"""What every measuring command shares: warm backends, a folder, a store and an MLflow run."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter

from servetune.dashboards.formats.files import report_files
from servetune.dashboards.formats.terminal import summary
from servetune.kernels.gemm.tiles import Tiles
from servetune.kernels.shapes.gemm import Shape
from servetune.runtime.base.errors import BadInput
from servetune.runtime.base.notices import Notice, RunWarning
from servetune.tuner.analysis.gates import fixed_gates
from servetune.tuner.analysis.metrics import derive
from servetune.tuner.backends.base import Backend
from servetune.tuner.backends.pool import AnyBackend, Pool
from servetune.tuner.base.console import progress_bar, results, say
from servetune.tuner.base.files import write_all, write_json
from servetune.tuner.config.given import GivenConfig
from servetune.tuner.config.schema import Config
from servetune.tuner.jobs.given_tiles import GivenTiles, table_of
from servetune.tuner.jobs.run_labels import run_params
from servetune.tuner.jobs.run_outcome import show_gates, show_outcome
from servetune.tuner.jobs.saved_config import RUN_CONFIG, save_config
from servetune.tuner.stores.database import Database
from servetune.tuner.stores.results import write_result
from servetune.tuner.stores.series import add_to_its_series
from servetune.tuner.stores.steps import StudyStep
from servetune.tuner.stores.studies import StudyRecord
from servetune.tuner.stores.timings import Timings
from servetune.tuner.tracking.runs import TrackedRun
from servetune.tuner.trials.failure import Failure, succeeded
from servetune.tuner.trials.findings import Gate
from servetune.tuner.trials.measurement import Environment, Measurement
from servetune.tuner.trials.results.base import RESULT_FORMAT, EnvironmentLabels, Result, ResultHeader, now
from servetune.tuner.trials.results.tuning import TuneResult
from servetune.tuner.trials.trial import Loaded, Progress, SharedServer, Trial

_LONGEST_TAG = 5000
_MEASUREMENT = TypeAdapter(Measurement)

_Value = TypeVar("_Value")
GatesOf = Callable[[Trial, Measurement], Sequence[Gate]]
Measuring = Callable[[Backend, Trial, Progress], Measurement | Failure]


def own_limits(trial: Trial, run: Measurement) -> list[Gate]:
    return fixed_gates(trial.config.gates, derive(run))


def no_gates(trial: Trial, run: Measurement) -> list[Gate]:
    """For a run that only serves as a yardstick."""
    return []


def turns(sides: int, rounds: int) -> Iterator[tuple[int, int]]:
    """The round and side of each run. Every other round goes backwards, so that drift favours none."""
    return ((lap, side) for lap in range(rounds) for side in sorted(range(sides), reverse=lap % 2 == 1))


@dataclass
class Job(Generic[AnyBackend]):
    command: str
    given: GivenConfig
    config: Config
    pool: Pool[AnyBackend]
    environment: Environment  # of the backend that it started on
    labels: EnvironmentLabels
    loaded: Loaded
    database: Database
    tracked: TrackedRun
    study: StudyRecord | None = None  # of a command that can be resumed
    given_tiles: GivenTiles = field(default_factory=GivenTiles)
    notes: list[str] = field(default_factory=list)
    warnings: list[RunWarning] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)
    measuring: dict[str, Measuring] = field(default_factory=dict)  # by stage, in place of a single run

    @property
    def backend(self) -> AnyBackend:
        return self.pool.backends[0]

    @property
    def default(self) -> Trial:
        """The config as the user gave it."""
        return Trial(self.config, self.given_tiles.tiles)

    def timings(self, config: Config) -> Timings:
        study = self.study.id if self.study else None
        return Timings(self.database, self.environment, config.gemm.activations, study)

    def budget_spent(self) -> float:
        """The share of search.timeout_s that has passed."""
        limit = self.config.search.timeout_s
        return (time.monotonic() - self.started) / limit if limit else 0.0

    def note(self, *notices: Notice) -> None:
        """Tells the user now, and keeps it in the result. A warning is also a tag in MLflow."""
        for notice in notices:
            text = notice if isinstance(notice, str) else notice.text
            if text in self.notes:
                continue
            self.notes.append(text)
            if isinstance(notice, str):
                say(text, "yellow")
                continue
            say(f"Warning ({notice.code}): {text}", "bold yellow")
            self.warnings.append(notice)
            alike = (warning.text for warning in self.warnings if warning.code == notice.code)
            self.tracked.tag(f"warning.{notice.code}", " ".join(alike)[:_LONGEST_TAG])

    def warn(self, code: str, text: str) -> None:
        self.note(RunWarning(code, text))

    def relabel(self, **labels: object) -> None:
        self.labels = self.labels.model_copy(update=labels)

    def keep_notes_and_versions(self, measurement: Measurement) -> None:
        """A server tells its version only once it runs."""
        self.relabel(versions=self.labels.versions | measurement.environment.versions)
        self.note(*measurement.notes)

    def run_trial(
        self,
        name: str,
        stage: str,
        trial: Trial,
        progress: Progress,
        backend: AnyBackend | None = None,
        give_up_after_s: float = math.inf,
        keep: Callable[[Measurement | Failure], object] = lambda _: None,
        gates_of: GatesOf = own_limits,
    ) -> Measurement | Failure:
        """Measures a trial as a child run. What `keep` stores is stored in one write with that run."""

        def measure(on: AnyBackend) -> Measurement | Failure:
            try:
                (on.load_alone if self.study else on.load_once)(trial.loaded_config)
            except BadInput as refusal:  # the user's own config was loaded before the job began
                return Failure(str(refusal))
            starts = on.starts
            try:
                if stage in self.measuring:
                    return self.measuring[stage](on, trial, progress)
                return on.measure(trial, progress, give_up_after_s)
            finally:
                if self.study:
                    self.study.count_starts(on.starts - starts)

        child = self.tracked.child(name, stage)
        outcome = measure(backend) if backend else self.pool.on_one(measure)
        child.log(params=run_params(trial.config) | {"tuned_shapes": len(trial.tiles)})
        if isinstance(outcome, Failure):
            child.fail(outcome.reason, outcome.pruned)
        else:
            self.keep_notes_and_versions(outcome)
            child.tag("environment.backend", outcome.environment.backend)
            child.log(metrics=derive(outcome))
        with child.ending():
            keep(outcome)
        # Judging may take a control run, so the measurement is stored first.
        gates = [] if isinstance(outcome, Failure) else gates_of(trial, outcome)
        if gates:
            show_gates(child, gates)
            child.amend()
        return outcome

    def once(
        self,
        step: StudyStep,
        kind: TypeAdapter[_Value],
        work: Callable[[Callable[[Any], None]], _Value | Failure],
    ) -> _Value | Failure:
        """What the study holds for `step`, or else what `work` gives, which must pass it to its argument.

        A study cannot go on without this, so one fault earns a second attempt, and no failure is stored.
        """
        study = self.study
        stored = study.get(step, kind) if study else None
        if stored is not None:
            return stored

        def keep(outcome: _Value | Failure) -> None:
            if study and not isinstance(outcome, Failure):
                study.put(step, kind, outcome)

        outcome = work(keep)
        if study and isinstance(outcome, Failure):
            say(f"Trying again after a fault: {outcome.reason}", "yellow")
            return work(keep)
        return outcome

    def measure_once(
        self,
        step: StudyStep,
        name: str,
        trial: Trial,
        progress: Progress,
        backend: AnyBackend | None = None,
        gates_of: GatesOf = own_limits,
    ) -> Measurement | Failure:
        return self.once(
            step,
            _MEASUREMENT,
            lambda keep: self.run_trial(
                name, step.kind, trial, progress, backend, keep=keep, gates_of=gates_of
            ),
        )

    def measure_in_turns(
        self, sides: Sequence[tuple[str, Trial]], repeats: int, stage: str, starts: int | None = None
    ) -> list[list[Measurement] | Failure]:
        """Each side's runs. In a study, a side that fails drops out.

        With `starts`, each side's server is started that often, and the repeats are shared out among those.
        """
        per_turn = math.ceil(repeats / starts) if starts else 1
        laps = starts or repeats
        order = [
            (lap * per_turn + n, index) for lap, index in turns(len(sides), laps) for n in range(per_turn)
        ]
        runs: list[list[Measurement]] = [[] for _ in sides]
        failures: dict[int, Failure] = {}
        trials = tuple(trial for _, trial in sides)
        with progress_bar(" against ".join(name for name, _ in sides)) as progress:

            def report(fraction: float) -> None:
                progress((sum(map(len, runs)) + fraction) / len(order))

            for repeat, index in order:
                if index in failures:
                    continue
                (name, trial), step = sides[index], StudyStep(stage, trials, (repeat, index))
                if starts:
                    trial = replace(trial, server=SharedServer(trial.config, start=repeat // per_turn))
                else:  # the interval over starts takes its runs as unpaired, so those meet the same arrivals
                    trial = replace(trial, repeat=repeat)
                outcome = self.measure_once(step, f"{stage} {repeat}: {name}", trial, report)
                if isinstance(outcome, Failure) and self.study:
                    self.warn("run_failed", f"{name} is left out, since its {stage} run {outcome}.")
                    failures[index] = outcome
                else:
                    runs[index].append(succeeded(outcome, f"Repeat {repeat} of {name}"))
        return [failures.get(index, measured) for index, measured in enumerate(runs)]

    def write_tiles(self, tiles: Tiles, tuned_here: Collection[Shape], name: str = "tiles.json") -> Path:
        """`name` is in the run's folder, unless it is a whole path."""
        foreign = {
            shape: origin for shape, origin in self.given_tiles.foreign.items() if shape not in tuned_here
        }
        table = table_of(tiles, self.config.gemm.activations, self.environment, foreign)
        return write_json(self.config.out / name, table.plain())

    def header(self) -> ResultHeader:
        return ResultHeader(
            format=RESULT_FORMAT,
            command=self.command,
            config=self.config,
            environment=self.labels,
            stored_as=self.loaded.stored_as,
            model_type=self.loaded.model_type,
            notes=self.notes,
            warnings=self.warnings,
            mlflow_run_id=self.tracked.id,
            finished_at=now(),
        )

    def conclude(self, result: Result, files: Sequence[Path] = (), saves_config: bool = True) -> None:
        """Writes the reports, and result.json last of the run's files. Then it prints the summary."""
        out = self.config.out
        if saves_config:
            files = [*files, save_config(out, RUN_CONFIG, self.config, self.given)]
            result = result.model_copy(update={"config_file": RUN_CONFIG})
        written = [*files, *write_all(out, report_files(result, out)), write_result(out, result)]
        if self.config.tracking.series and not (isinstance(result, TuneResult) and result.interrupted):
            add_to_its_series(self.database, result)
        show_outcome(self.tracked, result)
        for artifact in written:
            self.tracked.attach(artifact)
        results.print(summary(result, out))
