"""`servetune export-draft`: a compact head, written out as the full checkpoint that other engines load."""

from collections.abc import Mapping
from typing import Any

from servetune.tuner.console import results
from servetune.tuner.job_start import warm_pool


def run(given: Mapping[str, Any]) -> None:
    with warm_pool(given) as (pool, config, _):
        pool.backends[0].lock_gpus(config)
        pool.backends[0].export_head(config, config.out / "head")
    results.print(f"The full checkpoint is in {config.out / 'head'}")
