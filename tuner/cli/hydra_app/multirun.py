"""A sweep: its folder, its jobs through Hydra's launcher, and the run that ties them together."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hydra._internal.hydra import Hydra
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from servetune.runtime.base.errors import BadInput
from servetune.tuner.backends.ray_start import tell_of_metadata_queries
from servetune.tuner.base.console import say
from servetune.tuner.base.disk import DiskFull, writing
from servetune.tuner.base.files import absolute, check_writable
from servetune.tuner.base.interrupts import is_interrupt, uninterrupted
from servetune.tuner.base.text import literal, quoted
from servetune.tuner.cli import sweep_jobs
from servetune.tuner.cli.exit_codes import BAD_INPUT
from servetune.tuner.cli.hydra_app.composition import given_config
from servetune.tuner.cli.hydra_app.sweep_plan import ComposedSweep, compose_sweep
from servetune.tuner.cli.hydra_app.task import SweepStopped, Task
from servetune.tuner.cli.outcome import outcome
from servetune.tuner.cli.sweep_jobs import FINISHED, JobOfASweep
from servetune.tuner.cli.table import COMMANDS
from servetune.tuner.config.tree import Tree
from servetune.tuner.jobs import run_folder
from servetune.tuner.jobs.folder_lock import holding
from servetune.tuner.stores.sweep_progress import SweepPlan, SweepProgress
from servetune.tuner.trials.failure import RunFailed

if TYPE_CHECKING:
    from servetune.tuner.cli.sweep_run import Sweep

_LONGEST_CAUSE = 200


def run_sweep(hydra: Hydra, name: str, overrides: list[str], task: Task) -> list[int]:
    shared = hydra.compose_config(name, overrides, RunMode.MULTIRUN)
    composed = compose_sweep(hydra, name, overrides, shared, task.command)
    plan, has_studies = composed.plan, COMMANDS[task.command].resumes
    with ExitStack() as stack:
        out = outcome.folder = _hold_folder(shared, plan, stack)
        has_names = has_studies and any(Tree(values).get("search.study") for values in composed.values)
        resuming = sweep_jobs.check_may_run(out, plan, has_studies, has_names)
        if resuming:
            say(f"Resuming the sweep in {out}. Its finished jobs are not measured again.")
        sweep = stack.enter_context(_parent(composed, out))
        task = replace(task, sweep_out=out, parent=sweep.tracked.key if sweep else None, swept=composed.swept)
        SweepProgress(out).begin(plan, resuming)
        jobs = sweep_jobs.jobs_in(out, plan)
        due = [job for job in jobs if job.kept_exit_code is None]
        try:
            return _launch(hydra, name, [*overrides, *_layout(shared, out)], task, jobs)
        finally:
            with uninterrupted():
                _conclude(out, plan, sweep, due, resuming)


def _hold_folder(shared: DictConfig, plan: SweepPlan, locks: ExitStack) -> Path:
    if not shared.out:
        check_writable("home", absolute(Path(str(shared.home))))
        if unfinished := sweep_jobs.hold_an_unfinished(shared.home, plan, locks):
            return unfinished
    out = absolute(Path(str(shared.out or run_folder.new_run_folder(shared.home, plan.command))))
    sweep_jobs.check_outside_a_sweep(out)
    locks.enter_context(holding(out))
    return out


def _parent(composed: ComposedSweep, out: Path) -> AbstractContextManager["Sweep | None"]:
    """In the stores of the first job whose config is good. With no such job, nothing is stored."""
    for values in composed.values if COMMANDS[composed.plan.command].is_tracked else ():
        with suppress(BadInput):
            given = given_config(values | {"out": str(out)})
            from servetune.tuner.cli.sweep_run import open_sweep  # MLflow takes seconds to import

            return open_sweep(composed.plan.command, given, composed.swept)
    return nullcontext()


def _layout(shared: DictConfig, out: Path) -> list[str]:
    layout = [f"hydra.sweep.dir={quoted(literal(str(out)))}", "hydra.mode=MULTIRUN"]
    ray_options = OmegaConf.select(shared, "hydra.launcher.ray.init")
    if ray_options is not None:
        tell_of_metadata_queries(ray_options.get("address"))
        # The Ray launcher would set a size, which Ray refuses when it joins a cluster.
        if "object_store_memory" not in ray_options:
            layout.append("+hydra.launcher.ray.init.object_store_memory=null")
    return layout


def _launch(hydra: Hydra, name: str, overrides: list[str], task: Task, jobs: list[JobOfASweep]) -> list[int]:
    try:
        with writing(jobs[0].progress.out):
            return [job.return_value for batch in hydra.multirun(name, task, overrides) for job in batch]
    except SweepStopped as stopped:
        raise stopped.reason from None
    except (DiskFull, HydraException, OmegaConfBaseException):
        raise
    except (Exception, SystemExit) as error:
        if is_interrupt(error):  # Ray turns SIGTERM into an exit
            raise KeyboardInterrupt from None
        lost = ", ".join(map(str, sweep_jobs.record_lost(jobs)))
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_CAUSE]
        what = f"lost these jobs: {lost}" if lost else "failed"
        raise RunFailed(f"The launcher {what} ({cause}). The same command resumes the sweep.") from None


def _conclude(
    out: Path, plan: SweepPlan, sweep: "Sweep | None", due: Sequence[JobOfASweep], resuming: bool
) -> None:
    """With the jobs that have ended, however the launcher has. `due` are those that it had to run."""
    jobs = sweep_jobs.jobs_in(out, plan)
    codes = [job.settle() for job in jobs]
    were_refused = bool(due) and all(codes[job.number] == BAD_INPUT for job in due)
    if were_refused and not resuming:
        if sweep:
            sweep.tracked.fail("every job was refused")
        SweepProgress(out).remove()
        run_folder.clear_an_empty_sweep(out)
        return
    if sweep:
        sweep.conclude([(job.label, code) for job, code in zip(plan.jobs, codes, strict=True)])
    say(f"The sweep's jobs are in {out}")
    if (out / "report.html").exists():
        say(f"Its report is {out / 'report.html'}")
    if were_refused or any(job.can_go_on for job in jobs):
        finished = sum(code in FINISHED for code in codes)
        say(f"{finished} of its {len(jobs)} jobs have finished. The same command runs the rest.")
    else:
        SweepProgress(out).remove()
