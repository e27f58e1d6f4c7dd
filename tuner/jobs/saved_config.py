"""The config file that lets a report offer commands on exactly what was run."""

from pathlib import Path

from servetune.tuner.base.files import write
from servetune.tuner.config.given import GivenConfig
from servetune.tuner.config.schema import Config
from servetune.tuner.exports.native import best_yaml

RUN_CONFIG = "as-run"


def save_config(folder: Path, name: str, config: Config, given: GivenConfig) -> Path:
    """Like best.yaml it never holds a fault, so a command that wants one names it."""
    tiles = str(config.gemm.tiles) if isinstance(config.gemm.tiles, Path) else None
    caveat = None if config.fault == "none" else f"The run also had fault={config.fault}, which is left out."
    text = best_yaml(config.changed({"fault": "none"}), given, tiles, name, caveat)
    return write(folder / f"{name}.yaml", text)
