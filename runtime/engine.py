"""The serving loop: plan a step, launch it, and collect the one before."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

import torch

from servetune.kernels.gemm import precompile
from servetune.kernels.gemm_tiles import Shape
from servetune.runtime.batch import SlotTable, upload
from servetune.runtime.drafts.base import Drafter
from servetune.runtime.graphs import DecodeGraphs
from servetune.runtime.kv import KVCache
from servetune.runtime.linear import GemmRoutes, TritonGemm
from servetune.runtime.models.base import Model, mxfp8_shapes
from servetune.runtime.prefill_graphs import PrefillGraphs
from servetune.runtime.request import EAGER, Request
from servetune.runtime.sampling import Sampling
from servetune.runtime.scheduler import Plan, Scheduler, reach
from servetune.runtime.step import StepProgram, StepResult


@dataclass(frozen=True)
class EngineSettings:
    context: int  # the longest request, prompt and output together
    max_batch: int
    prefill_chunk: int
    graph_sizes: tuple[int, ...]
    padding: bool
    sampling: Sampling = field(default_factory=Sampling)
    draft_length: int = 0
    prefill_graphs: tuple[int, ...] = ()  # token counts


@dataclass
class StepCounts:
    decode_by_batch: Counter[int] = field(default_factory=Counter)  # by live rows
    replays_by_size: Counter[int] = field(default_factory=Counter)
    prefill: int = 0  # steps with a prompt chunk, decoding rows beside it or not
    prefill_replays: int = 0
    preemptions: int = 0


class _Launched:
    """A step on its way, and the copy of its tokens to the host."""

    def __init__(self, plan: Plan, result: StepResult, graph_size: int) -> None:
        self.plan, self.graph_size = plan, graph_size
        self._produced = result.produced[: len(plan.rows)].to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if result.produced.is_cuda else None

    def tokens(self) -> list[list[int]]:
        if self._copied:
            self._copied.synchronize()
        return [tokens[:count] for count, *tokens in self._produced.tolist()]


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
        self.settings, self.kv, self.gemms = settings, kv, gemms
        self.device = model.device
        # The CPU has finished a step when its launch returns: collecting it later would only delay tokens.
        self.overlap = self.device.type == "cuda"
        self.counts = StepCounts()
        self._launched: _Launched | None = None
        self._installers: dict[Request, Callable[[int], None]] = {}
        drafts, sampled = settings.draft_length, settings.sampling.temperature > 0
        self.scheduler = Scheduler(kv.pools, settings.max_batch, settings.prefill_chunk, drafts)
        # A prefill graph's unused tokens lie in one row, which may be longer than any request.
        positions = max((reach(settings.context, drafts), *settings.prefill_graphs))
        self.table = SlotTable(settings.max_batch, positions, kv.pools, sampled, self.device)
        self._program = StepProgram(model, kv, self.table, settings.sampling, drafter, drafts)
        if self.device.type == "cuda":
            self._warm_up(model)
        self.graphs = self._capture(self._program)
        self.prefill_graphs = PrefillGraphs(self._program, gemms.eager, settings.prefill_graphs)

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and self._launched is None

    @property
    def graph_bytes(self) -> int:
        return self.graphs.replays.added_bytes + self.prefill_graphs.replays.added_bytes

    def submit(self, request: Request, install: Callable[[int], None] | None = None) -> None:
        """For a request that was prefilled elsewhere, `install` fills the slot that it is given."""
        if not request.prompt or request.max_tokens < 1:
            raise ValueError("a request needs a prompt and at least one output token")
        if request.longest > self.settings.context:
            raise ValueError(f"{request.longest} tokens exceed the context of {self.settings.context}")
        self.scheduler.submit(request, prefilled=install is not None)
        if install:
            self._installers[request] = install

    def step(self) -> list[Request]:
        """Returns the requests that have new tokens."""
        before = self.scheduler.preemptions
        plan = self.scheduler.plan()
        self.counts.preemptions += self.scheduler.preemptions - before
        due = self._launch(plan) if plan.rows else None
        if self.overlap:
            due, self._launched = self._launched, due
        return self.scheduler.commit(due.plan, due.tokens(), due.graph_size) if due else []

    def run_eagerly(self, slots: list[int], query_lengths: list[int]) -> StepResult:
        starts = list(accumulate(query_lengths, initial=0))
        rows = upload(slots, self.device), upload(starts, self.device)
        return self._program(*rows, starts[-1], self.gemms.eager)

    def _capture(self, program: StepProgram) -> DecodeGraphs:
        return DecodeGraphs(program, self.gemms.in_graphs, self.settings.graph_sizes, self.settings.padding)

    def _launch(self, plan: Plan) -> _Launched:
        self.table.apply(plan)
        for slot, request in plan.admitted:
            if install := self._installers.pop(request, None):
                install(slot)
        slots, query_lengths = [row.slot for row in plan.rows], [row.query_length for row in plan.rows]
        if all(row.decoding for row in plan.rows):
            self.counts.decode_by_batch[len(slots)] += 1
            if size := self.graphs.size_for(len(slots)):
                self.counts.replays_by_size[size] += 1
                return _Launched(plan, self.graphs.replay(slots, size), size)
        else:
            self.counts.prefill += 1
            if size := self.prefill_graphs.size_for(query_lengths):
                self.counts.prefill_replays += 1
                return _Launched(plan, self.prefill_graphs.replay(slots, query_lengths, size), EAGER)
        return _Launched(plan, self.run_eagerly(slots, query_lengths), EAGER)

    def _warm_up(self, model: Model) -> None:
        """Compiles every kernel that serving can reach, so that no request waits for the compiler."""
        settings, per_row = self.settings, 1 + self.settings.draft_length
        most = settings.prefill_chunk + settings.max_batch * per_row
        token_counts = sorted({min(1 << power, most) for power in range(most.bit_length() + 1)})
        in_graphs = [size * per_row for size in settings.graph_sizes]
        tiles = {
            (shape, gemm.tile(shape))
            for gemm, rows in ((self.gemms.in_graphs, in_graphs), (self.gemms.eager, token_counts))
            if isinstance(gemm, TritonGemm)
            for shape in (Shape(m, n, k).bucket() for m in rows for n, k in mxfp8_shapes(model))
        }
        precompile(tiles, self.device)
        for count in token_counts:
            whole, rest = divmod(count, settings.context)
            query_lengths = [settings.context] * whole + [rest] * (rest > 0)
            self.run_eagerly([self.table.padding_slot] * len(query_lengths), query_lengths)
        # Attention takes another kernel when there are rows enough to fill the GPU.
        self.run_eagerly([self.table.padding_slot] * settings.max_batch, [1] * settings.max_batch)
