"""Both ends of the disaggregated arm's plumbing. The worker is the generation role, and starts the other."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from servetune.runtime.disaggregated.channel import (
    CONTEXT_RANK,
    GENERATION_RANK,
    Channel,
    GlooChannel,
    IpcChannel,
    Link,
)
from servetune.runtime.disaggregated.roles import serve_context
from servetune.runtime.models.source import ModelSource
from servetune.tuner.config.schema import Config
from servetune.tuner.processes.worker import Worker
from servetune.tuner.trials.trial import Trial
from servetune.tuner.worker.fit import check_fit
from servetune.tuner.worker.ranks import Rank, RankGroup
from servetune.tuner.worker.specs import context_role


class ContextRole:
    """Lives in the process of the context role's rank 0."""

    def __init__(self, config: Config) -> None:
        source = ModelSource(config.model.path, config.model.random_weights, config.model.layers)
        check_fit(config, source, [(config.seats[1], None)])
        self._ranks, self._processes = RankGroup(config, config.seats[1], lambda _: None), config.processes

    def open(self, trial: Trial, longest_prompt: int) -> Any:
        """Returns what the generation role needs to make its end of the channel."""
        self._ranks.on_all(Rank.open, trial, context_role(trial.config, longest_prompt))
        engine = self._ranks.own.engine
        shape = (trial.config.context.max_batch, engine.kv.layout.of_all_ranks.payload_bytes(longest_prompt))
        self._buffers = torch.empty(shape, dtype=torch.uint8, device=engine.device)
        return IpcChannel(self._buffers).handle() if self._buffers.is_cuda else shape

    def serve(self, link: Link, rendezvous: str) -> None:
        buffers = self._buffers
        del self._buffers
        channel = IpcChannel(buffers) if buffers.is_cuda else GlooChannel(buffers, rendezvous, CONTEXT_RANK)
        link.send("connected")
        with self._ranks.serving(self._processes) as server:
            serve_context(server, link, channel)
        self._ranks.on_all(Rank.close)


class ContextProcess:
    """The generation role's handle on the context role, which stays warm between trials."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._worker = Worker(config.kernel_cache, name="context role")
        self._loaded = False
        if config.arm.name == "disaggregated":
            self._worker.start()  # it imports while this process loads its weights

    @contextmanager
    def serving(self, trial: Trial, longest_prompt: int) -> Iterator[tuple[Link, Channel]]:
        if not self._loaded:
            # `diagnose` may have loaded the other arm.
            self._worker.call("load_context_role", self._config.changed({"arm.name": "disaggregated"}))
            self._loaded = True
        offer = self._worker.call("open_context_role", trial, longest_prompt)
        channel: Channel
        with tempfile.TemporaryDirectory() as folder:
            self._worker.send(("serve_context_role", (f"{folder}/store",)))
            if self._config.device == "cuda":
                channel = IpcChannel.open(offer)
            else:
                channel = GlooChannel(
                    torch.empty(offer, dtype=torch.uint8), f"{folder}/store", GENERATION_RANK
                )
            self._worker.recv()  # the context role is done with the rendezvous too
        try:
            yield self._worker, channel
        finally:
            if self._worker.running:
                self._worker.send(None)
                while not isinstance(self._worker.recv(), tuple):  # a role that died is found here
                    pass
