"""Continuous batching with chunked prefill and preemption, in plain Python.

A step may be planned while the one before it still runs, so planning counts the tokens that steps
will produce and never looks at them. The device runs steps in order: a slot or a page may be given
away as soon as its last use has been planned.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from servetune.runtime.pages import PageAllocator, pages_for
from servetune.runtime.request import Request


@dataclass(frozen=True)
class Row:
    request: Request
    slot: int
    query_length: int


@dataclass
class Plan:
    rows: list[Row] = field(default_factory=list)
    admitted: list[tuple[int, Request]] = field(default_factory=list)  # (slot, request)
    new_pages: list[tuple[int, int, int]] = field(default_factory=list)  # (slot, index, page)


@dataclass(eq=False)
class _Running:
    """A request that holds a slot, with its lengths as they will be after every planned step."""

    request: Request
    slot: int
    known: int
    cached: int = 0
    pages: list[int] = field(default_factory=list)


class Scheduler:
    def __init__(self, pages: PageAllocator, max_batch: int, prefill_chunk: int) -> None:
        self._pages = pages
        self._prefill_chunk = prefill_chunk
        self._free_slots = list(reversed(range(max_batch)))
        self._waiting: deque[Request] = deque()
        self._running: list[_Running] = []  # oldest first
        self.preemptions = 0

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._running)

    def submit(self, request: Request) -> None:
        if pages_for(request.longest, self._pages.page_size) > self._pages.capacity:
            raise ValueError(f"a request of {request.longest} tokens can never fit the KV pool")
        self._waiting.append(request)

    def plan(self) -> Plan:
        """The next step. At most one earlier plan may still be uncommitted."""
        for running in [r for r in self._running if r.request.finished or r.known >= r.request.longest]:
            self._release(running)
        plan = Plan()
        budget = self._prefill_chunk
        preemptions = self.preemptions
        # Preemption takes from the end of this list, so it never takes a row that is planned already.
        for running in self._running:
            if self._grow_or_preempt(running, plan):
                budget -= self._add_row(running, budget, plan)
        # A request preempted just now may have a token on its way, and must not restart without it.
        while self.preemptions == preemptions and budget and (admitted := self._admit(plan)):
            budget -= self._add_row(admitted, budget, plan)
        return plan

    def commit(self, plan: Plan, tokens: Sequence[Sequence[int]]) -> list[Request]:
        """Takes each row's new tokens, and returns the requests that grew."""
        grown = []
        for row, new_tokens in zip(plan.rows, tokens, strict=True):
            before = len(row.request.output)
            for token in new_tokens:
                # The step after a stop token was planned before that token was seen.
                if not row.request.finished:
                    row.request.output.append(token)
            if len(row.request.output) > before:
                grown.append(row.request)
        return grown

    def _add_row(self, running: _Running, budget: int, plan: Plan) -> int:
        """Returns the share of the prefill budget that the row takes. Decoding takes none."""
        uncached = running.known - running.cached
        decoding = uncached == 1 and running.cached > 0
        query_length = 1 if decoding else min(uncached, budget)
        if query_length:
            plan.rows.append(Row(running.request, running.slot, query_length))
            running.cached += query_length
            running.known += running.cached == running.known
        return 0 if decoding else query_length

    def _admit(self, plan: Plan) -> _Running | None:
        """Reserves pages for the whole prompt, so that a prefill is never begun only to be preempted."""
        while self._waiting and self._waiting[0].finished:
            self._waiting.popleft()
        if not (self._waiting and self._free_slots):
            return None
        request = self._waiting[0]
        running = _Running(request, self._free_slots[-1], len(request.prompt) + len(request.output))
        if not self._grow(running, plan):
            return None
        self._waiting.popleft()
        self._running.append(running)
        plan.admitted.append((self._free_slots.pop(), request))
        return running

    def _grow_or_preempt(self, running: _Running, plan: Plan) -> bool:
        """Frees pages by preempting the newest requests. False if that reached `running` itself."""
        while not self._grow(running, plan):
            newest = self._running[-1]
            self._release(newest)
            self._waiting.appendleft(newest.request)
            self.preemptions += 1
            if newest is running:
                return False
        return True

    def _grow(self, running: _Running, plan: Plan) -> bool:
        held = len(running.pages)
        if not self._pages.grow(running.pages, running.known):
            return False
        plan.new_pages += [(running.slot, i, page) for i, page in enumerate(running.pages[held:], held)]
        return True

    def _release(self, running: _Running) -> None:
        self._running.remove(running)
        self._free_slots.append(running.slot)
        self._pages.release(running.pages)
