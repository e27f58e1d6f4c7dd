"""Commands that meet another command, a full disk or a second Ctrl-C."""

import errno
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

import forked

pytestmark = pytest.mark.thorough

QUICK = ["search.confirm_repeats=2", "search.finalists=1", "search.trials=6"]


@pytest.mark.parametrize("first", [["measure"], ["measure", "-m", "seed=1,2"]], ids=" ".join)
def test_two_commands_cannot_share_an_out(first, modelled, servetune):
    modelled("measure", "out=done")
    modelled.set(faults={"measure": "hang"})
    running = forked.start(*first, *modelled.arguments, "out=same")
    try:
        forked.wait_until(lambda: len(modelled.entries()) > 1)
        for second in (["measure"], ["tune"], ["measure", "-m", "seed=3,4"]):
            modelled(*second, "out=./same/", code=None).assert_refused("in use by another")
        servetune("export", "export.from=done", "export.target=vllm", "out=same").assert_refused("in use")
    finally:
        running.kill()
    running.join()
    modelled.set()
    modelled(*first, "out=same")


def assert_one_message(code, stderr, *fragments):
    (error,) = (line for line in stderr.splitlines() if "error" in line.lower())
    assert (code, "Traceback" in stderr, all(part in error for part in fragments)) == (1, False, True), stderr


@pytest.mark.parametrize(
    ("arguments", "number"),
    [
        (["measure"], errno.ENOSPC),
        (["tune", *QUICK], errno.EDQUOT),
        (["measure", "-m", "seed=1,2"], errno.EFBIG),
    ],
)
def test_a_disk_that_fills_at_the_report_gives_one_message(arguments, number, modelled, monkeypatch):
    write_text = Path.write_text

    def until_full(file, *text, **options):
        if "report.html" in file.name:
            raise OSError(number, os.strerror(number))
        return write_text(file, *text, **options)

    monkeypatch.setattr(Path, "write_text", until_full)
    outcome = modelled(*arguments, "out=run", code=None)
    assert_one_message(outcome.code, outcome.stderr, "report.html cannot be written", os.strerror(number))


def test_a_limit_on_file_size_names_the_store_that_met_it(servetune, checkpoints):
    command = ["measure", f"model.path={checkpoints('llama')}", "workload=synthetic", "workload.max_tokens=2"]
    done = subprocess.run(
        [sys.executable, "-B", "-m", "servetune", *command],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000)),
    )
    assert_one_message(done.returncode, done.stderr, ".db cannot be written")


@pytest.mark.parametrize("command", ["measure", "tune", "compare"])
def test_further_interrupts_neither_show_nor_cost_a_file(command, modelled):
    hanging = {"measure": "chunk", "tune": "chunk 8192", "compare": "chunk 8192"}[command]
    modelled.set(faults={hanging: "hang"})
    sides = ["compare.key=engine.prefill_chunk", "compare.values=[512,8192]"]
    running = forked.start(command, *modelled.arguments, *QUICK, *sides, "out=run")
    forked.wait_until(lambda: any(hanging in call for call in modelled.calls("measure")))
    while running.is_alive():
        with suppress(ProcessLookupError):
            os.kill(running.pid, signal.SIGINT)
        time.sleep(0.0005)
    output = Path("output.txt").read_text()
    assert (running.exitcode, "Traceback" in output, output.count("servetune: interrupted")) == (
        130,
        False,
        1,
    )
    assert command != "tune" or all(Path("run", name).exists() for name in ("result.json", "best.yaml"))
