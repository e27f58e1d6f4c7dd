"""The page of a sweep, which holds those of its jobs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from servetune.dashboards.base.numbers import counted, figure
from servetune.dashboards.base.page import Decision, Findings, Page, Section, Status, Step
from servetune.dashboards.pages.run import KINDS, identity_of, page_of, title_of
from servetune.dashboards.sections.arms import Arm, arms_sheet, arms_table
from servetune.dashboards.sections.context import shared_context
from servetune.dashboards.sections.front import Contender, front_chart
from servetune.dashboards.sections.gates import NONE_SET, PASSED
from servetune.tuner.trials.results.serving import CompareResult
from servetune.tuner.trials.results.sweep import SweepJob, SweepResult
from servetune.tuner.trials.results.tuning import TuneResult

_INTERRUPTED = 130
_FASTEST = Status("fastest", "good")
_CAPACITY = "capacity_req_s_per_gpu"


def sweep_page(sweep: SweepResult, folder: Path) -> Page:
    pages = {job.folder: page_of(job.result, folder / job.folder) for job in sweep.jobs if job.result}
    arms = {job.folder: _arm(job) for job in sweep.jobs}
    served = [job for job in sweep.jobs if "output_tok_s" in arms[job.folder].metrics]
    eligible = [job for job in served if _may_win(job)]
    by_capacity = all(_CAPACITY in arms[job.folder].metrics for job in eligible)
    speed = _CAPACITY if by_capacity else "output_tok_s"
    best = max(eligible, key=lambda job: arms[job.folder].figures[speed] or 0, default=None)
    if best:
        arms[best.folder] = replace(arms[best.folder], badge=_FASTEST)
    contenders = [Contender(f"job {j.folder}", arms[j.folder].figures, _may_win(j), j.label) for j in served]
    # A row's name says what sets its job apart, unless a search changed more.
    listed = [replace(arm, settings=None if sweep.command == "tune" else {}) for arm in arms.values()]
    found = [f"Job {name}: {page.findings.decision.headline}." for name, page in pages.items()]
    findings = Findings(
        _context(sweep, served, arms),
        _decision(sweep, best, arms, pages, speed if served else None),
        [
            Section(
                "Jobs",
                [arms_table("job", listed), *([] if sweep.command == "measure" else found)],
                leads=True,
            )
        ],
        [*front_chart("job", [] if by_capacity and eligible else contenders, "Each job's own figures.")],
        arms_sheet([replace(arm, settings=None) for arm in arms.values()]),
    )
    title = title_of(f"servetune {sweep.command} -m", folder, sweep.finished_at, sweep.mlflow_run_id)
    identity = identity_of(folder, sweep.finished_at, sweep.mlflow_run_id, [counted(len(arms), "job")])
    warnings, caveats = _merged(pages, lambda page: page.warnings), _merged(pages, lambda page: page.caveats)
    return Page(title, identity, warnings, caveats, findings, jobs=pages)


def _arm(job: SweepJob) -> Arm:
    name = f"{job.folder}: {job.label}".removesuffix(": ")
    if job.result:
        return replace(
            KINDS[type(job.result)].own_arm(job.result), name=name, job=job.folder, badge=_badge(job)
        )
    if job.exit_code is None:
        return Arm(name, None, {}, Status("never ran"))
    if job.exit_code == _INTERRUPTED:
        return Arm(name, None, {}, Status("interrupted"))
    return Arm(name, None, {}, Status(f"no result: exit code {job.exit_code}", "bad"))


def _badge(job: SweepJob) -> Status | None:
    assert job.result
    if isinstance(job.result, CompareResult):
        winner = job.result.winner
        return Status(winner.name) if winner else Status("no winner", "bad")
    return KINDS[type(job.result)].own_arm(job.result).badge


def _may_win(job: SweepJob) -> bool:
    result = job.result
    if isinstance(result, CompareResult):
        return result.winner is not None
    return bool(result and result.is_sound) and not (isinstance(result, TuneResult) and result.interrupted)


def _context(sweep: SweepResult, served: Sequence[SweepJob], arms: Mapping[str, Arm]) -> list[str]:
    runs = [(job.result, config) for job in served if job.result and (config := arms[job.folder].config)]
    devices = sorted({job.result.environment.device for job in sweep.jobs if job.result})
    return shared_context(runs) if runs else devices


def _merged(pages: Mapping[str, Page], texts_of: Callable[[Page], Sequence[str]]) -> list[str]:
    """Each text once, with the jobs that it is about unless that is all of them."""
    jobs_by_text: dict[str, list[str]] = {}
    for folder, page in pages.items():
        for text in texts_of(page):
            jobs_by_text.setdefault(text, []).append(folder)
    return [
        text
        if len(jobs) == len(pages)
        else f"{'Job' if len(jobs) == 1 else 'Jobs'} {', '.join(jobs)}: {text}"
        for text, jobs in jobs_by_text.items()
    ]


def _progress(jobs: Sequence[SweepJob]) -> str:
    states = {
        "ended well": (0,),
        "failed a gate": (3,),
        "failed": (1,),
        "had bad input": (2,),
        "got interrupted": (_INTERRUPTED,),
        "never ran": (None,),
    }
    counts = {state: sum(job.exit_code in codes for job in jobs) for state, codes in states.items()}
    return f"Of {counted(len(jobs), 'job')}, {', '.join(f'{n} {state}' for state, n in counts.items() if n)}."


def _steps_of(folder: str, page: Page) -> list[Step]:
    return [replace(step, label=f"{step.label} (job {folder})") for step in page.findings.decision.steps]


def _decision(
    sweep: SweepResult,
    best: SweepJob | None,
    arms: Mapping[str, Arm],
    pages: Mapping[str, Page],
    speed: str | None,
) -> Decision:
    grounds = [_progress(sweep.jobs)]
    is_cut_short = any(job.exit_code in (None, _INTERRUPTED) for job in sweep.jobs)
    if is_cut_short:
        grounds.append(
            "The command that started the sweep goes on with it, and keeps the jobs that finished."
        )
    prefix = "Interrupted. " if is_cut_short else ""
    if not best:
        folder, page = next(iter(pages.items()))
        if not speed:
            return Decision(
                "plain",
                f"{prefix}{len(pages)} of {counted(len(arms), 'job')} have a result",
                grounds,
                _steps_of(folder, page),
            )
        grounds += [f"Job {folder}: {page.findings.decision.headline}.", *page.findings.decision.grounds[:2]]
        headline = (
            "Interrupted: no job has a config to deploy yet" if is_cut_short else "No job should be deployed"
        )
        # A study of an unfinished sweep is resumed through the sweep.
        steps = [] if is_cut_short and sweep.command == "tune" else _steps_of(folder, page)
        return Decision("plain" if is_cut_short else "bad", headline, grounds, steps)
    arm = arms[best.folder]
    found = "holds {} requests/s for each GPU" if speed == _CAPACITY else "served {} output tokens/s"
    grounds.append(
        f"Job {best.folder} {found.format(figure(arm.figures.get(speed or '')))}. "
        "The jobs did not take turns, so no gain of one over another is stated."
    )
    if arm.gates != PASSED:
        unset = "No gate was set" if arm.gates == NONE_SET else "No gate was set that can fail"
        grounds.append(f"{unset} for job {best.folder}, so only its speed is known.")
    headline = "Fastest that passes its gates" if arm.gates == PASSED else "Fastest"
    label = best.label or f"job {best.folder}"
    return Decision(
        "plain", f"{prefix}{headline}: {label}", grounds, _steps_of(best.folder, pages[best.folder])
    )
