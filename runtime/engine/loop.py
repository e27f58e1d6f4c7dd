"""The serving loop: plan a step, launch it, and collect the one before."""

import time
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

import torch

from servetune.kernels.gemm.precompile import precompile
from servetune.kernels.gemm.routes import GemmRoutes, tile_on_gpu
from servetune.runtime.drafts.base import Drafter
from servetune.runtime.engine.graphs import DecodeGraphs
from servetune.runtime.engine.logprobs import StepLogprobs
from servetune.runtime.engine.prefill_graphs import PrefillGraphs
from servetune.runtime.engine.sampling import Sampler
from servetune.runtime.engine.spec import EngineSettings
from servetune.runtime.engine.step import StepProgram, StepResult
from servetune.runtime.kv.batch import SlotTable, upload
from servetune.runtime.kv.cache import KVCache
from servetune.runtime.models.base import Model
from servetune.runtime.scheduling.load import Load
from servetune.runtime.scheduling.request import EAGER, Request
from servetune.runtime.scheduling.scheduler import Plan, Scheduler, reach


@dataclass
class StepCounts:
    decode_by_batch: Counter[int] = field(default_factory=Counter)  # by live rows
    replays_by_size: Counter[int] = field(default_factory=Counter)
    prefill: int = 0  # steps with a prompt chunk, decoding rows beside it or not
    prefill_replays: int = 0
    prefill_by_tokens: Counter[int] = field(default_factory=Counter)  # of those that a graph could hold
    preemptions: int = 0
    # By live rows, the host's work for the latest decode replay. It runs while the device does.
    host_ms_by_batch: dict[int, float] = field(default_factory=dict)


class _Launched:
    """A step on its way, and the copy of its tokens to the host."""

    def __init__(self, plan: Plan, result: StepResult, graph_size: int, logprobs: StepLogprobs) -> None:
        self._plan, self.graph_size, self._logprobs = plan, graph_size, logprobs
        self._produced = result.produced[: len(plan.rows)].to("cpu", non_blocking=True)
        self._drafted = result.drafted
        if self._drafted is not None:
            self._drafted = self._drafted[: len(plan.rows)].to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if result.produced.is_cuda else None

    def wait(self) -> None:
        if self._copied:
            self._copied.synchronize()

    def commit(self, scheduler: Scheduler) -> list[Request]:
        """After `wait`."""
        tokens = [tokens[:count] for count, *tokens in self._produced.tolist()]
        drafted = None if self._drafted is None else self._drafted.tolist()
        grown = scheduler.commit(self._plan, tokens, self.graph_size, drafted)
        self._logprobs.commit()
        return grown


class _Handed(NamedTuple):
    """What another engine handed over, until its request has a slot."""

    tokens: list[int]
    payload: torch.Tensor
    installing: AbstractContextManager[object]


