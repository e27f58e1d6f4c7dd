"""From a command's arguments to its job, its sweep, or a printed config.

`hydra.main` turns every error into exit code 1 and drops the jobs' results, so this drives the same
machinery one level down.
"""

import argparse
from pathlib import Path

from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.files import absolute
from servetune.tuner.cli.hydra_app.composition import explained
from servetune.tuner.cli.hydra_app.credentials import forgetting_secrets, without_credentials
from servetune.tuner.cli.hydra_app.multirun import run_sweep
from servetune.tuner.cli.hydra_app.task import Task
from servetune.tuner.cli.hydra_app.yml_files import read_yml_files
from servetune.tuner.cli.overrides import key_of, quote_paths
from servetune.tuner.cli.table import COMMANDS


def dispatch(command: str, arguments: list[str]) -> list[int]:
    """Runs what the arguments ask for, and returns each job's exit code."""
    parser = get_args_parser()
    parser.prog, parser.usage = f"servetune {command}", "%(prog)s [Hydra flags] [key=value ...]"
    args = parser.parse_intermixed_args(arguments)
    overrides = [quote_paths(override, args.multirun) for override in args.overrides]
    name = args.config_name or "config"
    try:
        with explained(), forgetting_secrets():
            hydra = _create_hydra(args)
            sweeping = args.multirun or _asks_for_a_sweep(hydra, args, name, overrides)
            if sweeping and COMMANDS[command].serves:
                raise BadInput(f"`{command}` runs one config until it is stopped. Leave out -m.")
            if sweeping or args.cfg or args.info:
                overrides = without_credentials(hydra, name, overrides)
            if _show(hydra, parser, args, name, overrides):
                return []
            task = Task(command, Path.cwd())
            if sweeping:
                return run_sweep(hydra, name, overrides, task)
            return [hydra.run(name, task, [*overrides, "hydra.mode=RUN"]).return_value]
    finally:
        GlobalHydra.instance().clear()


def _create_hydra(args: argparse.Namespace) -> Hydra:
    version.setbase("1.3")
    read_yml_files()
    search_path = create_config_search_path("pkg://servetune.conf")
    for folder in filter(None, (args.config_path, args.config_dir)):
        if not absolute(Path(folder)).is_dir():
            raise BadInput(f"--config-dir: {folder} is not a folder. Name the folder that holds the config.")
        search_path.prepend("command-line", f"file://{absolute(Path(folder))}", SearchPathQuery("schema"))
    return Hydra.create_main_hydra2("servetune", search_path)


def _asks_for_a_sweep(hydra: Hydra, args: argparse.Namespace, name: str, overrides: list[str]) -> bool:
    """Composing takes a third of a second, so it is left out where nothing can have set hydra.mode."""
    names_a_file = args.config_name or args.config_dir or args.config_path
    may_set_it = names_a_file or any(key_of(each).startswith(("experiment", "hydra")) for each in overrides)
    return bool(may_set_it) and hydra.get_mode(name, overrides) == RunMode.MULTIRUN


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
