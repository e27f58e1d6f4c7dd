"""`servetune export-draft`: a compact head, written out as the full checkpoint that other engines load."""

from collections.abc import Mapping
from typing import Any

from servetune.tuner.console import results
from servetune.tuner.job import warm_backend


def run(given: Mapping[str, Any]) -> None:
    with warm_backend(given) as (backend, config, _):
        backend.export_head(config, config.out / "head")
    results.print(f"The full checkpoint is in {config.out / 'head'}")
