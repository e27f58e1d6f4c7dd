"""`servetune export-draft`: a compact head, written out as the full checkpoint that other engines load."""

from collections.abc import Mapping
from typing import Any

from servetune.tuner.backends.builtin import expand_head
from servetune.tuner.base.console import results
from servetune.tuner.config import auto
from servetune.tuner.jobs import run_folder


def run(given: Mapping[str, Any]) -> None:
    config = auto.settle(given)
    run_folder.check_unused(config.out)
    expand_head(config, config.out / "head")
    results.print(f"The full checkpoint is in {config.out / 'head'}")
