"""`servetune export-draft`: a compact head, written out as the full checkpoint that other engines load."""

from servetune.tuner.backends.builtin import expand_head
from servetune.tuner.base.console import results
from servetune.tuner.jobs import run_folder
from servetune.tuner.jobs.invocation import Invocation


def run(invocation: Invocation) -> None:
    config = invocation.given.provisional
    run_folder.check_unused(config.out)
    expand_head(config, config.out / "head")
    results.print(f"The full checkpoint is in {config.out / 'head'}")
