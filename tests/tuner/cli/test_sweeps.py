"""Sweeps that are killed, interrupted or lose a job."""

import json
import os
import signal
from pathlib import Path

import pytest

import forked
from servetune.tuner.base import interrupts

pytestmark = pytest.mark.thorough

QUICK = ["search.confirm_repeats=2", "search.finalists=1", "search.trials=2"]
SWEEP = ["-m", "workload.concurrency=2,7,12", *QUICK]
IN_JOB_1 = "7 clients"


def stopped_in_job_1(modelled, command, how, *more):
    modelled.set(faults={IN_JOB_1: "hang"})
    running = forked.start(command, *modelled.arguments, *SWEEP, *more)
    forked.wait_until(lambda: any(IN_JOB_1 in call for call in modelled.calls("measure")))
    os.kill(running.pid, how)
    running.join()
    modelled.set()
    return running.exitcode


def exit_codes(folder):
    return [job["exit_code"] for job in json.loads(Path(folder, "sweep.json").read_text())["jobs"]]


@pytest.mark.parametrize(("command", "out"), [("tune", "sweep"), ("measure", "null")])
def test_a_killed_sweep_keeps_its_finished_job_and_resumes(command, out, modelled, servetune):
    assert stopped_in_job_1(modelled, command, signal.SIGKILL, f"out={out}") == -signal.SIGKILL
    (folder,) = [Path(out)] if out != "null" else Path("servetune-home/runs").iterdir()
    kept, calls = (folder / "0/result.json").read_bytes(), len(modelled.calls("measure"))
    assert servetune("report", f"report.from={folder}").code == 0
    modelled(command, *SWEEP, "seed=1", f"out={folder}", code=None).assert_refused("earlier run")

    modelled(command, *SWEEP, f"out={out}")
    assert ((folder / "0/result.json").read_bytes(), exit_codes(folder)) == (kept, [0, 0, 0])
    assert not any(" 2 clients" in call for call in modelled.calls("measure")[calls:])
    assert "Of 3 jobs, 3 ended well" in (folder / "report.md").read_text()
    modelled(command, *SWEEP, f"out={folder}", code=None).assert_refused("earlier run")


@pytest.mark.parametrize(("command", "how"), [("measure", signal.SIGINT), ("tune", signal.SIGTERM)])
def test_an_interrupted_sweep_reports_its_finished_jobs(command, how, modelled):
    assert stopped_in_job_1(modelled, command, how, "out=sweep") == 130
    assert exit_codes("sweep") == [0, 130, None]
    assert Path("sweep/report.md").read_text().startswith("**Interrupted. Fastest: workload.concurrency=2")
    assert "Traceback" not in Path("output.txt").read_text()
    modelled(command, *SWEEP, "out=sweep")
    assert exit_codes("sweep") == [0, 0, 0]


def test_a_sweep_is_not_resumed_on_other_prompts(modelled):
    Path("p.jsonl").write_text('{"prompt": "a"}\n' * 24)
    own = ["workload=file", "workload.path=p.jsonl", "out=sweep"]
    stopped_in_job_1(modelled, "measure", signal.SIGKILL, *own)
    Path("p.jsonl").write_text('{"prompt": "b"}\n' * 24)
    modelled("measure", *SWEEP, *own, code=None).assert_refused("workload.path: the file has changed")


def jobs_through(launcher, checkpoints, *arguments):
    model = [f"model.path={checkpoints('llama')}", "workload=synthetic", "workload.requests=2"]
    return forked.start(*arguments, "-m", f"hydra/launcher={launcher}", *model, "out=sweep")


def holder_of(folder):
    """The process that runs this job."""
    import psutil

    lock = str(Path(folder, ".servetune.lock").resolve())
    holders = (
        p for p in psutil.process_iter(["open_files"]) if lock in (f.path for f in p.info["open_files"] or ())
    )
    return next(holders, None)


@pytest.mark.exhaustive
def test_a_job_that_its_launcher_loses_counts_as_failed(servetune, checkpoints):
    running = jobs_through("submitit_local", checkpoints, "measure", "workload.max_tokens=2,200")
    forked.wait_until(lambda: Path("sweep/.unfinished-sweep/1.json").exists())
    holder_of("sweep/1").kill()
    running.join()
    output = Path("output.txt").read_text()
    assert (running.exitcode, exit_codes("sweep"), "Traceback" in output) == (1, [0, 1], False), output
    assert "1 ended well, 1 failed" in Path("sweep/report.md").read_text()


@pytest.mark.parametrize("number", [signal.SIGUSR2, signal.SIGTERM])
def test_in_a_launchers_job_the_time_limit_and_sigterm_are_interrupts(number):
    from submitit.core.utils import UncompletedJobError

    def as_submitit_does(number, _):
        if number == signal.SIGUSR2:
            raise UncompletedJobError("timed-out too many times")

    before = signal.signal(number, as_submitit_does)
    try:
        with pytest.raises(KeyboardInterrupt), interrupts.handled():
            signal.raise_signal(number)
    finally:
        signal.signal(number, before)
