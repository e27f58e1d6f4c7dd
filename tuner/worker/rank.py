"""One rank of a role, in the process that leads the role or in one that follows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from servetune.runtime.engine.builder import EngineBuilder
from servetune.runtime.engine.distributed import follow
from servetune.runtime.engine.loop import Engine
from servetune.runtime.engine.spec import EngineSpec, GemmSpec
from servetune.runtime.parallel.link import Link
from servetune.runtime.parallel.ranks import Ranks
from servetune.runtime.scheduling.request import Sampling
from servetune.runtime.tools.step_costs import step_costs
from servetune.runtime.tools.uniform_routing import route_uniformly
from servetune.tuner.config.schema import Config, RolePlacement
from servetune.tuner.config.sections.limits import ProbesConfig
from servetune.tuner.processes.calls import Call
from servetune.tuner.trials.measurement import RequestRecord
from servetune.tuner.trials.trial import Progress
from servetune.tuner.worker.probes import Probes
from servetune.tuner.worker.specs import model_spec


@contextmanager
def sharing_the_cores(processes: int) -> Iterator[None]:
    """Processes whose threads spin on the same cores would slow each other far more than by their number."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads // processes, 1))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Rank:
    """Every rank of a role is asked for the same methods, in the same order."""

    engine: Engine  # from `open` until `close`

    def __init__(
        self, config: Config, role: RolePlacement, rank: int, rendezvous: str, report: Progress
    ) -> None:
        """Waits for the role's other ranks."""
        if config.device == "cuda":
            torch.cuda.set_device(role.gpus[rank])
        self._ranks = Ranks()
        if role.layout.tp > 1:
            self._ranks = Ranks.connect(role.layout, rank, rendezvous, torch.device(config.device))
        self._model, self._report = model_spec(config), report
        self._probes: dict[ProbesConfig, Probes] = {}

    @cached_property
    def builder(self) -> EngineBuilder:
        return EngineBuilder(self._model, self._ranks)

    def load(self) -> None:
        _ = self.builder

    def route_uniformly(self) -> None:
        route_uniformly(self.builder.model)

    def check_pool(self, spec: EngineSpec) -> None:
        self.builder.plan_pool(spec)

    def open(self, spec: EngineSpec, kind: type[Engine]) -> int:
        """Returns the tokens that its pool could hold."""
        self.engine, capacity = self.builder.build(spec, kind)
        return capacity

    def step_costs(self, prompts: Sequence[list[int]], sampling: Sampling) -> dict[int, float]:
        return step_costs(self.engine, prompts, self._report, sampling)

    def close(self) -> None:
        del self.engine

    def probe(self, config: Config, gemm: GemmSpec, records: Sequence[RequestRecord]) -> dict[str, float]:
        if config.probes not in self._probes:
            self._probes[config.probes] = Probes(config, self._report)
        return self._probes[config.probes].run(
            config, self.builder.model, self.builder.gemms(gemm).eager, records
        )


class FollowingRank:
    """The service of a worker that a role's rank 0 has started."""

    _rank: Rank

    def __init__(self, leader: Link) -> None:
        self._leader = leader

    def join(self, config: Config, role: RolePlacement, rank: int, rendezvous: str) -> None:
        self._rank = Rank(config, role, rank, rendezvous, lambda _: None)

    def run(self, call: Call[Any], processes: int) -> None:
        with sharing_the_cores(processes):
            call.on(self._rank)

    def serve(self, processes: int) -> None:
        """Until the leader sends None."""
        with sharing_the_cores(processes):
            follow(self._rank.engine, self._leader)
