"""What an engine's own argument code says of a config, without starting a server."""

import json
import re
from collections.abc import Collection, Iterable
from contextlib import ExitStack, closing, suppress
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.tuner.backends.servers.dialects import DIALECTS
from servetune.tuner.backends.servers.launch import command_line, environment_of, program_of, start_words
from servetune.tuner.backends.servers.plugin_path import with_our_plugin
from servetune.tuner.base.console import say
from servetune.tuner.base.secrets import masked
from servetune.tuner.base.text import suggestion
from servetune.tuner.exports.deployment import Deployment
from servetune.tuner.exports.engines import EXPORTERS
from servetune.tuner.processes.calls import call_of
from servetune.tuner.processes.dialogue import Dialogue
from servetune.tuner.processes.worker import Worker, WorkerFault
from servetune.vllm_plugin.names import ANSWER_MARK, QUESTIONS_VARIABLE

_LONGEST_WAIT_S = 240  # an engine's imports take most of a minute, and longer the first time
_LONGEST_REFUSAL = 400
_A_SLIP = 0.9  # two real flags are never this alike


class FlagCheck:
    """The engine is asked when there is first a need, and one process then answers all questions."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment, self._held = deployment, ExitStack()
        self._dialect = DIALECTS[deployment.config.backend.name]
        self._worker = self._held.enter_context(
            closing(Worker(deployment.config.kernel_cache, Dialogue.__module__, "engine's parser"))
        )
        self._takes_questions = False

    def close(self) -> None:
        self._held.close()

    def check_names(self, section: str, names: Iterable[str]) -> None:
        """`section` is what stands before a name in the config."""
        dialect = self._dialect
        for name in (name for name in names if self._spelling(name) not in dialect.common_flags):
            if self._flags and self._spelling(name) not in self._flags:
                raise BadInput(
                    f"{section}.{name}: {dialect.title} has no such flag.{suggestion(name, self._flags)}"
                )
            if not self._flags and (near := get_close_matches(name, dialect.common_flags, 1, _A_SLIP)):
                raise BadInput(f"{section}.{name} looks misspelt. Did you mean {near[0]}?")

    def refusal(self, deployment: Deployment) -> str | None:
        """None also if the engine cannot say."""
        refusal = self._answer(deployment).get("refusal")
        return refusal and masked(" ".join(refusal.split()))[:_LONGEST_REFUSAL].rstrip(".")

    def graph_tokens(self, deployment: Deployment) -> int | None:
        """None if the engine refuses the config, or cannot say."""
        return self._answer(deployment).get("graph_tokens")

    def _answer(self, deployment: Deployment) -> dict[str, Any]:
        if not (self._dialect.loads_our_plugin and self._flags and self._takes_questions):
            return {}
        with TemporaryDirectory(prefix="servetune-") as folder, suppress(WorkerFault):
            arguments = command_line(deployment, Path(folder))[len(start_words(deployment)) :]
            answer = self._worker.call(call_of(Dialogue.ask, json.dumps(arguments)), _LONGEST_WAIT_S)
            if answer:
                return dict(json.loads(answer))
        self._takes_questions = False
        return {}

    def _spelling(self, name: str) -> str:
        return name.replace("_", "-") if self._dialect.takes_underscores else name

    @cached_property
    def _flags(self) -> Collection[str]:
        """Empty if the command does not list them, as a wrapper's help would not."""
        deployment, dialect = self._deployment, self._dialect
        say(f"Asking {dialect.title} about its flags")
        environment = environment_of(deployment.config, program_of(deployment))
        if dialect.loads_our_plugin:
            environment = self._held.enter_context(with_our_plugin(environment | {QUESTIONS_VARIABLE: "1"}))
        command = [*start_words(deployment), *dialect.help_arguments]
        try:
            printed, answer = self._worker.call(
                call_of(Dialogue.start, command, environment, ANSWER_MARK), _LONGEST_WAIT_S
            )
        except WorkerFault:
            return ()
        self._takes_questions = answer is not None
        listed = re.findall(r"(?<![\w-])--(\w[\w-]*)", answer or printed)
        flags = {self._spelling(name) for name in listed}
        return flags if flags.issuperset(dialect.common_flags[:2]) else ()


def flag_names(deployment: Deployment) -> list[str]:
    """Of backend.args, without those that go in the engine's file."""
    takes_json = EXPORTERS[deployment.config.backend.name].takes_json_flags
    return [
        name
        for name, value in deployment.config.backend.args.items()
        if takes_json or not isinstance(value, dict)
    ]
