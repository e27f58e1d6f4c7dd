"""A command in a process of its own, since Hydra, MLflow and signal handlers all change their process."""

import json
import os
import subprocess
import sys
import tempfile
from collections import deque
from pathlib import Path

from servetune.runtime.base.errors import BadInput
from servetune.tuner.api.runs import Run, holds_a_run, load
from servetune.tuner.cli.exit_codes import BAD_INPUT, DONE, GATE_FAILED
from servetune.tuner.trials.failure import RunFailed

_UNTIL_STOPPED = ("serve", "ui")
_LAST_LINES = 3


def run(command: str, *overrides: str) -> Run:
    """Runs `servetune COMMAND OVERRIDES...` and waits for it. What it prints goes to `sys.stderr`.

    Each override is one word of the command line, such as "workload.rate=20", without a shell's quotes.
    A failed gate is no exception: the run is returned with `passed` false.

    Raises BadInput where the command exits with 2, and RunFailed where it cannot finish.
    """
    if not all(isinstance(word, str) and "\0" not in word for word in (command, *overrides)):
        raise BadInput('Each argument must be one word of the command line, such as "workload.rate=20".')
    words = [*command.split(), *overrides]
    if words and words[0] in _UNTIL_STOPPED:
        raise BadInput(f"`{words[0]}` runs until it is stopped. Start it from a shell, or with subprocess.")
    with tempfile.TemporaryDirectory(prefix="servetune-") as scratch:
        file = Path(scratch, "outcome.json")
        code, last_lines = _wait_for(
            [sys.executable, "-P", "-m", "servetune.tuner.api.child", str(file), *words]
        )
        outcome = json.loads(file.read_text()) if file.exists() else {}
    if code not in (DONE, GATE_FAILED):
        message = outcome.get("error") or f"`{command}` ended with code {code}. {last_lines}"
        raise BadInput(message) if code == BAD_INPUT else RunFailed(message)
    folder = Path(outcome["folder"]) if outcome["folder"] else None
    return load(folder) if folder and holds_a_run(folder) else Run(folder, code == DONE)


def _wait_for(command: list[str]) -> tuple[int, str]:
    """Its exit code and its last lines. In a session of its own, it hears of a Ctrl-C only from here."""
    last_lines = deque[str](maxlen=_LAST_LINES)
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"},
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    ) as child:
        assert child.stdout
        try:
            for line in child.stdout:
                last_lines.append(line)
                sys.stderr.write(line)
            child.wait()
        except BaseException:
            child.terminate()
            child.communicate()  # it stops its workers and servers, and a study keeps what it has
            raise
    return child.returncode, "".join(last_lines).strip()
