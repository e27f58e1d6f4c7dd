"""Continuous batching with chunked prefill and preemption, in plain Python.

A step may be planned while the one before it still runs, so planning counts the tokens that steps
will produce and never looks at them. How many drafts a step accepts is not known either, so pages are
reserved for all of them. The device runs steps in order: a slot or a page may be given away as soon
as its last use has been planned, and a page may be shared as soon as its writing has been.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from servetune.runtime.scheduling.load import Load
from servetune.runtime.scheduling.pages import Pool, pages_for
from servetune.runtime.scheduling.prefix_cache import Holding, PrefixCache
from servetune.runtime.scheduling.request import EAGER, Request, Round


def reach(tokens: int, draft_length: int) -> int:
    """The positions that a request of `tokens` can touch. Beyond its end lie the drafts of a step that
    finished it, those of a step that was planned before that was known, and the drafter's guesses."""
    return tokens + 3 * draft_length


@dataclass(eq=False)
class _Waiting:
    holding: Holding  # with no pages yet
    prefilled: bool = False
    preempted: bool = False


@dataclass(eq=False)
class _Running:
    """A request that holds a slot, with its lengths after every planned step if no draft is accepted."""

    request: Request
    holding: Holding
    slot: int
    known: int
    cached: int
    prefill_end: int  # it decodes once that many tokens are cached
    unconfirmed: int = 0  # drafts in steps that are not yet committed
    drafted_in: int = EAGER  # the graph size of its last committed step


@dataclass
class Row:
    request: Request
    slot: int
    query_length: int
    decoding: bool
    owner: _Running
    scored_from: int | None = None  # where its chunk starts, if that needs the prompt's logprobs


class Admission(NamedTuple):
    slot: int
    request: Request
    cached: int = 0  # tokens whose KV its pages hold already


@dataclass
class Plan:
    rows: list[Row] = field(default_factory=list)
    admitted: list[Admission] = field(default_factory=list)
    new_pages: list[tuple[int, int, int, int]] = field(default_factory=list)  # (pool, slot, index, page)
    drafts: int = 0  # the positions that each decoding row has for them


