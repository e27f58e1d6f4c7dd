"""An OpenAI-compatible server: the one at backend.url, or one that is started for each trial."""

import asyncio
import math
import platform
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import TypeVar

import servetune
from servetune.runtime.base.errors import BadInput
from servetune.runtime.drafts.head_keys import head_context_warning
from servetune.tuner.backends.base import Backend, BackendRequest
from servetune.tuner.backends.builtin import expand_head
from servetune.tuner.backends.servers.clients import Clients
from servetune.tuner.backends.servers.dialects import DIALECTS
from servetune.tuner.backends.servers.endpoint import Endpoint, ServerFault, connected
from servetune.tuner.backends.servers.launch import check_startable, started, version_to_start
from servetune.tuner.backends.servers.measuring import measure_server
from servetune.tuner.base.console import say
from servetune.tuner.config.capabilities import Capabilities
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serving import DraftConfig, ModelConfig
from servetune.tuner.exports.deployment import Deployment, Export
from servetune.tuner.exports.engines import EXPORTERS, export_for
from servetune.tuner.exports.heads import Head, servable_head
from servetune.tuner.processes.calls import Call, call_of
from servetune.tuner.processes.services import TextService
from servetune.tuner.processes.visible_gpus import visible_gpus
from servetune.tuner.processes.worker import TEXT_MODULE, Worker, WorkerFault
from servetune.tuner.traffic.workloads import Conversation, prompts_digest
from servetune.tuner.trials.failure import Failure, RunFailed
from servetune.tuner.trials.measurement import Environment, Measurement
from servetune.tuner.trials.trial import Checkpoint, Loaded, Progress, Trial

_POLL_S = 0.25
_NO_INSIGHT = (
    "A server does not tell which graph ran a step. The gates acceptance_length/SIZE, acceptance by graph "
    "size, step counts and memory figures are left out."
)
_NO_COUNTS = "backend=openai gives no acceptance. If the server is vLLM, SGLang or TensorRT-LLM, name that."


_Answer = TypeVar("_Answer")


class ServerBackend(Backend):
    def __init__(self, request: BackendRequest, capabilities: Capabilities) -> None:
        config, wanted_device, self.capabilities = request.config, request.device, capabilities
        self._held = ExitStack()
        self._text = self._held.enter_context(closing(Worker(config.kernel_cache, TEXT_MODULE)))
        self._workloads: dict[str, list[Conversation]] = {}  # by the config that was loaded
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

    def lock_gpus(self, config: Config) -> None:
        self._text.lock_gpus([gpu.id for gpu in self._gpus[: config.parallel.tp]])

    def checkpoint(self, model: ModelConfig) -> Checkpoint:
        return self._ask(call_of(TextService.checkpoint, model))

    def head_commit(self, draft: DraftConfig) -> str | None:
        return self._ask(call_of(TextService.head_commit, draft))

    def load(self, config: Config) -> Loaded:
        if config.backend.url:
            asyncio.run(_check_running(config))
        check_startable(config)
        self.lock_gpus(config)
        checkpoint = self.checkpoint(config.model)
        self._checkpoints[config.model.path] = checkpoint
        conversations, notes = self._ask(call_of(TextService.conversations, config))
        self._workloads[config.model_dump_json()] = conversations
        caveats = _on_its_cache(config) if config.backend.url else self._export(config).caveats
        head = None if config.backend.url else self._deployment(config).head
        longest = max(each.longest_prompt + each.opening.max_tokens for each in conversations)
        if head and head.context_limit and longest > head.context_limit:
            notes = (*notes, head_context_warning(longest, head.context_limit))
        return Loaded(
            prompts_digest=prompts_digest(conversations),
            stored_as=checkpoint.stored_as,
            model_type=checkpoint.model_type,
            notes=(*notes, _NO_INSIGHT if self.capabilities.counts_drafts else _NO_COUNTS, *caveats),
        )

    def cannot_vary(self, first: Config, other: Config) -> str | None:
        if (first.workload, first.backend) != (other.workload, other.backend):
            return None
        if other.backend.url:
            return "the server at backend.url keeps the settings that it was started with"
        if other.arm.name != "aggregated":
            return "servetune starts no disaggregated roles"
        if self._export(first).programs == self._export(other).programs:
            return f"{EXPORTERS[other.backend.name].title} gets the same settings for both"
        return None

    def measure(
        self, trial: Trial, progress: Progress, give_up_after_s: float = math.inf
    ) -> Measurement | Failure:
        config, measure = trial.config, partial(self._measure, trial, progress)
        try:
            if config.backend.url:
                return asyncio.run(measure(config.backend.url, lambda: None, None))
            with started(self._deployment(config)) as server:
                say(f"Starting {DIALECTS[config.backend.name].title}. Its log is {server.log}")
                try:
                    outcome: Measurement | Failure = asyncio.run(
                        measure(server.url, server.ending, server.api_key)
                    )
                except ServerFault as fault:
                    outcome = Failure(f"{fault}. See {server.log}")
                if ending := server.ending():
                    written_for = (
                        f"Its settings were for release {version_to_start(config)} (backend.version)"
                    )
                    return Failure(f"{ending}. {written_for}. See {server.log}")
                return outcome
        except (ServerFault, WorkerFault, BadInput) as fault:  # the user's own config was checked at load
            return Failure(str(fault))

    async def _measure(
        self, trial: Trial, progress: Progress, url: str, ending: Callable[[], str | None], key: str | None
    ) -> Measurement:
        config, backend = trial.config, trial.config.backend
        async with connected(url, DIALECTS[backend.name], backend.metrics_url, key) as endpoint:
            await _until_ready(endpoint, config, ending)
            listed = [model["id"] for model in await endpoint.models()]
            name = backend.model or next(iter(_naming(listed, config) or listed), config.model.path)
            version = await endpoint.version()
            versions = {backend.name: version} if version else {}
            environment = replace(
                self.environment, backend=backend.name, versions=self.environment.versions | versions
            )
            clients = Clients(endpoint, name, config, partial(self._encode, config.model))
            conversations = self._workloads[trial.loaded_config.model_dump_json()]
            return await measure_server(clients, conversations, environment, progress)

    def _export(self, config: Config) -> Export:
        return export_for(EXPORTERS[config.backend.name], self._deployment(config), version_to_start(config))

    def _deployment(self, config: Config) -> Deployment:
        draft = config.draft
        key, checkpoint = (
            (config.model.path, draft.name, draft.path, draft.layer_ids),
            self._checkpoints[config.model.path],
        )
        if key not in self._heads:
            folder = Path(self._held.enter_context(TemporaryDirectory(prefix="servetune-")), "head")
            self._heads[key] = servable_head(config, folder, partial(expand_head, config))
        return Deployment(config, self._heads[key], checkpoint.stored_as, checkpoint.model_type)

    def _encode(self, model: ModelConfig, text: str) -> list[int]:
        return self._ask(call_of(TextService.encode, model, text))

    def _ask(self, call: Call[_Answer]) -> _Answer:
        try:
            return self._text.call(call)
        except WorkerFault as fault:
            raise RunFailed(str(fault)) from None


