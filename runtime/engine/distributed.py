"""A role's ranks behind the face of one engine. Rank 0 leads, and every rank runs an engine of its own.

Under tensor parallelism all get every request, and so plan the same steps. Under attention DP a request
goes to the rank that has the fewest. KV leaves and enters the role through rank 0, with all its heads.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import torch

from servetune.runtime.engine.loop import Engine
from servetune.runtime.parallel.layout import Shard
from servetune.runtime.parallel.link import Link
from servetune.runtime.scheduling.load import Load
from servetune.runtime.scheduling.request import Growth, Request


@dataclass
class _StepReport:
    """What one step did on one rank. Requests go by number."""

    idle: bool = True
    load: Load = field(default_factory=Load)
    installed: list[int] = field(default_factory=list)
    grown: list[tuple[int, Growth]] = field(default_factory=list)


class _RankEngine:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._ranks = engine, engine.ranks
        self._reported: dict[
            Request, tuple[int, int, int]
        ] = {}  # its number, and its tokens and rounds so far
        self._finished: dict[int, Request] = {}
        self._report = _StepReport()

    def keep_finished(self) -> None:
        self._engine.keep_finished()

    def submit(self, number: int, request: Request) -> None:
        self._reported[request] = number, len(request.output), 0
        self._engine.submit(request)

    def cancel(self, number: int) -> None:
        request = next(request for request, (own, *_) in self._reported.items() if own == number)
        del self._reported[request]
        self._engine.cancel(request)

    def take_over(self, number: int, request: Request, tokens: list[int], kv: torch.Tensor | None) -> None:
        @contextmanager
        def installing() -> Iterator[None]:
            yield
            self._report.installed.append(number)

        self._reported[request] = number, len(request.output), 0
        payload = self._ranks.receive(self.empty_payload(request), 0) if kv is None else kv
        self._engine.take_over(request, tokens, payload, installing())

    def hand_over(self, number: int, kv: torch.Tensor | None) -> list[int]:
        request = self._finished[number]
        payload = self.empty_payload(request) if kv is None else kv
        tokens = self._engine.hand_over(request, payload)
        if kv is None:
            self._ranks.send(payload, 0)
        return tokens

    def step(self) -> _StepReport:
        self._report = _StepReport()
        self._finished.clear()
        for request in self._engine.step():
            number, tokens, rounds = self._reported.pop(request)
            self._report.grown.append((number, request.growth_since(tokens, rounds)))
            if request.finished:
                self._finished[number] = request
            else:
                self._reported[request] = number, len(request.output), len(request.rounds)
        return replace(self._report, idle=self._engine.idle, load=self._engine.load)

    def empty_payload(self, request: Request) -> torch.Tensor:
        size = self._engine.payload_layout.payload_bytes(len(request.prompt))
        return torch.empty(size, dtype=torch.uint8, device=self._engine.device)


def follow(engine: Engine, leader: Link) -> None:
    """Does what the leader says, until that is None."""
    own = _RankEngine(engine)
    while command := leader.recv():
        method, *arguments = command
        answer = getattr(own, method)(*arguments)
        if answer is not None:
            leader.send(answer)


class DistributedEngine:
    def __init__(self, engine: Engine, followers: Sequence[Link]) -> None:
        self._engine, self._own, self._ranks = engine, _RankEngine(engine), engine.ranks
        self._followers = dict(enumerate(followers, 1))
        self.payload_layout = engine.kv.layout.of_all_ranks
        self._numbers = count()
        self._open: dict[int, Request] = {}
        self._placed: dict[Request, tuple[int, range]] = {}  # its number, and the ranks that serve it
        self._finished: list[Request] = []
        self._installing: dict[int, AbstractContextManager[object]] = {}
        self._open_counts = [0] * self._ranks.layout.replicas
        self._loads = [engine.load] * self._ranks.layout.replicas  # as of the last step
        self.device, self.idle = engine.device, True

    @property
    def load(self) -> Load:
        return sum(self._loads, Load())

    def keep_finished(self) -> None:
        self._send_to(self._followers, "keep_finished")
        self._own.keep_finished()

    def submit(self, request: Request) -> None:
        number, ranks = self._place(request)
        self._send_to(ranks, "submit", number, request)
        if 0 in ranks:
            self._own.submit(number, _copy(request))

    def cancel(self, request: Request) -> None:
        is_open, request.cancelled = not request.finished, True
        if not is_open:
            return
        number, ranks = self._placed.pop(request)
        del self._open[number]
        self._open_counts[ranks.start] -= 1
        self._send_to(ranks, "cancel", number)
        if 0 in ranks:
            self._own.cancel(number)
        with self._installing.pop(number, nullcontext()):
            pass

    def take_over(
        self,
        request: Request,
        tokens: list[int],
        payload: torch.Tensor,
        installing: AbstractContextManager[object],
    ) -> None:
        """The shards leave at once. `installing` still waits for a slot, which keeps them from piling up."""
        number, ranks = self._place(request)
        self._installing[number] = installing
        self._send_to(ranks, "take_over", number, request, tokens, None)
        for rank in ranks:
            shard = self._own.empty_payload(request)
            for own, of_all in self._matched(shard, payload, request, rank):
                own.copy_(of_all)
            if rank:
                self._ranks.send(shard, rank)
            else:
                self._own.take_over(number, _copy(request), tokens, shard)

    def hand_over(self, request: Request, payload: torch.Tensor) -> list[int]:
        number, ranks = self._placed[request]
        self._send_to(ranks, "hand_over", number, None)
        for rank in ranks:
            shard = self._own.empty_payload(request)
            if rank:
                self._ranks.receive(shard, rank)
            tokens = self._followers[rank].recv() if rank else self._own.hand_over(number, shard)
            for own, of_all in self._matched(shard, payload, request, rank):
                of_all.copy_(own)
        return tokens

    def step(self) -> list[Request]:
        while self._finished:
            del self._placed[self._finished.pop()]
        self._send_to(self._followers, "step")
        reports: list[_StepReport] = [self._own.step(), *(link.recv() for link in self._followers.values())]
        self.idle, grown = all(report.idle for report in reports), []
        for replica, report in enumerate(reports[: len(self._loads)]):
            if replica:
                self._engine.counts.preemptions += report.load.preemptions - self._loads[replica].preemptions
            self._loads[replica] = report.load
            for number in report.installed:
                with self._installing.pop(number):
                    pass
            for number, growth in report.grown:
                request = self._open[number]
                grown.append(request)
                request.grow(growth)
                if request.finished:
                    self._open_counts[replica] -= 1
                    self._finished.append(self._open.pop(number))
        return grown

    def _place(self, request: Request) -> tuple[int, range]:
        replica, number = self._open_counts.index(min(self._open_counts)), next(self._numbers)
        self._open_counts[replica] += 1
        self._open[number], self.idle = request, False
        self._placed[request] = number, range(replica, replica + self._ranks.layout.split)
        return self._placed[request]

    def _send_to(self, ranks: Iterable[int], *command: Any) -> None:
        for rank in filter(None, ranks):
            self._followers[rank].send(command)

    def _matched(
        self, shard: torch.Tensor, payload: torch.Tensor, request: Request, rank: int
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each group in a rank's shard, with the same heads in the payload of all."""
        length, place = len(request.prompt), Shard(self._ranks.layout, rank)
        of_all = self.payload_layout.parts(payload, length)
        for name, own in self._engine.kv.layout.parts(shard, length).items():
            yield own, of_all[name][:, :, :, place.kv_heads(self.payload_layout.whole[name].heads).span]


def _copy(request: Request) -> Request:
    copy = request.fresh()
    copy.grow(request.growth_since(0, len(request.rounds)))
    return copy
