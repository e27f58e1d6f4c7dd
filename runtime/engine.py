"""The serving loop: plan a step, launch it, and collect the one before."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate

import torch

from servetune.kernels.gemm import precompile
from servetune.kernels.gemm_tiles import Shape
from servetune.runtime.batch import SlotTable, upload
from servetune.runtime.graphs import DecodeGraphs
from servetune.runtime.kv import KVCache
from servetune.runtime.linear import GemmRoutes, TritonGemm
from servetune.runtime.models.base import Model, mxfp8_shapes
from servetune.runtime.pages import PageAllocator
from servetune.runtime.request import Request
from servetune.runtime.sampling import Sampling
from servetune.runtime.scheduler import Plan, Scheduler
from servetune.runtime.step import StepProgram, StepResult


@dataclass(frozen=True)
class EngineSettings:
    context: int  # the longest request, prompt and output together
    max_batch: int
    prefill_chunk: int
    graph_sizes: tuple[int, ...]
    padding: bool
    sampling: Sampling = field(default_factory=Sampling)


@dataclass
class StepCounts:
    decode_by_batch: Counter[int] = field(default_factory=Counter)  # by live rows
    replays_by_size: Counter[int] = field(default_factory=Counter)
    prefill: int = 0  # steps with a prompt chunk, decoding rows beside it or not


class _Launched:
    """A step on its way, and the copy of its tokens to the host."""

    def __init__(self, plan: Plan, result: StepResult) -> None:
        self.plan = plan
        self._produced = result.produced[: len(plan.rows)].to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if result.produced.is_cuda else None

    def tokens(self) -> list[list[int]]:
        if self._copied:
            self._copied.synchronize()
        return [tokens[:count] for count, *tokens in self._produced.tolist()]


class Engine:
    def __init__(self, model: Model, kv: KVCache, gemms: GemmRoutes, settings: EngineSettings) -> None:
        self.settings = settings
        self.kv = kv
        self.gemms = gemms
        self._device = model.device
        # The CPU has finished a step when its launch returns: collecting it later would only delay tokens.
        self.overlap = self._device.type == "cuda"
        self._launched: _Launched | None = None
        self.counts = StepCounts()
        pages = PageAllocator(kv.pages, kv.page_size)
        self.scheduler = Scheduler(pages, settings.max_batch, settings.prefill_chunk)
        sampled = settings.sampling.temperature > 0
        self.table = SlotTable(settings.max_batch, settings.context, kv.page_size, sampled, self._device)
        self._program = StepProgram(model, kv, self.table, settings.sampling)
        if self._device.type == "cuda":
            self._warm_up(model)
        self.graphs = DecodeGraphs(self._program, gemms.in_graphs, settings.graph_sizes, settings.padding)

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and self._launched is None

    def submit(self, request: Request) -> None:
        if not request.prompt or request.max_tokens < 1:
            raise ValueError("a request needs a prompt and at least one output token")
        if request.longest > self.settings.context:
            raise ValueError(f"{request.longest} tokens exceed the context of {self.settings.context}")
        self.scheduler.submit(request)

    def step(self) -> list[Request]:
        """Returns the requests that have new tokens."""
        plan = self.scheduler.plan()
        due = self._launch(plan) if plan.rows else None
        if self.overlap:
            due, self._launched = self._launched, due
        return self.scheduler.commit(due.plan, due.tokens()) if due else []

    def run_eagerly(self, slots: list[int], query_lengths: list[int]) -> StepResult:
        starts = list(accumulate(query_lengths, initial=0))
        rows = upload(slots, self._device), upload(starts, self._device)
        return self._program(*rows, starts[-1], self.gemms.eager)

    def _launch(self, plan: Plan) -> _Launched:
        self.table.apply(plan)
        slots = [row.slot for row in plan.rows]
        query_lengths = [row.query_length for row in plan.rows]
        if max(query_lengths) > 1:
            self.counts.prefill += 1
        else:
            self.counts.decode_by_batch[len(slots)] += 1
            if size := self.graphs.size_for(len(slots)):
                self.counts.replays_by_size[size] += 1
                return _Launched(plan, self.graphs.replay(slots, size))
        return _Launched(plan, self.run_eagerly(slots, query_lengths))

    def _warm_up(self, model: Model) -> None:
        """Compiles every kernel that serving can reach, so that no request waits for the compiler."""
        most = self.settings.prefill_chunk + self.settings.max_batch
        token_counts = sorted({min(1 << power, most) for power in range(most.bit_length() + 1)})
        sizes = ((self.gemms.in_graphs, self.settings.graph_sizes), (self.gemms.eager, token_counts))
        tiles = {
            (shape, gemm.tile(shape))
            for gemm, rows in sizes
            if isinstance(gemm, TritonGemm)
            for shape in (Shape(m, n, k).bucket() for m in rows for n, k in mxfp8_shapes(model))
        }
        precompile(tiles, self._device)
        for count in token_counts:
            whole, rest = divmod(count, self.settings.context)
            query_lengths = [self.settings.context] * whole + [rest] * (rest > 0)
            self.run_eagerly([self.table.padding_slot] * len(query_lengths), query_lengths)
