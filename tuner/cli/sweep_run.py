"""What ties a sweep's jobs together: one MLflow parent, sweep.json and a report."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from servetune.dashboards.report import sweep_report_files
from servetune.tuner.config.schema import Config
from servetune.tuner.jobs import run_folder
from servetune.tuner.stores.database import Database
from servetune.tuner.tracking.mlflow_server import TrackingServer
from servetune.tuner.tracking.runs import Outbox, TrackedRun, tracked_run


@dataclass(frozen=True)
class Sweep:
    command: str
    out: Path
    tracked: TrackedRun

    def conclude(self, jobs: Sequence[tuple[str, int]]) -> None:
        """`jobs` holds each one's label and exit code."""
        listed = [
            {"folder": str(n), "label": label, "exit_code": code} for n, (label, code) in enumerate(jobs)
        ]
        if failed := [job["folder"] for job in listed if job["exit_code"] in (1, 2)]:
            self.tracked.fail(f"these jobs failed: {', '.join(map(str, failed))}")
        if any(self.out.glob(f"*/{run_folder.RESULT_FILE}")):
            sweep = {"format": run_folder.SWEEP_FORMAT, "command": self.command, "jobs": listed}
            file = run_folder.write_json(self.out / run_folder.SWEEP_FILE, sweep)
            reports = sweep_report_files(run_folder.read_sweep(self.out, "out"), self.out)
            for artifact in (file, *run_folder.write_all(self.out, reports)):
                self.tracked.attach(artifact)


@contextmanager
def open_sweep(
    command: str, config: Config, given: Mapping[str, Any], swept: Sequence[str]
) -> Iterator[Sweep]:
    """`config` is one job's, with the sweep's own folder as `out`."""
    run_folder.check_writable("home", config.home)
    config.home.mkdir(parents=True, exist_ok=True)
    server = TrackingServer(config.home, given["tracking"]["uri"], config.tracking.experiment)
    name = f"sweep of {command}{' over ' * bool(swept)}{', '.join(swept)}"
    tags = {"command": command, "stage": "sweep", "out": str(config.out)}
    with (
        closing(Database(config.home, given["search"]["storage"])) as database,
        tracked_run(Outbox(database, server), name, tags, {}) as tracked,
    ):
        yield Sweep(command, config.out, tracked)
