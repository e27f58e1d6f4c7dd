"""`servetune.run` and `servetune.load`."""

import gc
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import psutil
import pytest

import servetune as api
from server_fixtures import PROMPTS, TOKENS, started


def state_of_the_process():
    gc.collect()
    process = psutil.Process()
    return {
        "handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "children": {child.pid for child in process.children(recursive=True)},
        "files": process.num_fds(),
        "threads": threading.active_count(),
        "rest": (Path.cwd(), dict(os.environ), sys.excepthook, list(logging.root.handlers)),
    }


def running_in(folder):
    """Also those that have lost their parent."""
    return [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(folder) and p.pid != os.getpid()]


@pytest.mark.thorough
def test_twenty_calls_give_the_command_lines_results_and_leave_nothing(ask, result):
    arguments = (*ask.shared, "workload.concurrency=4", "draft.path=head", *started())
    ask("measure", *arguments[-4:], out="typed")
    typed, before, others = api.load("typed"), state_of_the_process(), running_in(Path.cwd())

    runs = [api.run("measure", *arguments, "tracking.series=s") for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        runs.append(pool.submit(api.run, "measure", *arguments, "gates.min_acceptance_length=9").result())
    with pytest.raises(api.BadInput, match=r"workload\.concurrency: -1"):
        api.run("measure", "workload.concurrency=-1")
    for run in runs:
        assert run.metrics == result(run.folder)["metrics"]
        assert run.metrics["acceptance_length"] == typed.metrics["acceptance_length"]
        assert [row["text"] for row in run.requests] == [row["text"] for row in typed.requests]
        assert api.run("report", f"report.from={run.folder}") == run
        assert api.run("kv-size") == api.Run(None, True)
    for run in runs[:3]:
        assert len(api.run("trend", "tracking.series=s").trials) == 3
        assert (
            api.run("export", f"export.from={run.folder}", "export.target=vllm").folder / "launch.sh"
        ).exists()
    assert api.run("--version").passed

    assert [run.passed for run in runs] == [True, True, True, False]
    assert state_of_the_process() == before
    assert running_in(Path.cwd()) == others
    requests = pd.DataFrame(runs[0].requests)
    assert requests.output_tokens.tolist() == [TOKENS] * len(PROMPTS)
    assert requests.ttft_ms.median() == pytest.approx(runs[0].metrics["ttft_ms_p50"])


@pytest.mark.thorough
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["interrupt", "kill"])
def test_the_command_and_its_server_end_with_their_caller(ask, ending):
    others, code = running_in(Path.cwd()), "import sys, servetune; servetune.run('measure', *sys.argv[1:])"
    with subprocess.Popen([sys.executable, "-c", code, *ask.shared, *started(step_s=60)]) as caller:
        while not Path("pids").exists():
            assert caller.poll() is None
            time.sleep(0.1)
        caller.send_signal(ending)
    deadline = time.monotonic() + 60
    while running_in(Path.cwd()) != others:
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["serve"], "until it is stopped"),
        (["measure", 3], "one word"),
        (["mesure"], "not a command"),
        (["measure", "--nothing"], "unrecognized arguments"),
    ],
)
def test_bad_input_raises(servetune, arguments, words):
    with pytest.raises(api.BadInput, match=words):
        api.run(*arguments)


def test_a_run_that_cannot_finish_raises(ask):
    with pytest.raises(api.RunFailed, match="measurement failed"):
        api.run("measure", *ask.shared, *started(crash_at=1))


def test_each_command_has_a_table_of_trials(modelled):
    modelled("tune", "search.trials=3", "out=tune")
    modelled(
        "compare", "compare.key=engine.max_batch", "compare.values=[4,8]", "compare.repeats=2", "out=compare"
    )
    modelled("measure", "-m", "gates.max_memory_gb=0.5,2", "out=sweep", code=3)
    modelled("capacity", "goodput.ttft_ms=50", "out=capacity")
    tables = {name: pd.DataFrame(api.load(name).trials) for name in ("tune", "compare", "sweep", "capacity")}
    assert all(table.output_tok_s.max() > 0 for table in tables.values())
    assert {"name", "graphs.batch_sizes", "feasible"} <= set(tables["tune"])
    assert tables["compare"]["repeat"].tolist() == [0, 1, 0, 1]
    assert (tables["sweep"].exit_code.tolist(), api.load("sweep").passed) == ([3, 0], False)
    assert tables["capacity"].rate.is_monotonic_increasing
    assert len(api.load("tune").requests) == 24


def test_a_folder_without_a_whole_run_is_refused(tmp_path):
    with pytest.raises(api.BadInput, match=r"has no result\.json"):
        api.load(tmp_path)
    (tmp_path / "result.json").write_text('{"format": 1}')
    with pytest.raises(api.BadInput, match="not whole"):
        api.load(tmp_path)