class Scheduler:
    def __init__(
        self,
        pools: Sequence[Pool],
        max_batch: int,
        prefill_chunk: int,
        draft_length: int,
        cache_lookahead: int | None = None,
    ) -> None:
        """`cache_lookahead` turns the prefix cache on, and is explained there."""
        self.cache = PrefixCache(pools, cache_lookahead)
        self._pools = pools
        self._prefill_chunk = prefill_chunk
        self._draft_length = draft_length
        self._free_slots = list(reversed(range(max_batch)))
        self._waiting: deque[_Waiting] = deque()
        self._running: list[_Running] = []  # oldest first
        self.preemptions = 0

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._running)

    @property
    def load(self) -> Load:
        pages, cached = self._pools[0].pages, self.cache.unused_pages
        used = pages - self.cache.allocators[0].free - cached
        return Load(len(self._running), len(self._waiting), pages, used, cached, self.preemptions)

    def submit(self, request: Request, prefilled: bool = False) -> None:
        """A prefilled request has its first token, and gets its KV from elsewhere when it is admitted."""
        tokens = reach(request.longest, self._draft_length)
        if any(pages_for(tokens, pool.page_size) > pool.pages for pool in self._pools):
            raise ValueError(f"a request of {request.longest} tokens can never fit the KV pool")
        self._waiting.append(_Waiting(self.cache.holding_for(request), prefilled))

    def cancel(self, request: Request) -> None:
        """The next plan frees its slot and pages."""
        request.cancelled = True
        self._waiting = deque(each for each in self._waiting if each.holding.request is not request)

    def slot_of(self, request: Request) -> int:
        """A finished request keeps its slot and pages until the next plan."""
        return next(running.slot for running in self._running if running.request is request)

    def plan(self, drafts_for: Callable[[int], int] | None = None) -> Plan:
        """The next step. At most one earlier plan may still be uncommitted.

        `drafts_for` gives its draft length from its count of rows, if that is not always the full one.
        """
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
        plan.drafts = drafts_for(len(plan.rows)) if drafts_for else self._draft_length
        for row in plan.rows if plan.drafts else ():
            if row.decoding:
                row.query_length += plan.drafts
                row.owner.unconfirmed += plan.drafts
        return plan

    def commit(
        self,
        plan: Plan,
        tokens: Sequence[Sequence[int]],
        graph_size: int = EAGER,
        drafted: Sequence[int] | None = None,
    ) -> list[Request]:
        """Takes each row's new tokens, and returns the requests that grew.

        `drafted` counts the drafts that each row had, if some may have had fewer than the plan has room for.
        """
        grown = []
        for row, new_tokens, drafts in zip(
            plan.rows, tokens, drafted or [plan.drafts] * len(tokens), strict=True
        ):
            request = row.request
            # The step after a request's last was planned before that one's tokens were seen.
            if not new_tokens or request.finished:
                continue
            if row.decoding and self._draft_length:
                accepted = len(new_tokens) - 1
                if drafts:
                    request.rounds.append(Round(len(request.output), accepted, row.owner.drafted_in, drafts))
                row.owner.drafted_in = graph_size
                row.owner.known += accepted
                row.owner.cached += accepted
                row.owner.unconfirmed -= plan.drafts
            for token in new_tokens:
                request.output.append(token)
                if request.finished:
                    break
            grown.append(request)
        return grown

    def _add_row(self, running: _Running, budget: int, plan: Plan) -> int:
        """Returns the share of the prefill budget that the row takes. Decoding takes none."""
        request, start = running.request, running.cached
        decoding = start >= running.prefill_end
        tokens = 1 if decoding else min(running.prefill_end - start, budget)
        if tokens:
            is_scored = not decoding and request.awaits_prompt_logprobs and start < len(request.prompt) - 1
            scored_from = start if is_scored else None
            plan.rows.append(Row(request, running.slot, tokens, decoding, running, scored_from))
            running.cached += tokens
            running.known = max(running.known, running.cached + 1)
            self.cache.publish(running.holding, running.cached)
        return 0 if decoding else tokens

    def _admit(self, plan: Plan) -> _Running | None:
        """Reserves pages for the whole prompt, so that a prefill is never begun only to be preempted."""
        while self._waiting and self._waiting[0].holding.request.finished:
            self._waiting.popleft()
        if not (self._waiting and self._free_slots):
            return None
        waiting = self._waiting[0]
        holding, request = waiting.holding, waiting.holding.request
        known = len(request.prompt) + len(request.output)
        # A request that resumes stops one token short and drafts there. Its next step is then the round
        # that it would have had anyway, so preemption changes no accepted count.
        stops_short = waiting.prefilled or (request.output and self._draft_length)
        prefill_end = known - 1 if stops_short else known
        reusable = 0 if waiting.prefilled or request.awaits_prompt_logprobs else prefill_end - 1
        reused = self.cache.reuse(holding, reusable)
        cached = prefill_end if waiting.prefilled else reused
        running = _Running(request, holding, self._free_slots[-1], known, cached, prefill_end)
        if not self.cache.grow(holding, self._tokens_to_hold(running)):
            self.cache.release(holding)
            return None
        if not (waiting.preempted or waiting.prefilled):
            request.cached_tokens = reused
        self._waiting.popleft()
        self._running.append(running)
        plan.admitted.append(Admission(self._free_slots.pop(), request, cached))
        _add_pages(plan, running, [0] * len(self._pools))
        return running

    def _grow_or_preempt(self, running: _Running, plan: Plan) -> bool:
        """Frees pages by preempting the newest requests. False if that reached `running` itself."""
        tokens = self._tokens_to_hold(running)
        if tokens <= running.holding.room:
            return True
        held = [len(owned) for owned in running.holding.pages]
        while not self.cache.grow(running.holding, tokens):
            newest = self._running[-1]
            self._release(newest)
            self._waiting.appendleft(_Waiting(newest.holding, preempted=True))
            self.preemptions += 1
            if newest is running:
                return False
        _add_pages(plan, running, held)
        return True

    def _tokens_to_hold(self, running: _Running) -> int:
        """A step verifies one set of drafts, and guesses the next."""
        return running.known + running.unconfirmed + 2 * self._draft_length

    def _release(self, running: _Running) -> None:
        self._running.remove(running)
        self._free_slots.append(running.slot)
        self.cache.publish(running.holding, running.cached)
        self.cache.release(running.holding)


def _add_pages(plan: Plan, running: _Running, held: Sequence[int]) -> None:
    """Those after the first `held` of each pool."""
    for pool, (owned, first) in enumerate(zip(running.holding.pages, held, strict=True)):
        plan.new_pages += [(pool, running.slot, i, page) for i, page in enumerate(owned[first:], first)]
