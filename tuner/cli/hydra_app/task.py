"""One job, from the config that Hydra composed to its exit code."""

from contextlib import AbstractContextManager, chdir, nullcontext
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base import interrupts
from servetune.tuner.base.console import say
from servetune.tuner.base.disk import DiskFull
from servetune.tuner.base.files import absolute, check_writable
from servetune.tuner.base.garbage import without_collections
from servetune.tuner.base.secrets import masked
from servetune.tuner.cli.exit_codes import DONE, FAILED, INTERRUPTED, exit_code_of, say_error
from servetune.tuner.cli.hydra_app.composition import (
    explained,
    given_config,
    plain_values,
    recompose,
    typed_overrides,
)
from servetune.tuner.cli.hydra_app.sweep_plan import label_of
from servetune.tuner.cli.outcome import outcome
from servetune.tuner.cli.overrides import key_of
from servetune.tuner.cli.served_config import for_a_server
from servetune.tuner.cli.sweep_jobs import JobOfASweep, check_outside_a_sweep
from servetune.tuner.cli.table import COMMANDS
from servetune.tuner.config.given import GivenConfig
from servetune.tuner.config.tree import Tree
from servetune.tuner.jobs import run_folder
from servetune.tuner.jobs.folder_lock import holding
from servetune.tuner.jobs.invocation import Invocation, SweepMember
from servetune.tuner.stores.sweep_progress import SweepProgress


class SweepStopped(BaseException):
    """Hydra would keep an Exception for later, and go on to the next job."""

    def __init__(self, reason: Exception) -> None:
        self.reason = reason


@dataclass(frozen=True)
class Task:
    """A launcher may send it to another process."""

    command: str
    folder: Path  # where the command was typed: Ray starts a job elsewhere
    sweep_out: Path | None = None
    parent: str | None = None  # the key of its sweep's run
    swept: tuple[str, ...] = ()

    def __call__(self, composed: DictConfig) -> int:
        is_launched = not interrupts.are_handled()  # in another process than the command's
        with interrupts.handled(), chdir(self.folder):
            try:
                return exit_code_of(lambda: self._run_once(composed))
            except DiskFull as full:
                if self.sweep_out and not is_launched:
                    raise SweepStopped(full) from None
                say_error(full)
                return FAILED
            except KeyboardInterrupt:
                if not is_launched:
                    raise
                say("servetune: interrupted")
                return INTERRUPTED

    def _run_once(self, composed: DictConfig) -> int:
        if not self.sweep_out:
            return self._run(composed)
        hydra = HydraConfig.get()
        job = JobOfASweep(SweepProgress(self.sweep_out), hydra.job.num, Path(hydra.runtime.output_dir))
        return job.run_once(lambda: self._run(composed))

    def _run(self, composed: DictConfig) -> int:
        values, typed = self._values(composed), typed_overrides()
        typed_keys = list(map(key_of, typed))
        if COMMANDS[self.command].serves:
            values = for_a_server(values, typed_keys)
        for key, value in COMMANDS[self.command].fixes.items():
            if key in typed_keys and Tree(values).get(key) != value:
                raise BadInput(f"{key} has no effect on `{self.command}`. Leave it out.")
            Tree(values).set(key, value)

        def recomposed(key: str, value: object, named_in: str) -> GivenConfig:
            return given_config(recompose(key, value, named_in) | {"out": values["out"]})

        # Most bad input is refused here, before the seconds that the command's imports take.
        given = given_config(values)
        member = SweepMember(self.parent, label_of(typed, self.swept))
        if not self.sweep_out:
            outcome.folder = self._folder(given, typed_keys)
        with self._holding_its_folder(given, typed_keys):
            with without_collections():
                module = import_module(f"servetune.tuner.commands.{COMMANDS[self.command].module}")
            module.run(Invocation(self.command, given, typed_keys, recomposed, member))
        return DONE

    def _folder(self, given: GivenConfig, typed_keys: list[str]) -> Path | None:
        key = COMMANDS[self.command].writes_to
        if key and key != "out" and "out" not in typed_keys:
            return absolute(Path(given.as_given(key))) if given.as_given(key) else None
        return given.provisional.out if key else None

    def _holding_its_folder(self, given: GivenConfig, typed_keys: list[str]) -> AbstractContextManager[None]:
        key, config = COMMANDS[self.command].writes_to, given.provisional
        if key and key != "out" and "out" not in typed_keys:
            folder = self._folder(given, typed_keys)
            return holding(folder, key) if folder and folder.is_dir() else nullcontext()
        if not key or self.sweep_out:  # a sweep's job holds its `out` already
            return nullcontext()
        if config.out.is_relative_to(config.home):
            check_writable("home", config.home)
        check_outside_a_sweep(config.out)
        return holding(config.out)

    def _values(self, composed: DictConfig) -> dict[str, Any]:
        hydra = HydraConfig.get()
        with explained():
            values = plain_values(composed, typed_overrides())
        if hydra.mode == RunMode.MULTIRUN:
            say(f"Job {hydra.job.num}: {masked(' '.join(typed_overrides()))}", "bold")
            values["out"] = hydra.runtime.output_dir
            if study := Tree(values).get("search.study"):
                values["search"]["study"] = f"{study}/{hydra.job.num}"
            # Jobs with other settings would look like steps in one series.
            apart = [key for key in self.swept if key != "seed" and not key.startswith("tracking.")]
            if apart and (series := Tree(values).get("tracking.series")):
                values["tracking"]["series"] = f"{series}/{label_of(typed_overrides(), apart)}"
        elif values.get("out") is None:
            values["out"] = str(run_folder.new_run_folder(values.get("home"), self.command))
        return values
