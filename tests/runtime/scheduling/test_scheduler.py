"""Seeded property tests. A mock device with tiny pages checks each plan as the real one would run it."""

import random
from collections import Counter, deque

import pytest

from servetune.runtime.scheduling.pages import PADDING_PAGE, PageAllocator, Pool, pages_for
from servetune.runtime.scheduling.request import Request
from servetune.runtime.scheduling.scheduler import Scheduler, reach


def next_token(context):
    return hash(tuple(context)) % 5


def served_alone(request):
    tokens = list(request.prompt)
    while len(tokens) < request.longest:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_tokens:
            break
    return tokens[len(request.prompt) :]


class MockDevice:
    """A KV entry is a digest of all that it depends on, so a shared or stale page is noticed when it is read.

    With drafts, the last pool is a drafter's, whose entries also depend on the token that follows.
    """

    def __init__(self, pools, drafts):
        self.pools, self.drafts = pools, drafts
        self.kv, self.tokens, self.cached, self.page_table, self.salts = {}, {}, {}, {}, {}

    def entries(self, slot, positions):
        for pool, size in enumerate(pool.page_size for pool in self.pools):
            ahead = bool(self.drafts) and pool == len(self.pools) - 1
            for position in positions:
                place = pool, self.page_table[slot][pool, position // size], position % size
                yield place, hash((self.salts[slot], *self.tokens[slot][: position + 1 + ahead]))

    def run(self, plan, handed_over):
        for slot, request, cached in plan.admitted:
            self.tokens[slot], self.cached[slot] = request.prompt + request.output, cached
            self.page_table[slot], self.salts[slot] = {}, request.cache_salt
        for pool, slot, index, page in plan.new_pages:
            assert page != PADDING_PAGE
            self.page_table[slot][pool, index] = page
        for slot, request, cached in plan.admitted:
            if request in handed_over:
                handed_over.remove(request)
                self.kv |= self.entries(slot, range(cached))
        produced = [self.run_row(row.slot, row.query_length) for row in plan.rows]
        for row in plan.rows:
            assert dict(self.entries(row.slot, range(self.cached[row.slot]))).items() <= self.kv.items()
        return produced

    def run_row(self, slot, query_length):
        tokens, start = self.tokens[slot], self.cached[slot]
        drafted, known = start + query_length - len(tokens), len(tokens)
        assert drafted <= 0 or drafted == self.drafts
        if drafted >= 0:
            for _ in range(1 + hash((7, *tokens)) % (drafted + 1)):
                tokens.append(next_token(tokens))
        self.cached[slot] = cached = min(start + query_length, len(tokens) - 1)
        spoilt = range(cached, max(start + query_length, cached + self.drafts - 1))  # by drafts and guesses
        self.kv |= {place: None for place, _ in self.entries(slot, spoilt)}
        self.kv |= self.entries(slot, range(start, cached))
        return tokens[known:]


def check_counts(scheduler):
    """Each page is free, or a request's own, or in one block, whose references are its holders."""
    cache, holdings = scheduler.cache, [running.holding for running in scheduler._running]
    holders = Counter(block for holding in holdings for block in holding.blocks if block)
    assert {block: block.references for block in cache.blocks.values() if block.references} == holders
    assert set(cache.unused.values()) == set(cache.blocks.values()) - set(holders)
    for pool, allocator in enumerate(cache.allocators):
        pages = [*allocator._free, *(page for block in cache.blocks.values() for page in block.pages[pool])]
        for holding in holdings:
            shared = {page for block in holding.blocks if block for page in block.pages[pool]}
            assert shared <= set(holding.pages[pool])
            pages += [page for page in holding.pages[pool] if page not in shared]
        assert sorted(pages) == list(range(1, allocator.pool.pages + 1))


def random_requests(rng):
    """With two tokens and a few stems, prefixes are often shared and often part at a page's end."""
    stems = [rng.choices(range(2), k=12) for _ in range(2)]
    return [
        Request(
            rng.choice(stems)[: rng.randint(0, 12)] + rng.choices(range(2), k=rng.randint(1, 3)),
            rng.randint(1, 12),
            frozenset(stop),
            cache_salt=rng.choice([None, None, None, "", "other"]),
        )
        for stop in rng.choices([(), (0,)], k=rng.randint(1, 15))
    ]


def simulate(seed, lag, caches=False, cancels=False, lookahead=None):
    rng = random.Random(seed)
    max_batch, chunk, drafts = rng.randint(1, 6), rng.randint(1, 12), rng.choice([0, 0, 1, 3])
    requests = random_requests(rng)
    longest = reach(max(request.longest for request in requests), drafts)
    sizes = [rng.randint(1, 4) for _ in range(rng.randint(1, 2))]
    pools = [Pool(pages_for(longest, size) + rng.randint(0, 8), size) for size in sizes]
    handed_over = {r for r in requests if rng.random() < 0.3 and len(served_alone(r)) > 1}
    lookahead = min(drafts, 1) if lookahead is None else lookahead
    scheduler = Scheduler(pools, max_batch, chunk, drafts, lookahead if caches else None)
    device, arriving, launched, first_admitted = MockDevice(pools, drafts), deque(requests), deque(), {}
    for _ in range(5000):
        while arriving and rng.random() < 0.6:
            request = arriving.popleft()
            if request in handed_over:
                request.output.append(next_token(request.prompt))
            scheduler.submit(request, prefilled=request in handed_over)
        if cancels and rng.random() < 0.1 and (request := rng.choice(requests)) not in arriving:
            scheduler.cancel(request)
        plan = scheduler.plan()
        check_counts(scheduler)
        assert not any(running.request.cancelled for running in scheduler._running)
        assert len({row.slot for row in plan.rows} & set(range(max_batch))) == len(plan.rows)
        assert all(row.query_length >= 1 for row in plan.rows)
        assert sum(row.query_length for row in plan.rows if not row.decoding) <= chunk
        first_admitted |= {request: None for _, request, _ in plan.admitted}
        launched.append((plan, device.run(plan, handed_over)))
        if len(launched) > lag:
            assert not any(request.cancelled for request in scheduler.commit(*launched.popleft()))
        if scheduler.idle and not arriving and not any(plan.rows for plan, _ in launched):
            break
    for request in requests:
        assert request.output == served_alone(request)[: len(request.output) if request.cancelled else None]
    assert list(first_admitted) == [r for r in requests if r in first_admitted or not r.cancelled]
    assert scheduler.idle
    assert scheduler.load.used_pages == 0
    assert caches or not scheduler.load.cached_pages
    return requests, scheduler.preemptions


@pytest.mark.parametrize("lag", [0, 1])
def test_every_request_gets_the_tokens_and_rounds_that_it_would_get_alone(lag):
    preempting = reusing = 0
    for seed in range(1000):
        (plain, preemptions), (cached, _) = simulate(seed, lag), simulate(seed, lag, caches=True)
        assert [request.rounds for request in cached] == [request.rounds for request in plain]
        assert not any(request.cached_tokens for request in plain)
        preempting += preemptions > 0
        reusing += any(request.cached_tokens for request in cached)
    assert preempting > 200
    assert reusing > 400


@pytest.mark.parametrize("caches", [False, True])
def test_a_cancelled_request_frees_its_pages_and_disturbs_no_other(caches):
    runs = [simulate(seed, seed % 2, caches, cancels=True)[0] for seed in range(300)]
    assert sum(r.cancelled and r.output != served_alone(r) for requests in runs for r in requests) > 100


def test_the_mock_notices_a_key_that_does_not_look_ahead():
    with pytest.raises(AssertionError):
        for seed in range(100):
            simulate(seed, 0, caches=True, lookahead=0)


def cached_tokens(scheduler, *prompts, **fields):
    """They are sent together."""
    requests = [Request(list(prompt), 1, **fields) for prompt in prompts]
    for request in requests:
        scheduler.submit(request)
    while not scheduler.idle:
        plan = scheduler.plan()
        scheduler.commit(plan, [[0] * (row.owner.cached >= row.owner.prefill_end) for row in plan.rows])
    return [request.cached_tokens for request in requests]


def test_requests_that_come_together_share_their_prefix_but_for_the_last_token():
    scheduler = Scheduler([Pool(50, 4)], 8, 5, 0, cache_lookahead=0)
    assert cached_tokens(scheduler, range(16), range(16), range(17), [*range(7), 99, 8]) == [0, 12, 16, 4]
    assert cached_tokens(scheduler, range(17), range(17), cache_salt="mine") == [0, 16]
    assert cached_tokens(scheduler, range(17), scores_prompt=True) == [0]


def test_the_least_recently_used_prefix_is_evicted_from_its_tail():
    scheduler = Scheduler([Pool(7, 2)], 1, 64, 0, cache_lookahead=0)
    first, second, third = (range(start, start + 5) for start in (10, 20, 30))
    assert cached_tokens(scheduler, first, second, first, third, [40, 41, 42]) == [0, 0, 4, 0, 0]
    assert cached_tokens(scheduler, third, first, second) == [4, 4, 2]


def test_a_request_that_can_never_fit_is_refused():
    with pytest.raises(ValueError, match="never fit"):
        Scheduler([Pool(2, 4)], 1, 8, 0).submit(Request([1] * 6, 3))


def test_pages_are_never_shared_or_lost():
    for seed in range(200):
        rng = random.Random(seed)
        capacity, page_size = rng.randint(1, 20), rng.randint(1, 4)
        pages, owners = PageAllocator(Pool(capacity, page_size)), [[] for _ in range(4)]
        for _ in range(100):
            owned, tokens = rng.choice(owners), rng.randint(0, 30)
            before, free = list(owned), pages.free
            if rng.random() < 0.3:
                pages.release(owned)
                assert not owned
            elif pages.grow(owned, tokens):
                assert owned[: len(before)] == before
                assert len(owned) == max(len(before), -(-tokens // page_size))
            else:
                assert owned == before
                assert tokens > (len(before) + free) * page_size
            held = [page for owner in owners for page in owner]
            assert len(set(held) & set(range(1, capacity + 1))) == len(held) == capacity - pages.free
