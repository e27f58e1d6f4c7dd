"""The serving loop: plan a step, launch it, and collect the one before."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import accumulate

import torch

from servetune.kernels.gemm.precompile import precompile
from servetune.kernels.gemm.routes import GemmRoutes, tile_on_gpu
from servetune.runtime.drafts.base import Drafter
from servetune.runtime.engine.graphs import DecodeGraphs
from servetune.runtime.engine.prefill_graphs import PrefillGraphs
from servetune.runtime.engine.spec import EngineSettings
from servetune.runtime.engine.step import StepProgram, StepResult
from servetune.runtime.kv.batch import SlotTable, upload
from servetune.runtime.kv.cache import KVCache
from servetune.runtime.models.base import Model
from servetune.runtime.scheduling.request import EAGER, Request
from servetune.runtime.scheduling.scheduler import Plan, Scheduler, reach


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
        self.device, self.ranks = model.device, model.ranks
        # The CPU has finished a step when its launch returns: collecting it later would only delay tokens.
        self.overlap = self.device.type == "cuda"
        self.payload_layout = kv.layout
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

    def submit(self, request: Request, prefilled: bool = False) -> None:
        if not request.prompt or request.max_tokens < 1:
            raise ValueError("a request needs a prompt and at least one output token")
        if request.longest > self.settings.context:
            raise ValueError(f"{request.longest} tokens exceed the context of {self.settings.context}")
        self.scheduler.submit(request, prefilled)

    def keep_finished(self) -> None:
        """Makes a request's pages outlast the step that finishes it, for `hand_over`."""
        self.overlap = False

    def hand_over(self, request: Request, payload: torch.Tensor) -> list[int]:
        """Fills `payload` with the prompt's KV, and returns the first token and its drafts."""
        slot, length = self.scheduler.slot_of(request), len(request.prompt)
        self.kv.gather(self.table.page_tables[:, slot, None], length, payload)
        return self.table.tokens[slot, length : length + 1 + self.settings.draft_length].tolist()

    def take_over(
        self,
        request: Request,
        tokens: list[int],
        payload: torch.Tensor,
        installing: AbstractContextManager[object],
    ) -> None:
        """What another engine handed over. It is read inside `installing`, once the request has a slot."""
        length = len(request.prompt)

        def install(slot: int) -> None:
            self.table.tokens[slot, length : length + len(tokens)] = upload(tokens, self.device)
            self.table.cached[slot].fill_(length)
            with installing:
                self.kv.scatter(self.table.page_tables[:, slot, None], length, payload.to(self.device))

        self.submit(request, prefilled=True)
        self._installers[request] = install

    def step(self) -> list[Request]:
        """Returns the requests that have new tokens."""
        before = self.scheduler.preemptions
        plan = self.scheduler.plan()
        self.counts.preemptions += self.scheduler.preemptions - before
        due = self._launch(plan)
        if self.overlap:
            due, self._launched = self._launched, due
        return self.scheduler.commit(due.plan, due.tokens(), due.graph_size) if due else []

    def run_eagerly(self, slots: list[int], query_lengths: list[int], widest: int = 0) -> StepResult:
        starts = list(accumulate(query_lengths, initial=0))
        rows = upload(slots, self.device), upload(starts, self.device)
        return self._program(*rows, starts[-1], self.gemms.eager, widest)

    def _capture(self, program: StepProgram) -> DecodeGraphs:
        return DecodeGraphs(program, self.gemms.in_graphs, self.settings.graph_sizes, self.settings.padding)

    def _launch(self, plan: Plan) -> _Launched | None:
        slots, query_lengths = [row.slot for row in plan.rows], [row.query_length for row in plan.rows]
        demand = [len(slots), sum(query_lengths), int(not all(row.decoding for row in plan.rows))]
        # Attention-DP ranks meet in every MoE layer, so all take the step that the busiest one needs.
        rows, tokens, prefills = self.ranks.largest(*demand) if self.ranks.layout.replicas > 1 else demand
        if not rows:
            return None
        self.table.apply(plan)
        for slot, request in plan.admitted:
            if install := self._installers.pop(request, None):
                install(slot)
        if prefills:
            self.counts.prefill += 1
            if size := self.prefill_graphs.size_for(rows, tokens):
                self.counts.prefill_replays += 1
                return _Launched(plan, self.prefill_graphs.replay(slots, query_lengths, size), EAGER)
        else:
            self.counts.decode_by_batch[rows] += 1
            if size := self.graphs.size_for(rows):
                self.counts.replays_by_size[size] += 1
                return _Launched(plan, self.graphs.replay(slots, size), size)
        result = self.run_eagerly(slots or [self.table.padding_slot], query_lengths or [1], tokens)
        return _Launched(plan, result, EAGER)

    def _warm_up(self, model: Model) -> None:
        """Compiles every kernel that serving can reach, so that no request waits for the compiler."""
        settings, per_row = self.settings, 1 + self.settings.draft_length
        most = settings.prefill_chunk + settings.max_batch * per_row
        token_counts = sorted({min(1 << power, most) for power in range(most.bit_length() + 1)})
        in_graphs = [size * per_row for size in settings.graph_sizes]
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
            self.run_eagerly([self.table.padding_slot] * len(query_lengths), query_lengths)
        # Attention takes another kernel when there are rows enough to fill the GPU.
        self.run_eagerly([self.table.padding_slot] * settings.max_batch, [1] * settings.max_batch)
