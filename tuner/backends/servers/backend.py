"""An OpenAI-compatible server: the one at backend.url, or one that it starts."""

import asyncio
import math
import platform
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import servetune
from servetune.runtime.base.errors import BadInput
from servetune.runtime.base.notices import Notice
from servetune.runtime.drafts.head_keys import head_context_warning
from servetune.tuner.backends.base import Backend, BackendRequest
from servetune.tuner.backends.builtin import expand_head
from servetune.tuner.backends.servers.caching import unsalted_note
from servetune.tuner.backends.servers.client_pool import ClientPool
from servetune.tuner.backends.servers.clients import Clients
from servetune.tuner.backends.servers.dialects import DIALECTS, Dialect
from servetune.tuner.backends.servers.endpoint import Endpoint, ServerFault, connected
from servetune.tuner.backends.servers.flag_check import FlagCheck, flag_names
from servetune.tuner.backends.servers.launch import check_startable, version_to_start
from servetune.tuner.backends.servers.measuring import measure_server
from servetune.tuner.backends.servers.probes import ServerProbes, unquantized_answers
from servetune.tuner.backends.servers.readiness import check_running, served_name, until_ready
from servetune.tuner.backends.servers.started import StartedServers
from servetune.tuner.config.capabilities import Capabilities
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serving import DraftConfig, ModelConfig
from servetune.tuner.exports.deployment import Deployment, Export
from servetune.tuner.exports.engines import EXPORTERS, export_for
from servetune.tuner.exports.heads import Head, own_head, servable_head
from servetune.tuner.processes.calls import Call, call_of
from servetune.tuner.processes.services import TextService
from servetune.tuner.processes.visible_gpus import visible_gpus
from servetune.tuner.processes.worker import TEXT_MODULE, Worker, WorkerFault
from servetune.tuner.traffic.conversation import Conversation
from servetune.tuner.traffic.sampling import unapplied
from servetune.tuner.traffic.workloads import prompts_digest
from servetune.tuner.trials.failure import Failure, RunFailed
from servetune.tuner.trials.measurement import Environment, Measurement
from servetune.tuner.trials.trial import Checkpoint, Loaded, Progress, Trial

_NO_INSIGHT = (
    "A server does not tell which graph ran a step. The gates acceptance_length/SIZE, acceptance by graph "
    "size, step counts and memory figures are left out."
)
_NO_COUNTS = "backend=openai gives no acceptance. If it is vllm, sglang, trtllm or servetune, name that."


_Answer = TypeVar("_Answer")


