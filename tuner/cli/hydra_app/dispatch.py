"""Hydra: from a command line to plain dictionaries, one for each job.

`hydra.main` turns every error into exit code 1 and drops the jobs' results, so this drives the same
machinery one level down.
"""

import argparse
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, chdir, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.console import say
from servetune.tuner.base.urls import URL_KEYS, redacted, with_urls_redacted
from servetune.tuner.cli.overrides import as_typed, key_of, quote_paths, quoted
from servetune.tuner.config import auto
from servetune.tuner.config.schema import absolute, flatten
from servetune.tuner.config.validation import unknown_key
from servetune.tuner.exports.native import literal
from servetune.tuner.jobs import run_folder
from servetune.tuner.jobs.run_labels import SweepMember, sweep_member

if TYPE_CHECKING:
    from servetune.tuner.cli.sweep_run import Sweep

_UNTRACKED = ("export", "report", "export-draft", "kv-size", "ui", "sync")

# Takes the command, and a function that gives the job's config. Returns the job's exit code.
JobRunner = Callable[[str, Callable[[], dict[str, Any]]], int]


def dispatch(command: str, arguments: list[str], run_job: JobRunner) -> list[int]:
    """Runs what the arguments ask for, and returns each job's exit code."""
    parser = get_args_parser()
    parser.prog, parser.usage = f"servetune {command}", "%(prog)s [Hydra flags] [key=value ...]"
    args = parser.parse_intermixed_args(arguments)
    overrides = [quote_paths(override, args.multirun) for override in args.overrides]
    name = args.config_name or "config"
    try:
        with _explained():
            hydra = _create_hydra(args)
            sweeping = args.multirun or hydra.get_mode(name, overrides) == RunMode.MULTIRUN
            if sweeping or args.cfg or args.info:
                overrides = _without_credentials(hydra, name, overrides)
            if _show(hydra, parser, args, name, overrides):
                return []
            task = _Task(command, run_job, Path.cwd())
            if sweeping:
                return _sweep(hydra, name, overrides, task)
            return [hydra.run(name, task, [*overrides, "hydra.mode=RUN"]).return_value]
    finally:
        GlobalHydra.instance().clear()


def _create_hydra(args: argparse.Namespace) -> Hydra:
    version.setbase("1.3")
    search_path = create_config_search_path("pkg://servetune.conf")
    for folder in filter(None, (args.config_path, args.config_dir)):
        if not absolute(Path(folder)).is_dir():
            raise BadInput(f"--config-dir: {folder} is not a folder. Name the folder that holds the config.")
        search_path.prepend("command-line", f"file://{absolute(Path(folder))}", SearchPathQuery("schema"))
    return Hydra.create_main_hydra2("servetune", search_path)


def _without_credentials(hydra: Hydra, name: str, overrides: list[str]) -> list[str]:
    """Hydra and its launchers print and save what they are given, so such URLs go by the environment."""
    values: Any = OmegaConf.to_container(hydra.compose_config(name, overrides, RunMode.MULTIRUN))
    for key, url in flatten(values).items():
        if key in URL_KEYS and isinstance(url, str) and "${" not in url and redacted(url) != url:
            os.environ[variable := f"SERVETUNE_{key.upper().replace('.', '_')}"] = url
            overrides = [*(o for o in overrides if key_of(o) != key), f"{key}='${{oc.env:{variable}}}'"]
    return overrides


def _show(
    hydra: Hydra, parser: argparse.ArgumentParser, args: argparse.Namespace, name: str, overrides: list[str]
) -> bool:
    """Answers the flags that print and run nothing."""
    if args.hydra_help:
        hydra.hydra_help(name, parser, args)
    elif args.cfg:
        hydra.show_cfg(name, overrides, args.cfg, args.package, args.resolve)
    elif args.info:
        hydra.show_info(args.info, name, overrides)
    elif args.shell_completion or args.experimental_rerun or args.resolve:
        raise BadInput(
            "--shell-completion and --experimental-rerun are not offered, and --resolve needs --cfg."
        )
    else:
        return False
    return True


def _sweep(hydra: Hydra, name: str, overrides: list[str], task: "_Task") -> list[int]:
    shared = hydra.compose_config(name, overrides, RunMode.MULTIRUN)
    out = absolute(Path(str(shared.out or auto.new_run_folder(shared.home, task.command))))
    run_folder.check_unused(out, sweep=True, resuming=task.command == "tune")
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
    for job in jobs if command not in _UNTRACKED else ():
        with suppress(BadInput, OmegaConfBaseException):
            given: Any = OmegaConf.to_container(
                OmegaConf.masked_copy(job, [str(k) for k in job if k != "hydra"]), resolve=True
            )
            config = auto.settle(given | {"out": str(out)})
            from servetune.tuner.cli.sweep_run import open_sweep  # MLflow takes seconds to import

            return open_sweep(command, config, given, swept)
    return nullcontext()


