"""What ties a sweep's jobs together: one MLflow parent, sweep.json and a report."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from servetune.dashboards.formats.files import sweep_report_files
from servetune.dashboards.formats.terminal import sweep_summary
from servetune.tuner.base.console import results
from servetune.tuner.base.files import check_writable, write_all
from servetune.tuner.cli.exit_codes import BAD_INPUT, FAILED
from servetune.tuner.config.given import GivenConfig
from servetune.tuner.config.schema import Config
from servetune.tuner.stores.database import Database
from servetune.tuner.stores.results import RESULT_FILE, read_sweep, write_sweep
from servetune.tuner.tracking.mlflow_server import TrackingServer
from servetune.tuner.tracking.outbox import Outbox
from servetune.tuner.tracking.runs import TrackedRun, tracked_run
from servetune.tuner.trials.results.base import now
from servetune.tuner.trials.results.sweep import SWEEP_FORMAT, SweepJob, SweepResult


@dataclass(frozen=True)
class Sweep:
    command: str
    config: Config  # of one job, with the sweep's own folder as `out`
    tracked: TrackedRun

    def conclude(self, jobs: Sequence[tuple[str, int | None]]) -> None:
        """`jobs` holds each one's label and exit code, which is None if it never ran."""
        listed = [
            SweepJob(folder=str(n), label=label, exit_code=code) for n, (label, code) in enumerate(jobs)
        ]
        if failed := [job.folder for job in listed if job.exit_code in (FAILED, BAD_INPUT)]:
            self.tracked.fail(f"these jobs failed: {', '.join(failed)}")
        if any(self.config.out.glob(f"*/{RESULT_FILE}")):
            self._report(listed)

    def _report(self, jobs: list[SweepJob]) -> None:
        out = self.config.out
        listing = SweepResult(
            format=SWEEP_FORMAT,
            command=self.command,
            jobs=jobs,
            mlflow_run_id=self.tracked.id,
            finished_at=now(),
        )
        self.tracked.attach(write_sweep(out, listing))
        sweep = read_sweep(out, "out", self.config)
        for file in write_all(out, sweep_report_files(sweep, out)):
            self.tracked.attach(file, None if file.parent == out else file.parent.name)
        results.print(sweep_summary(sweep, out))


@contextmanager
def open_sweep(command: str, given: GivenConfig, swept: Sequence[str]) -> Iterator[Sweep]:
    """`given` is one job's, with the sweep's own folder as `out`."""
    config = given.provisional
    check_writable("home", config.home)
    config.home.mkdir(parents=True, exist_ok=True)
    server = TrackingServer(config.home, given.as_given("tracking.uri"), config.tracking.experiment)
    name = f"sweep of {command} over {', '.join(swept)}" if swept else f"sweep of {command}"
    tags = {"command": command, "stage": "sweep", "out": str(config.out)}
    with (
        closing(Database(config.home, given.as_given("search.storage"))) as database,
        tracked_run(Outbox(database, server), name, tags, {}) as tracked,
    ):
        yield Sweep(command, config, tracked)
