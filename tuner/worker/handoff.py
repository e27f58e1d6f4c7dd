"""Both ends of the disaggregated arm's plumbing. The worker is the generation role, and starts the other."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from servetune.runtime.arms.channel import CONTEXT_RANK, GENERATION_RANK, Channel, GlooChannel, IpcChannel
from servetune.runtime.arms.disaggregated import Link, serve_context
from servetune.runtime.errors import BadInput
from servetune.runtime.models.source import ModelSource
from servetune.tuner.config import Config
from servetune.tuner.trial import Trial
from servetune.tuner.worker.engines import Engines, context_role
from servetune.tuner.worker.process import Worker


@contextmanager
def _half_the_cores() -> Iterator[None]:
    """Two roles whose threads spin on the same cores would slow each other far more than by half."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads // 2, 1))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class ContextRole:
    """Lives in the context role's process."""

    def __init__(self, config: Config) -> None:
        if config.device == "cuda":
            if config.context.gpu >= (count := torch.cuda.device_count()):
                raise BadInput(f"context.gpu: {count} GPUs are visible. Use a number from 0 to {count - 1}.")
            torch.cuda.set_device(config.context.gpu)
        self._engines = Engines(config, ModelSource(config.model.path, config.model.random_weights))

    def open(self, trial: Trial, longest_prompt: int) -> Any:
        """Returns what the generation role needs to make its end of the channel."""
        self._engine, _ = self._engines.build(trial, context_role(trial.config, longest_prompt))
        shape = (trial.config.context.max_batch, self._engine.kv.layout.payload_bytes(longest_prompt))
        self._buffers = torch.empty(shape, dtype=torch.uint8, device=self._engine.device)
        return IpcChannel(self._buffers).handle() if self._buffers.is_cuda else shape

    def serve(self, link: Link, rendezvous: str) -> None:
        engine, buffers = self._engine, self._buffers
        del self._engine, self._buffers
        channel = IpcChannel(buffers) if buffers.is_cuda else GlooChannel(buffers, rendezvous, CONTEXT_RANK)
        link.send("connected")
        with _half_the_cores():
            serve_context(engine, link, channel)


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
            self._worker.call("load_context_role", self._config)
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
            with _half_the_cores():
                yield self._worker, channel
        finally:
            if self._worker.running:
                self._worker.send(None)
                while not isinstance(self._worker.recv(), tuple):  # a role that died is found here
                    pass