@dataclass(frozen=True)
class _Task:
    """One job. A launcher may send it to another process."""

    command: str
    run_job: JobRunner
    folder: Path  # where the command was typed: Ray starts a job elsewhere
    parent: str | None = None  # the key of its sweep's run
    swept: tuple[str, ...] = ()

    def __call__(self, composed: DictConfig) -> int:
        token = sweep_member.set(SweepMember(self.parent, self.label(_typed_overrides())))
        try:
            with chdir(self.folder):
                return self.run_job(self.command, lambda: self._values(composed))
        finally:
            sweep_member.reset(token)

    def label(self, overrides: Iterable[str]) -> str:
        return with_urls_redacted(" ".join(o for o in overrides if key_of(o) in self.swept))

    def _values(self, composed: DictConfig) -> dict[str, Any]:
        hydra = HydraConfig.get()
        with _explained():
            values = _plain(composed, _typed_overrides())
        if hydra.mode == RunMode.MULTIRUN:
            say(f"Job {hydra.job.num}: {with_urls_redacted(' '.join(_typed_overrides()))}", "bold")
            values["out"] = hydra.runtime.output_dir
            if isinstance(search := values.get("search"), dict) and search.get("study"):
                search["study"] = f"{search['study']}/{hydra.job.num}"
        elif values.get("out") is None:
            values["out"] = str(auto.new_run_folder(values.get("home"), self.command))
        return values


def _typed_overrides() -> list[str]:
    """The running job's. Reading them plainly would resolve `${oc.env:...}`, and so reveal what it hides."""
    overrides: Any = OmegaConf.to_container(HydraConfig.get().overrides.task)
    return overrides


def typed_keys() -> list[str]:
    """The keys and groups on the running job's command line."""
    return list(map(key_of, _typed_overrides()))


def recompose(key: str, value: object, named_in: str) -> dict[str, Any]:
    """The running job's config, with another value for a key or another option for a group.

    A tile table is found relative to the config file that sets `named_in`.
    """
    hydra = HydraConfig.get()
    overrides = [override for override in _typed_overrides() if key_of(override) != key]
    if key == "gemm.tiles":
        value = _tile_table(value, named_in, overrides)
    overrides.append(f"{key}={quoted(literal(value)) if isinstance(value, str) else as_typed(value)}")
    with _explained():
        composed = _loader().load_configuration(hydra.job.config_name, overrides, RunMode.RUN)
        with open_dict(composed):
            del composed["hydra"]
        return _plain(composed, overrides)


def _plain(composed: DictConfig, overrides: list[str]) -> dict[str, Any]:
    values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    if isinstance(gemm := values.get("gemm"), dict) and "tiles" in gemm:
        gemm["tiles"] = _tile_table(gemm["tiles"], "gemm.tiles", overrides)
    return values


def _tile_table(value: object, key: str, overrides: list[str]) -> object:
    if not isinstance(value, str) or value == "shipped":
        return value
    return str(absolute(_folder_that_sets(key, overrides) / Path(value).expanduser()))


def _loader() -> ConfigLoaderImpl:
    """For the running job, which a launcher may have sent to a process that has no Hydra of its own."""
    search_path = ConfigSearchPathImpl()
    for source in HydraConfig.get().runtime.config_sources:
        search_path.append(source.provider, f"{source.schema}://{source.path}")
    return ConfigLoaderImpl(search_path)


def _folder_that_sets(key: str, overrides: list[str]) -> Path:
    """The folder of the last config file that sets `key`; for the command line, the current folder."""
    if key in map(key_of, overrides):
        return Path()
    hydra, loader = HydraConfig.get(), _loader()
    for default in reversed(
        loader.compute_defaults_list(hydra.job.config_name, overrides, RunMode.RUN).defaults
    ):
        loaded = loader.repository.load_config(str(default.config_path))
        if loaded and loaded.path.startswith("file://"):
            within = key.removeprefix(f"{default.package}.")
            if OmegaConf.select(loaded.config, within, throw_on_resolution_failure=False) is not None:
                return Path(loaded.path.removeprefix("file://"), str(default.config_path)).parent
    return Path()


@contextmanager
def _explained() -> Iterator[None]:
    """Hydra's own messages suggest mends that do not apply here, or run to a page."""
    try:
        yield
    except MissingConfigException as error:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        if group and error.options:
            raise BadInput(
                f"{group}: {option!r} is not valid. Use one of {', '.join(error.options)}."
            ) from None
        first_line = str(error).splitlines()[0].split(". Check")[0]
        raise BadInput(f"{first_line}. Check --config-dir and --config-name.") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        if unknown := re.match(r"Could not override '([^']*)'\.\s+To append to your config", str(error)):
            raise unknown_key(unknown[1]) from None
        causes = (str(cause).split("\nSee http")[0] for cause in (error, error.__cause__) if cause)
        raise BadInput("The config cannot be read: " + " ".join(": ".join(causes).split())) from None