class Engine:
    def __init__(
        self,
        model: Model,
        kv: KVCache,
        gemms: GemmRoutes,
        settings: EngineSettings,
        drafter: Drafter | None = None,
    ) -> None:
        if bool(drafter) != bool(settings.draft_length):
            raise ValueError("a drafter and a draft length go together")
        if any(length > settings.draft_length for _, length in settings.draft_schedule):
            raise ValueError("a schedule stays within the draft length")
        self.settings, self.kv, self.gemms = settings, kv, gemms
        self.device, self.ranks = model.device, model.ranks
        # The CPU has finished a step when its launch returns: collecting it later would only delay tokens.
        self.overlap = self.device.type == "cuda"
        self.payload_layout = kv.layout
        self.counts = StepCounts()
        self._launched: _Launched | None = None
        self._last_wait_ended = 0.0
        self._handed: dict[Request, _Handed] = {}
        drafts = settings.draft_length
        lookahead = self._cache_lookahead(drafter) if settings.prefix_cache else None
        self.scheduler = Scheduler(kv.pools, settings.max_batch, settings.prefill_chunk, drafts, lookahead)
        # A prefill graph's unused tokens lie in one row, which may be longer than any request.
        positions = max((reach(settings.context, drafts), *settings.prefill_graphs))
        self.table = SlotTable(settings.max_batch, positions, kv.pools, self.device)
        self.sampler = Sampler(self.table, drafts) if settings.samples else None
        self._program = StepProgram(model, kv, self.table, self.sampler, drafter, drafts)
        if self.device.type == "cuda":
            self._warm_up(model)
        self.graphs = self._capture(self._program)
        self.prefill_graphs = PrefillGraphs(self._program, gemms.eager, settings)

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and self._launched is None

    @property
    def load(self) -> Load:
        return self.scheduler.load

    @property
    def graph_bytes(self) -> int:
        return self.graphs.replays.added_bytes + self.prefill_graphs.replays.added_bytes

    def submit(self, request: Request, prefilled: bool = False) -> None:
        if not request.prompt or request.max_tokens < 1:
            raise ValueError("a request needs a prompt and at least one output token")
        if request.longest > self.settings.context:
            raise ValueError(f"{request.longest} tokens exceed the context of {self.settings.context}")
        if not (self.sampler or request.sampling.is_argmax):
            raise ValueError("this engine was built to take the argmax alone")
        self.scheduler.submit(request, prefilled)

    def cancel(self, request: Request) -> None:
        """The next step frees its pages, and no step returns it again."""
        self.scheduler.cancel(request)
        if handed := self._handed.pop(request, None):
            with handed.installing:  # which lets go of the payload
                pass

    def keep_finished(self) -> None:
        """Makes a request's pages outlast the step that finishes it, for `hand_over`."""
        self.overlap = False

    def hand_over(self, request: Request, payload: torch.Tensor) -> list[int]:
        """Fills `payload` with the prompt's KV, and returns the first token and its drafts."""
        slot, length = self.scheduler.slot_of(request), len(request.prompt)
        self.kv.gather(self.table.page_tables[:, slot, None], length, payload)
        return self.table.tokens[slot, length : length + 1 + int(self.table.drafts[slot])].tolist()

    def take_over(
        self,
        request: Request,
        tokens: list[int],
        payload: torch.Tensor,
        installing: AbstractContextManager[object],
    ) -> None:
        """What another engine handed over. It is read inside `installing`, once the request has a slot."""
        self.submit(request, prefilled=True)
        self._handed[request] = _Handed(tokens, payload, installing)

    def step(self) -> list[Request]:
        """Returns the requests that have new tokens."""
        before = self.scheduler.preemptions
        plan = self.scheduler.plan(self._drafts_for if self.settings.draft_schedule else None)
        self.counts.preemptions += self.scheduler.preemptions - before
        due = self._launch(plan)
        if self.overlap:
            due, self._launched = self._launched, due
            if due and plan.rows and self._launched and self._launched.graph_size != EAGER:
                host_s = time.perf_counter() - self._last_wait_ended  # the caller's share too
                self.counts.host_ms_by_batch[len(plan.rows)] = 1e3 * host_s
        if due:
            due.wait()
        self._last_wait_ended = time.perf_counter()
        return due.commit(self.scheduler) if due else []

    def run_eagerly(
        self,
        slots: list[int],
        query_lengths: list[int],
        widest: int = 0,
        scores: bool = False,
        drafts: int | None = None,
    ) -> StepResult:
        program = self._program if drafts is None else replace(self._program, draft_length=drafts)
        starts = list(accumulate(query_lengths, initial=0))
        rows = upload(slots, self.device), upload(starts, self.device)
        return program(*rows, starts[-1], self.gemms.eager, widest, keeps_every_hidden=scores)

    def apply(self, plan: Plan) -> None:
        """Tells the device of the plan's new requests and pages."""
        self.table.apply(plan)
        for slot, request, _ in plan.admitted:
            if self.sampler:
                self.sampler.admit(slot, request)
            if handed := self._handed.pop(request, None):
                self._install(slot, len(request.prompt), handed)

    def _install(self, slot: int, length: int, handed: _Handed) -> None:
        self.table.tokens[slot, length : length + len(handed.tokens)] = upload(handed.tokens, self.device)
        self.table.drafts[slot].fill_(len(handed.tokens) - 1)
        with handed.installing:
            self.kv.scatter(self.table.page_tables[:, slot, None], length, handed.payload.to(self.device))

    def _cache_lookahead(self, drafter: Drafter | None) -> int:
        """A drafter's KV at a position is made from the token that follows it."""
        return 1 if drafter and drafter.kv_groups else 0

    def _capture(self, program: StepProgram) -> DecodeGraphs:
        return DecodeGraphs(program, self.gemms.in_graphs, self.settings)

    def _drafts_for(self, rows: int) -> int:
        """Attention-DP ranks all take the step of the busiest one."""
        (busiest,) = self.ranks.largest(rows) if self.ranks.layout.replicas > 1 else (rows,)
        return self.settings.drafts_at(busiest)

    def _launch(self, plan: Plan) -> _Launched | None:
        demand = [
            len(plan.rows),
            sum(row.query_length for row in plan.rows),
            int(not all(row.decoding for row in plan.rows)),
            int(any(row.scored_from is not None for row in plan.rows)),
        ]
        # Attention-DP ranks meet in every MoE layer, so all take the step that the busiest one needs.
        rows, tokens, prefills, scores = (
            self.ranks.largest(*demand) if self.ranks.layout.replicas > 1 else demand
        )
        if not rows:
            return None
        self.apply(plan)
        result, graph_size = self._run(plan, rows, tokens, bool(prefills), bool(scores))
        logprobs = StepLogprobs(plan, result, self._program.model.head, self.gemms.eager)
        return _Launched(plan, result, graph_size, logprobs)

    def _run(
        self, plan: Plan, rows: int, tokens: int, prefills: bool, scores: bool
    ) -> tuple[StepResult, int]:
        """Also returns the size of the decode graph that ran it. A prompt is scored without a graph."""
        slots, query_lengths = [row.slot for row in plan.rows], [row.query_length for row in plan.rows]
        if prefills:
            self.counts.prefill += 1
            if not scores:
                self.counts.prefill_by_tokens[tokens] += 1
            if not scores and (shape := self.prefill_graphs.shape_for(rows, tokens, plan.drafts)):
                self.counts.prefill_replays += 1
                return self.prefill_graphs.replay(slots, query_lengths, shape), EAGER
        else:
            self.counts.decode_by_batch[rows] += 1
            if size := self.graphs.size_for(rows):
                self.counts.replays_by_size[size] += 1
                return self.graphs.replay(slots, size, plan.drafts), size
        return self.run_eagerly(
            slots or [self.table.padding_slot], query_lengths or [1], tokens, scores, plan.drafts
        ), EAGER

    def _warm_up(self, model: Model) -> None:
        """Compiles every kernel that serving can reach, so that no request waits for the compiler."""
        settings, per_row = self.settings, 1 + self.settings.draft_length
        most = settings.prefill_chunk + settings.max_batch * per_row
        token_counts = sorted({min(1 << power, most) for power in range(most.bit_length() + 1)})
        in_graphs = [shape.tokens for shape in settings.decode_shapes]
        tiled = model.gemms() if model.dtype == torch.bfloat16 else ()
        tiles = {
            (shape, tile)
            for gemm, rows in ((self.gemms.in_graphs, in_graphs), (self.gemms.eager, token_counts))
            for shape in {weights.at(m).bucket() for m in rows for weights in tiled}
            if (tile := tile_on_gpu(gemm, shape, self.device))
        }
        precompile(tiles, self.device)
        for count in token_counts:
            whole, rest = divmod(count, settings.context)
            query_lengths = [settings.context] * whole + ([rest] if rest else [])
            self.run_eagerly([self.table.padding_slot] * len(query_lengths), query_lengths, scores=True)
        # Attention takes another kernel when there are rows enough to fill the GPU.
        self.run_eagerly([self.table.padding_slot] * settings.max_batch, [1] * settings.max_batch)
        for rows, drafts in settings.draft_schedule:
            slots = [self.table.padding_slot] * min(rows, settings.max_batch)
            self.run_eagerly(slots, [1 + drafts] * len(slots), drafts=drafts)
