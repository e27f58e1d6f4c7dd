"""Both ends of the disaggregated arm's plumbing. The worker is the generation role, and starts the other."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from servetune.runtime.base.errors import BadInput
from servetune.runtime.disaggregated.channel import (
    CONTEXT_RANK,
    GENERATION_RANK,
    Channel,
    GlooChannel,
    IpcChannel,
)
from servetune.runtime.disaggregated.roles import serve_context
from servetune.runtime.engine.loop import Engine
from servetune.runtime.engine.spec import EngineSpec
from servetune.runtime.kv.cache import available_bytes
from servetune.runtime.parallel.link import Link
from servetune.tuner.config.schema import Config
from servetune.tuner.processes.calls import call_of
from servetune.tuner.processes.worker import Worker
from servetune.tuner.worker.fit import check_fit
from servetune.tuner.worker.rank import Rank
from servetune.tuner.worker.rank_group import RankGroup


class ContextRole:
    """The service of the context role's rank 0. Each trial opens it, and then has it serve."""

    def __init__(self, generation_role: Link) -> None:
        self._link = generation_role
        self._ranks: RankGroup | None = None

    def open(self, base: Config, spec: EngineSpec, kind: type[Engine]) -> Any:
        """Returns what the generation role needs to make its end of the channel."""
        if not self._ranks:
            check_fit(base, [(base.placements[1], None)])
            self._ranks = RankGroup(base, base.placements[1], lambda _: None)
        self._ranks.on_all(call_of(Rank.check_pool, spec))  # which loads the head, on all ranks together
        builder, longest_prompt = self._ranks.own.builder, spec.settings.context - 1
        shape = (spec.settings.max_batch, builder.kv_layout(spec).of_all_ranks.payload_bytes(longest_prompt))
        if (needed := math.prod(shape)) > available_bytes(builder.model.device):
            raise BadInput(
                f"context.max_batch: handing over {shape[0]} prompts of {longest_prompt} tokens takes "
                f"{needed / 1e9:.1f} GB, which is more than is free. Lower it, or shorten the requests "
                "(serve.context, for a server)."
            )
        buffers = torch.empty(shape, dtype=torch.uint8, device=builder.model.device)
        self._ranks.on_all(call_of(Rank.open, spec, kind))  # the pool may take all that the buffers leave
        self._buffers = buffers
        return IpcChannel(buffers).handle() if buffers.is_cuda else shape

    def serve(self, rendezvous: str, processes: int) -> None:
        assert self._ranks
        buffers = self._buffers
        del self._buffers
        channel = IpcChannel(buffers) if buffers.is_cuda else GlooChannel(buffers, rendezvous, CONTEXT_RANK)
        self._link.send("connected")
        with self._ranks.serving(processes) as server:
            serve_context(server, self._link, channel)
        self._ranks.on_all(call_of(Rank.close))


class ContextProcess:
    """The generation role's handle on the context role, which stays warm between trials."""

    def __init__(self, config: Config) -> None:
        self._config = config.changed({"arm.name": "disaggregated"})  # `diagnose` may change the arm
        self._worker = Worker(config.kernel_cache, name="context role")
        if config.arm.name == "disaggregated":
            self._worker.start()  # it imports while this process loads its weights

    def check_alive(self) -> None:
        """A role that has nothing to prefill speaks only to say why it ends."""
        if self._worker.running and self._worker.poll():
            self._worker.recv()

    @contextmanager
    def serving(self, spec: EngineSpec, kind: type[Engine]) -> Iterator[tuple[Link, Channel]]:
        offer = self._worker.call(call_of(ContextRole.open, self._config, spec, kind))
        channel: Channel
        with tempfile.TemporaryDirectory() as folder:
            self._worker.send(call_of(ContextRole.serve, f"{folder}/store", self._config.processes))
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