async def _until_ready(endpoint: Endpoint, config: Config, ending: Callable[[], str | None]) -> None:
    """A server at backend.url is waited for only while it answers that it is not ready."""
    limit_s = config.backend.start_timeout_s
    deadline = time.monotonic() + limit_s
    while_starting = () if config.backend.url else (ServerFault,)
    while True:
        if ended := ending():
            raise ServerFault(ended)
        with suppress(*while_starting):
            if (await endpoint.get(endpoint.dialect.ready_path))[0] < 500:
                return
        if time.monotonic() > deadline:
            raise ServerFault(f"the server was not ready after {limit_s:g} s (backend.start_timeout_s)")
        await asyncio.sleep(_POLL_S)


async def _check_running(config: Config) -> None:
    """Another model would take these token ids for noise, and its figures would look sound."""
    backend = config.backend
    assert backend.url
    async with connected(backend.url, DIALECTS[backend.name]) as endpoint:
        try:
            await _until_ready(endpoint, config, lambda: None)
            models = await endpoint.models()
        except ServerFault as fault:
            raise BadInput(
                f"backend.url: {backend.url} cannot be used ({fault}). Check the server."
            ) from None
    listed = [str(model["id"]) for model in models]
    if backend.model and listed and backend.model not in listed:
        raise BadInput(f"backend.model: the server has no {backend.model!r}. Use one of {', '.join(listed)}.")
    sources = [str(model.get(key)) for model in models for key in ("id", "root")]
    if listed and not backend.model and not _naming(sources, config):
        raise BadInput(
            f"model.path: prompts would be tokenised for {config.model.path}, but it serves {listed[0]}. "
            f"Name its checkpoint; or, if they are one model, add backend.model={listed[0]}."
        )


def _on_its_cache(config: Config) -> list[str]:
    dialect = DIALECTS[config.backend.name]
    if dialect.takes_cache_salt:
        return []
    return [
        f"backend={config.backend.name} sends no cache salt. If the server caches prefixes, prompts that it "
        f"has seen skip their prefill, and it need not say so. Start it with {dialect.cache_switch}."
    ]


def _naming(names: list[str], config: Config) -> list[str]:
    def last_part(name: str) -> str:
        return PurePosixPath(name).name.lower()

    return [name for name in names if last_part(name) == last_part(config.model.path)]
