"""One job, from the config that Hydra composed to its exit code."""

from collections.abc import Iterable
from contextlib import chdir
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from servetune.tuner.base.console import say
from servetune.tuner.base.urls import with_urls_redacted
from servetune.tuner.cli.exit_codes import DONE, exit_code_of
from servetune.tuner.cli.hydra_app.composition import (
    explained,
    given_config,
    plain_values,
    recompose,
    typed_overrides,
)
from servetune.tuner.cli.overrides import key_of
from servetune.tuner.cli.table import COMMANDS
from servetune.tuner.config.given import GivenConfig
from servetune.tuner.config.tree import Tree
from servetune.tuner.jobs import run_folder
from servetune.tuner.jobs.invocation import Invocation, SweepMember


@dataclass(frozen=True)
class Task:
    """A launcher may send it to another process."""

    command: str
    folder: Path  # where the command was typed: Ray starts a job elsewhere
    parent: str | None = None  # the key of its sweep's run
    swept: tuple[str, ...] = ()

    def __call__(self, composed: DictConfig) -> int:
        with chdir(self.folder):
            return exit_code_of(lambda: self._run(composed))

    def label(self, overrides: Iterable[str]) -> str:
        return with_urls_redacted(" ".join(o for o in overrides if key_of(o) in self.swept))

    def _run(self, composed: DictConfig) -> int:
        values, typed = self._values(composed), typed_overrides()

        def recomposed(key: str, value: object, named_in: str) -> GivenConfig:
            return given_config(recompose(key, value, named_in) | {"out": values["out"]})

        # Most bad input is refused here, before the seconds that the command's imports take.
        given, member = given_config(values), SweepMember(self.parent, self.label(typed))
        module = import_module(f"servetune.tuner.commands.{COMMANDS[self.command].module}")
        module.run(Invocation(self.command, given, list(map(key_of, typed)), recomposed, member))
        return DONE

    def _values(self, composed: DictConfig) -> dict[str, Any]:
        hydra = HydraConfig.get()
        with explained():
            values = plain_values(composed, typed_overrides())
        if hydra.mode == RunMode.MULTIRUN:
            say(f"Job {hydra.job.num}: {with_urls_redacted(' '.join(typed_overrides()))}", "bold")
            values["out"] = hydra.runtime.output_dir
            if study := Tree(values).get("search.study"):
                values["search"]["study"] = f"{study}/{hydra.job.num}"
        elif values.get("out") is None:
            values["out"] = str(run_folder.new_run_folder(values.get("home"), self.command))
        return values
