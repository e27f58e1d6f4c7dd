"""A finished run, from its folder."""

import json
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.files import absolute, read_text
from servetune.tuner.base.text import flatten
from servetune.tuner.cli.exit_codes import DONE
from servetune.tuner.stores.results import (
    OUTPUTS_FILE,
    REQUEST_TIMES_FILE,
    RESULT_FILE,
    holds_a_sweep,
    plain_result,
    plain_sweep,
)

_KEY = "servetune.load"  # in messages, where a config key would stand


@dataclass(frozen=True)
class Run:
    """A finished run or sweep. Each of its tables is a list of flat rows, which `pandas.DataFrame` takes."""

    folder: Path | None
    """Where its files are. None for a command that writes none, such as kv-size."""
    passed: bool
    """Whether it kept every gate. A sweep passes if all its jobs did."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    """As in result.json. A sweep has none of its own."""
    result: dict[str, Any] = field(default_factory=dict, repr=False)
    """All of result.json."""
    trials: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """The trials of tune, the rates of capacity, the repeats of compare, or the runs of trend or a sweep."""

    @cached_property
    def requests(self) -> list[dict[str, Any]]:
        """Lengths and times of the requests that it ends on. Those of `measure` have their outputs too."""
        files = [self.folder / name for name in (REQUEST_TIMES_FILE, OUTPUTS_FILE) if self.folder]
        tables = [_rows(file) for file in files if file.exists()]
        return [
            {key: value for row in rows for key, value in row.items()} for rows in zip(*tables, strict=False)
        ]


def load(folder: str | os.PathLike[str]) -> Run:
    """Opens the folder of a finished run or sweep, of this release or an earlier one.

    Raises BadInput if it holds none.
    """
    path = absolute(Path(folder))
    if holds_a_sweep(path):
        return _sweep(path)
    stored = plain_result(path, _KEY)
    try:
        passed = (
            all(gate["passed"] for gate in stored.get("gates", ())) and stored.get("verdict") != "infeasible"
        )
        return Run(path, passed, stored["metrics"], stored, _trials(stored))
    except (KeyError, TypeError) as error:
        raise BadInput(
            f"{_KEY}: {path} holds a result that is not whole ({error!r}). Run it again."
        ) from None


def holds_a_run(folder: Path) -> bool:
    return holds_a_sweep(folder) or (folder / RESULT_FILE).exists()


def _sweep(folder: Path) -> Run:
    jobs = plain_sweep(folder, _KEY).jobs
    rows = [
        {"name": job.label, "folder": str(its_folder), "exit_code": job.exit_code}
        | (load(its_folder).metrics if holds_a_run(its_folder) else {})
        for job in jobs
        for its_folder in [folder / job.folder]
    ]
    return Run(folder, all(job.exit_code == DONE for job in jobs), trials=rows)


def _trials(stored: dict[str, Any]) -> list[dict[str, Any]]:
    match stored["command"]:
        case "tune":
            rows = [
                {k: v for k, v in row.items() if k != "metrics"} | row.get("metrics", {})
                for row in stored["trials"]
            ]
        case "capacity":
            rows = stored["capacity"]["curve"]
        case "compare":
            rows = [
                {"name": side["name"], "repeat": n} | metrics
                for side in stored["sides"]
                for n, metrics in enumerate(side["repeats"])
            ]
        case "trend":
            history = stored["trend"]["history"]
            rows = [
                run | {metric: each["values"][n] for metric, each in history.items()}
                for n, run in enumerate(stored["trend"]["runs"])
            ]
        case _:
            rows = []
    return [flatten(row) for row in rows]


def _rows(file: Path) -> list[dict[str, Any]]:
    try:
        return [json.loads(line) for line in read_text(file, _KEY).split("\n") if line]
    except ValueError as error:
        raise BadInput(f"{_KEY}: {file} is not JSON Lines ({error}). Restore it, or run it again.") from None
