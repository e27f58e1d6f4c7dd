"""The jobs in a sweep's folder: which have finished, which run again, and who may go on there."""

import json
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.console import say
from servetune.tuner.base.files import absolute
from servetune.tuner.cli.exit_codes import DONE, FAILED, GATE_FAILED, INTERRUPTED, exit_code_of
from servetune.tuner.jobs import run_folder
from servetune.tuner.jobs.folder_lock import FolderInUse, holding, is_held
from servetune.tuner.stores.results import RESULT_FILE
from servetune.tuner.stores.sweep_progress import JobState, SweepPlan, SweepProgress

FINISHED = (DONE, GATE_FAILED)
_POLL_S = 0.5


@dataclass(frozen=True)
class JobOfASweep:
    progress: SweepProgress
    number: int
    folder: Path

    @property
    def state(self) -> JobState | None:
        """A job that was cut off after it had written its result has finished."""
        state, file = self.progress.state_of(self.number), self.folder / RESULT_FILE
        if state and not state.ended and file.exists() and not run_folder.holds_a_study(self.folder):
            return JobState(exit_code=_exit_code_of_a_result(file))
        return state

    @property
    def kept_exit_code(self) -> int | None:
        """None if it has to run. So it has if the user has removed its files."""
        state = self.state
        has_files = any(self.folder.glob("[!.]*"))
        return state.exit_code if state and state.exit_code in FINISHED and has_files else None

    @property
    def can_go_on(self) -> bool:
        """It was not run to its end, or it failed in a study that can be resumed."""
        state = self.state
        if not state or not state.ended:
            return True
        return state.exit_code not in FINISHED and run_folder.holds_a_study(self.folder)

    def settle(self) -> int | None:
        """Its exit code, which is recorded if only its result showed it. None if it has not started."""
        state = self.state
        if state and state != self.progress.state_of(self.number):
            self.progress.record(self.number, state)
        return state.exit_code if state else None

    def run_once(self, work: Callable[[], int]) -> int:
        with holding(self.folder):
            code = self.kept_exit_code
            if code is not None:
                say(f"Job {self.number} has finished already, and is kept.")
            else:
                if self.state:
                    run_folder.clear_an_attempt(self.folder)
                self.progress.record(self.number, JobState(exit_code=INTERRUPTED, ended=False))
                code = exit_code_of(work)
            self.progress.record(self.number, JobState(exit_code=code))
            return code


def _exit_code_of_a_result(file: Path) -> int:
    result = json.loads(file.read_bytes())
    if result["command"] in ("measure", "compare"):
        return DONE if all(gate["passed"] for gate in result["gates"]) else GATE_FAILED
    return GATE_FAILED if result.get("verdict") == "infeasible" else DONE


def jobs_in(out: Path, plan: SweepPlan) -> list[JobOfASweep]:
    return [JobOfASweep(SweepProgress(out), number, out / str(number)) for number in range(len(plan.jobs))]


def check_may_run(out: Path, plan: SweepPlan, has_studies: bool, has_named_studies: bool) -> bool:
    """Returns whether the folder holds this very sweep, unfinished."""
    jobs, earlier = jobs_in(out, plan), SweepProgress(out).plan()
    for job in jobs:
        if is_held(job.folder):
            raise FolderInUse(f"out: {job.folder} is in use by a job that still runs. Wait for it.")
    if not (earlier and earlier.has_the_jobs_of(plan)):
        # A named study can be extended by a changed command. An earlier release left no plan to compare.
        run_folder.check_unused(out, sweep=True, resuming=has_named_studies or (has_studies and not earlier))
        return False
    for job, then, now in zip(jobs, earlier.jobs, plan.jobs, strict=True):
        changed = [key for key in then.files if then.files[key] != now.files.get(key)]
        if changed and job.kept_exit_code is not None:
            raise BadInput(
                f"{changed[0]}: the file has changed since the sweep in {out} measured job {job.number}. "
                "Undo that, or choose another out."
            )
        if not (job.state or run_folder.holds_a_study(job.folder)):
            run_folder.check_unused(job.folder)
    return True


def hold_an_unfinished(home: object, plan: SweepPlan, locks: ExitStack) -> Path | None:
    """The latest folder in `home` that this sweep can go on in."""
    for folder in sorted(absolute(run_folder.runs_folder(home)).glob("*/"), reverse=True):
        with suppress(BadInput), ExitStack() as attempt:
            earlier = SweepProgress(folder).plan()
            if earlier and earlier.has_the_jobs_of(plan):
                attempt.enter_context(holding(folder))
                if check_may_run(folder, plan, has_studies=False, has_named_studies=False):
                    locks.push(attempt.pop_all())
                    return folder
    return None


def check_outside_a_sweep(out: Path) -> None:
    """A sweep that resumes would take these files for its job's. Only that job's own study may go on."""
    if out.name.isdigit() and SweepProgress(out.parent).plan() and not run_folder.holds_a_study(out):
        raise BadInput(f"out: {out} belongs to the unfinished sweep in {out.parent}. Choose another out.")


def record_lost(jobs: list[JobOfASweep]) -> list[int]:
    """A launcher gives up at the first job that it loses, so this waits for those that still run."""
    while any(job.state and is_held(job.folder) for job in jobs):
        time.sleep(_POLL_S)
    lost = [job for job in jobs if job.state and not job.state.ended]
    for job in lost:
        job.progress.record(job.number, JobState(exit_code=FAILED, ended=False))
    return [job.number for job in lost]
