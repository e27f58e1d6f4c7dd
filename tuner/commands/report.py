"""`servetune report`: the report of a run or a sweep, again, from its stored results."""

from collections.abc import Mapping
from typing import Any

from servetune.dashboards.report import report_files, sweep_report_files
from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.console import results
from servetune.tuner.cli.hydra_app import dispatch as hydra_app
from servetune.tuner.config import auto
from servetune.tuner.jobs import run_folder


def run(given: Mapping[str, Any]) -> None:
    config = auto.settle(given)
    if not (folder := config.report.source):
        raise BadInput("report.from is missing. Name the folder of a finished run or sweep.")
    out = config.out if "out" in hydra_app.typed_keys() else folder
    try:
        if (folder / run_folder.SWEEP_FILE).exists():
            files = sweep_report_files(run_folder.read_sweep(folder, "report.from"), folder)
        else:
            files = report_files(run_folder.read_result(folder, "report.from"), folder)
    except (KeyError, TypeError, AttributeError) as error:
        raise BadInput(
            f"report.from: {folder} holds a result that is not whole ({error!r}). Run it again."
        ) from None
    if out == folder:
        run_folder.check_writable("report.from", out)
    else:
        run_folder.check_unused(out)
    out.mkdir(parents=True, exist_ok=True)
    for file in run_folder.write_all(out, files):
        results.print(str(file))
