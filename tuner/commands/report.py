"""`servetune report`: the report of a run or a sweep, again, from its stored results."""

from servetune.dashboards.formats.files import report_files, sweep_report_files
from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.console import results
from servetune.tuner.base.files import check_writable, write_all
from servetune.tuner.jobs import run_folder
from servetune.tuner.jobs.invocation import Invocation
from servetune.tuner.stores.results import holds_a_sweep, read_result, read_sweep


def run(invocation: Invocation) -> None:
    config = invocation.given.provisional
    folder = config.report.source
    if not folder:
        raise BadInput("report.from is missing. Name the folder of a finished run or sweep.")
    out = config.out if "out" in invocation.typed_keys else folder
    if holds_a_sweep(folder):
        files = sweep_report_files(read_sweep(folder, "report.from", config), folder)
    else:
        is_in_a_sweep = out == folder and folder.name.isdigit() and holds_a_sweep(folder.parent)
        files = report_files(read_result(folder, "report.from", config), folder, is_in_a_sweep)
    if out == folder:
        check_writable("report.from", out)
    else:
        run_folder.check_unused(out, sweep=holds_a_sweep(folder))
    for name in files:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
    for file in write_all(out, files):
        results.print(str(file))
