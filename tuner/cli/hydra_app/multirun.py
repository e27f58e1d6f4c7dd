"""A sweep: its folder, its jobs through Hydra's launcher, and the run that ties them together."""

from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.console import say
from servetune.tuner.base.files import absolute
from servetune.tuner.base.text import literal, quoted
from servetune.tuner.cli.hydra_app.composition import given_config
from servetune.tuner.cli.hydra_app.task import Task
from servetune.tuner.cli.overrides import key_of
from servetune.tuner.cli.table import COMMANDS
from servetune.tuner.jobs import run_folder

if TYPE_CHECKING:
    from servetune.tuner.cli.sweep_run import Sweep


def run_sweep(hydra: Hydra, name: str, overrides: list[str], task: Task) -> list[int]:
    shared = hydra.compose_config(name, overrides, RunMode.MULTIRUN)
    out = absolute(Path(str(shared.out or run_folder.new_run_folder(shared.home, task.command))))
    run_folder.check_unused(out, sweep=True, resuming=COMMANDS[task.command].resumes)
    # Hydra composes the jobs only after it has written to `out`.
    parsed = OverridesParser.create(hydra.config_loader).parse_overrides(overrides)
    jobs = [
        hydra.compose_config(name, job, RunMode.RUN)
        for (job,) in BasicSweeper.split_arguments(parsed, max_batch_size=1)
    ]
    swept = [override.key_or_group for override in parsed if override.is_sweep_override()]
    swept += [key for key in shared.hydra.sweeper.get("params") or () if key not in map(key_of, overrides)]
    layout = [f"hydra.sweep.dir={quoted(literal(str(out)))}", "hydra.mode=MULTIRUN"]
    # The Ray launcher would set a size, which Ray refuses when it joins a cluster.
    ray_options = OmegaConf.select(shared, "hydra.launcher.ray.init")
    if ray_options is not None and "object_store_memory" not in ray_options:
        layout.append("+hydra.launcher.ray.init.object_store_memory=null")
    with _parent(task.command, jobs, out, swept) as sweep:
        task = replace(task, parent=sweep.tracked.key if sweep else None, swept=tuple(swept))
        ended = [job for batch in hydra.multirun(name, task, [*overrides, *layout]) for job in batch]
        if sweep:
            sweep.conclude([(task.label(job.overrides), job.return_value) for job in ended])
    say(f"The sweep's jobs are in {out}")
    if (out / "report.html").exists():
        say(f"Its report is {out / 'report.html'}")
    return [job.return_value for job in ended]


def _parent(
    command: str, jobs: list[DictConfig], out: Path, swept: list[str]
) -> AbstractContextManager["Sweep | None"]:
    """In the stores of the first job whose config is good. With no such job, nothing is stored."""
    for job in jobs if COMMANDS[command].is_tracked else ():
        with suppress(BadInput, OmegaConfBaseException):
            own_keys = [str(key) for key in job if key != "hydra"]
            values: Any = OmegaConf.to_container(OmegaConf.masked_copy(job, own_keys), resolve=True)
            given = given_config(values | {"out": str(out)})
            from servetune.tuner.cli.sweep_run import open_sweep  # MLflow takes seconds to import

            return open_sweep(command, given, swept)
    return nullcontext()
