"""Continuous batching with chunked prefill and preemption, in plain Python.

A step may be planned while the one before it still runs, so planning counts the tokens that steps
will produce and never looks at them. How many drafts a step accepts is not known either, so pages are
reserved for all of them. The device runs steps in order: a slot or a page may be given away as soon
as its last use has been planned.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from servetune.runtime.scheduling.pages import PageAllocator, Pool, pages_for
from servetune.runtime.scheduling.request import EAGER, Request, Round


def reach(tokens: int, draft_length: int) -> int:
    """The positions that a request of `tokens` can touch. Beyond its end lie the drafts of a step that
    finished it, those of a step that was planned before that was known, and the drafter's guesses."""
    return tokens + 3 * draft_length


@dataclass(eq=False)
class _Running:
    """A request that holds a slot, with its lengths after every planned step if no draft is accepted."""

    request: Request
    slot: int
    known: int
    cached: int
    decoding: bool
    pages: list[list[int]]  # by pool
    unconfirmed: int = 0  # drafts in steps that are not yet committed
    drafted_in: int = EAGER  # the graph size of its last committed step
    room: int = 0  # tokens that its pages hold


@dataclass(frozen=True)
class Row:
    request: Request
    slot: int
    query_length: int
    decoding: bool
    owner: _Running


@dataclass
class Plan:
    rows: list[Row] = field(default_factory=list)
    admitted: list[tuple[int, Request]] = field(default_factory=list)  # (slot, request)
    new_pages: list[tuple[int, int, int, int]] = field(default_factory=list)  # (pool, slot, index, page)


class Scheduler:
    def __init__(self, pools: Sequence[Pool], max_batch: int, prefill_chunk: int, draft_length: int) -> None:
        self.allocators = [PageAllocator(pool) for pool in pools]
        self._prefill_chunk = prefill_chunk
        self._draft_length = draft_length
        self._free_slots = list(reversed(range(max_batch)))
        self._waiting: deque[Request] = deque()
        self._prefilled: set[Request] = set()
        self._running: list[_Running] = []  # oldest first
        self.preemptions = 0

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._running)

    def submit(self, request: Request, prefilled: bool = False) -> None:
        """A prefilled request has its first token, and gets its KV from elsewhere when it is admitted."""
        tokens = reach(request.longest, self._draft_length)
        if any(pages_for(tokens, a.pool.page_size) > a.pool.pages for a in self.allocators):
            raise ValueError(f"a request of {request.longest} tokens can never fit the KV pool")
        self._waiting.append(request)
        if prefilled:
            self._prefilled.add(request)

    def slot_of(self, request: Request) -> int:
        """A finished request keeps its slot and pages until the next plan."""
        return next(running.slot for running in self._running if running.request is request)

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
        while self.preemptions == preemptions and budget:
            admitted = self._admit(plan)
            if not admitted:
                break
            budget -= self._add_row(admitted, budget, plan)
        return plan

    def commit(self, plan: Plan, tokens: Sequence[Sequence[int]], graph_size: int = EAGER) -> list[Request]:
        """Takes each row's new tokens, and returns the requests that grew."""
        grown = []
        for row, new_tokens in zip(plan.rows, tokens, strict=True):
            request = row.request
            # The step after a request's last was planned before that one's tokens were seen.
            if not new_tokens or request.finished:
                continue
            if row.decoding and self._draft_length:
                accepted = len(new_tokens) - 1
                request.rounds.append(Round(len(request.output), accepted, row.owner.drafted_in))
                row.owner.drafted_in = graph_size
                row.owner.known += accepted
                row.owner.cached += accepted
                row.owner.unconfirmed -= self._draft_length
            for token in new_tokens:
                request.output.append(token)
                if request.finished:
                    break
            grown.append(request)
        return grown

    def _add_row(self, running: _Running, budget: int, plan: Plan) -> int:
        """Returns the share of the prefill budget that the row takes. Decoding takes none."""
        decoding = running.decoding
        tokens = 1 if decoding else min(running.known - running.cached, budget)
        if tokens:
            drafts = self._draft_length if decoding else 0
            plan.rows.append(Row(running.request, running.slot, tokens + drafts, decoding, running))
            running.unconfirmed += drafts
            running.cached += tokens
            running.decoding = running.cached == running.known
            running.known += running.decoding
        return 0 if decoding else tokens

    def _admit(self, plan: Plan) -> _Running | None:
        """Reserves pages for the whole prompt, so that a prefill is never begun only to be preempted."""
        while self._waiting and self._waiting[0].finished:
            self._waiting.popleft()
        if not (self._waiting and self._free_slots):
            return None
        request = self._waiting[0]
        known, prefilled = len(request.prompt) + len(request.output), request in self._prefilled
        cached = known - 1 if prefilled else 0
        running = _Running(
            request, self._free_slots[-1], known, cached, prefilled, [[] for _ in self.allocators]
        )
        if not self._grow(running, plan):
            return None
        self._prefilled.discard(self._waiting.popleft())  # after a preemption it is prefilled here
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
        # The step verifies one set of drafts, and guesses the next.
        tokens = running.known + running.unconfirmed + 2 * self._draft_length
        if tokens <= running.room:
            return True
        holdings = list(zip(self.allocators, running.pages, strict=True))
        if any(allocator.missing(owned, tokens) > allocator.free for allocator, owned in holdings):
            return False
        for pool, (allocator, owned) in enumerate(holdings):
            held = len(owned)
            allocator.grow(owned, tokens)
            plan.new_pages += [(pool, running.slot, i, page) for i, page in enumerate(owned[held:], held)]
        running.room = min(len(owned) * allocator.pool.page_size for allocator, owned in holdings)
        return True

    def _release(self, running: _Running) -> None:
        self._running.remove(running)
        self._free_slots.append(running.slot)
        for allocator, owned in zip(self.allocators, running.pages, strict=True):
            allocator.release(owned)
