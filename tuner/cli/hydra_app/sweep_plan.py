"""A sweep's jobs, worked out before Hydra writes anything, and what tells them from another sweep's."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.files import reading
from servetune.tuner.base.identity import identity
from servetune.tuner.base.text import as_typed, flatten
from servetune.tuner.base.urls import with_urls_redacted
from servetune.tuner.cli.overrides import key_of
from servetune.tuner.stores.sweep_progress import PlannedJob, SweepPlan

_FILE_KEYS = ("workload.path", "probes.multiple_choice", "train.prompts")


@dataclass(frozen=True)
class ComposedSweep:
    swept: tuple[str, ...]  # the keys and groups that vary
    values: list[dict[str, Any]]  # the config of each job that can be resolved before it runs
    plan: SweepPlan


def compose_sweep(
    hydra: Hydra, name: str, overrides: list[str], shared: DictConfig, command: str
) -> ComposedSweep:
    in_files = [f"{key}={value}" for key, value in (shared.hydra.sweeper.get("params") or {}).items()]
    parsed = OverridesParser.create(hydra.config_loader).parse_overrides([*in_files, *overrides])
    swept = [override.key_or_group for override in parsed[len(in_files) :] if override.is_sweep_override()]
    swept += [key for key in map(key_of, in_files) if key not in map(key_of, overrides)]
    defaults = flatten(_own_values(hydra.compose_config("base", [], RunMode.RUN), resolve=False))
    resolved, jobs, digest_of = [], [], cache(_digest)
    for (job,) in BasicSweeper.split_arguments(parsed, max_batch_size=1):
        composed = hydra.compose_config(name, job, RunMode.RUN)
        values = _own_values(composed, resolve=False)
        with suppress(OmegaConfBaseException):  # the job itself resolves it, or refuses it
            values = _own_values(composed, resolve=True)
            resolved.append(values)
        # Keys at their defaults are left out, so that a release that adds one still resumes the sweep.
        changed = {
            key: value for key, value in flatten(values).items() if (key, value) not in defaults.items()
        }
        config = {key: with_urls_redacted(as_typed(value)) for key, value in changed.items() if key != "out"}
        files = {key: digest_of(str(changed[key])) for key in _FILE_KEYS if key in changed}
        jobs.append(PlannedJob(label=label_of(job, swept), config=identity(config), files=files))
    return ComposedSweep(tuple(swept), resolved, SweepPlan(command=command, jobs=jobs))


def label_of(overrides: Sequence[str], swept: Sequence[str]) -> str:
    return with_urls_redacted(
        " ".join(override.lstrip("+") for override in overrides if key_of(override) in swept)
    )


def _own_values(job: DictConfig, resolve: bool) -> Any:
    own_keys = [str(key) for key in job if key != "hydra"]
    return OmegaConf.to_container(OmegaConf.masked_copy(job, own_keys), resolve=resolve)


def _digest(path: str) -> str:
    """Empty for a file that cannot be read, which its job refuses. A pipe is left for the job to read."""
    file = Path(path).expanduser()
    with suppress(BadInput), reading(file, ""):
        if file.is_file():
            with file.open("rb") as opened:
                return hashlib.file_digest(opened, "sha256").hexdigest()
    return ""