class ServerBackend(Backend):
    def __init__(self, request: BackendRequest, capabilities: Capabilities) -> None:
        config, wanted_device, self.capabilities = request.config, request.device, capabilities
        self._held = ExitStack()
        self._text = self._held.enter_context(closing(Worker(config.kernel_cache, TEXT_MODULE)))
        self._workloads: dict[str, list[Conversation]] = {}  # by the config that was loaded
        self._probes: dict[str, ServerProbes] = {}  # by the config that was loaded
        self._wanted_device = wanted_device
        self._clients = self._held.enter_context(closing(ClientPool()))
        self._servers = self._held.enter_context(StartedServers(self._deployment))
        self._flag_checks: dict[object, FlagCheck] = {}  # by what starts the engine
        self._checkpoints: dict[str, Checkpoint] = {}
        self._heads: dict[object, Head | None] = {}
        self._gpus = [] if config.backend.url or wanted_device == "cpu" else visible_gpus()
        if config.backend.url:
            on_gpu, device = wanted_device != "cpu", f"the device behind {config.backend.url}"
        elif wanted_device == "cuda" and not self._gpus:
            raise BadInput("device: nvidia-smi finds no GPU. Use device=cpu.")
        else:
            on_gpu, device = (
                bool(self._gpus),
                self._gpus[0].name if self._gpus else f"CPU ({platform.machine()})",
            )
        versions = {"servetune": servetune.__version__, "python": platform.python_version()}
        self.environment = Environment(
            config.backend.name, "cuda" if on_gpu else "cpu", device, None, versions
        )

    def close(self) -> None:
        self._held.close()

    @property
    def starts(self) -> int:  # type: ignore[override]
        return self._servers.starts

    def stop_server(self) -> None:
        self._servers.stop()

    def check_flags(self, config: Config, section: str) -> None:
        self._flag_check(config).check_names(section, flag_names(self._deployment(config)))

    def refusal(self, config: Config) -> str | None:
        if 0 < len(self._gpus) <= max(config.gpus):
            return f"it needs {max(config.gpus) + 1} GPUs, and {len(self._gpus)} are visible"
        return self._flag_check(config).refusal(self._deployment(config))

    def graph_tokens(self, config: Config) -> int | None:
        return self._flag_check(config).graph_tokens(self._deployment(config))

    def _flag_check(self, config: Config) -> FlagCheck:
        key = config.backend.name, config.backend.command
        if key not in self._flag_checks:
            self._flag_checks[key] = self._held.enter_context(closing(FlagCheck(self._deployment(config))))
        return self._flag_checks[key]

    def lock_gpus(self, config: Config) -> None:
        self._text.lock_gpus([gpu.id for index, gpu in enumerate(self._gpus) if index in config.gpus])

    def checkpoint(self, model: ModelConfig) -> Checkpoint:
        return self._ask(call_of(TextService.checkpoint, model))

    def head_commit(self, draft: DraftConfig) -> str | None:
        return self._ask(call_of(TextService.head_commit, draft))

    def load(self, config: Config) -> Loaded:
        if config.backend.url:
            asyncio.run(check_running(config))
        check_startable(config)
        self.lock_gpus(config)
        checkpoint = self.checkpoint(config.model)
        self._checkpoints[config.model.path] = checkpoint
        if config.backend.args:
            self.check_flags(config, "backend.args")
        conversations, notes = self._ask(call_of(TextService.conversations, config))
        self._workloads[config.model_dump_json()] = conversations
        dialect = DIALECTS[config.backend.name]
        notes = (*notes, *_on_row_settings(conversations, dialect))
        own_eval = self._ask(call_of(TextService.own_eval, config))
        if own_eval:
            notes = (*notes, *own_eval.notices, *_on_row_settings(own_eval.conversations, dialect))
        expected = unquantized_answers(config, self._wanted_device) if config.probes.logit_requests else ()
        self._probes[config.model_dump_json()] = ServerProbes(own_eval, expected)
        caveats = unsalted_note(config, dialect) if config.backend.url else self._export(config).caveats
        head = None if config.backend.url else self._deployment(config).head
        longest = max(each.longest for each in conversations)
        if head and head.context_limit and longest > head.context_limit:
            notes = (*notes, head_context_warning(longest, head.context_limit))
        return Loaded(
            prompts_digest=prompts_digest(conversations),
            stored_as=checkpoint.stored_as,
            model_type=checkpoint.model_type,
            notes=(*notes, _NO_INSIGHT if self.capabilities.counts_drafts else _NO_COUNTS, *caveats),
            eval_digest=own_eval.digest if own_eval else None,
        )

    def cannot_vary(self, first: Config, other: Config) -> str | None:
        if (first.workload, first.backend) != (other.workload, other.backend):
            return None
        if other.backend.url:
            salts = DIALECTS[other.backend.name].takes_cache_salt
            if salts and first.kv.prefix_cache != other.kv.prefix_cache:
                return None
            return "the server at backend.url keeps the settings that it was started with"
        if other.arm.name != "aggregated" and not self.capabilities.can_vary("arm.name"):
            return "servetune starts no disaggregated roles"
        if self._export(first).programs == self._export(other).programs:
            return f"{EXPORTERS[other.backend.name].title} gets the same settings for both"
        return None

    def measure(
        self, trial: Trial, progress: Progress, give_up_after_s: float = math.inf
    ) -> Measurement | Failure:
        backend = trial.config.backend
        if not trial.config.gpus <= trial.loaded_config.gpus:
            self.lock_gpus(trial.config)

        async def on(endpoint: Endpoint) -> Measurement | Failure:
            return await self._measure(trial, endpoint, progress, give_up_after_s)

        async def on_the_running_one(url: str) -> Measurement | Failure:
            async with connected(url, DIALECTS[backend.name], backend.metrics_url) as endpoint:
                await until_ready(endpoint, trial.config, lambda: None)
                return await on(endpoint)

        try:
            return (
                asyncio.run(on_the_running_one(backend.url))
                if backend.url
                else self._servers.measure(trial, on)
            )
        except (ServerFault, WorkerFault, BadInput) as fault:  # the user's own config was checked at load
            return Failure(str(fault))

    async def _measure(
        self, trial: Trial, endpoint: Endpoint, progress: Progress, give_up_after_s: float
    ) -> Measurement | Failure:
        config, engine = trial.config, trial.config.backend.name
        name, version = await served_name(endpoint, config), await endpoint.version()
        versions = self.environment.versions | ({engine: version} if version else {})
        environment = replace(self.environment, backend=engine, versions=versions)
        clients = Clients(endpoint, name, config, partial(self._encode, config.model))
        loaded = trial.loaded_config.model_dump_json()
        outcome = await measure_server(
            self._clients, clients, trial, self._workloads[loaded], environment, progress, give_up_after_s
        )
        if isinstance(outcome, Failure) or trial.is_only_timed:
            return outcome
        return await self._probes[loaded].added_to(outcome, self._clients, clients)

    def _export(self, config: Config) -> Export:
        return export_for(EXPORTERS[config.backend.name], self._deployment(config), version_to_start(config))

    def _deployment(self, config: Config) -> Deployment:
        draft = config.draft
        is_ours = EXPORTERS[config.backend.name].is_ours
        key = config.model.path, draft.name, draft.path, draft.layer_ids, bool(draft.tokens), is_ours
        checkpoint = self._checkpoints[config.model.path]
        if key not in self._heads:
            folder = Path(self._held.enter_context(TemporaryDirectory(prefix="servetune-")), "head")
            self._heads[key] = (
                own_head(config) if is_ours else servable_head(config, folder, partial(expand_head, config))
            )
        return Deployment(config, self._heads[key], checkpoint.stored_as, checkpoint.model_type)

    def _encode(self, model: ModelConfig, text: str) -> list[int]:
        return self._ask(call_of(TextService.encode, model, text))

    def _ask(self, call: Call[_Answer]) -> _Answer:
        try:
            return self._text.call(call)
        except WorkerFault as fault:
            raise RunFailed(str(fault)) from None


def _on_row_settings(conversations: list[Conversation], dialect: Dialect) -> list[Notice]:
    notices = unapplied(
        conversations, dialect.row_settings | ({"cache_salt"} if dialect.takes_cache_salt else set())
    )
    sent = {name for conversation in conversations for turn in conversation.turns for name in turn.settings}
    if unsure := ", ".join(sorted(sent & dialect.unsure_settings)):
        notices.append(f"The requests hold {unsure}, which OpenAI's API lacks, and the server may ignore.")
    return notices
