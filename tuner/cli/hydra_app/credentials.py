"""Keeping credentials out of what Hydra prints and saves."""

import os
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.types import RunMode
from omegaconf import OmegaConf

from servetune.tuner.base.text import flatten
from servetune.tuner.base.urls import URL_KEYS, redacted
from servetune.tuner.cli.overrides import key_of


def without_credentials(hydra: Hydra, name: str, overrides: list[str]) -> list[str]:
    """Hydra and its launchers print and save what they are given, so such URLs go by the environment."""
    values: Any = OmegaConf.to_container(hydra.compose_config(name, overrides, RunMode.MULTIRUN))
    for key, url in flatten(values).items():
        if key in URL_KEYS and isinstance(url, str) and "${" not in url and redacted(url) != url:
            variable = f"SERVETUNE_{key.upper().replace('.', '_')}"
            os.environ[variable] = url
            overrides = [*(o for o in overrides if key_of(o) != key), f"{key}='${{oc.env:{variable}}}'"]
    return overrides
