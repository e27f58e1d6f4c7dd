"""Seeded property tests. A mock device with tiny pages checks each plan as the real one would run it."""

import random
from collections import deque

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
    """Its KV entry for a token is the token, so a shared or stale page changes what is generated."""

    def __init__(self, pools, drafts, rng):
        self.pools, self.drafts, self.rng = pools, drafts, rng
        self.kv, self.tokens, self.cached, self.page_table = {}, {}, {}, {}

    def places(self, slot, position):
        sizes = enumerate(pool.page_size for pool in self.pools)
        return [
            (pool, self.page_table[slot][pool, position // size], position % size) for pool, size in sizes
        ]

    def write(self, slot, start, tokens):
        for position, token in enumerate(tokens, start):
            self.kv |= dict.fromkeys(self.places(slot, position), token)

    def run(self, plan, handed_over):
        for slot, request in plan.admitted:
            self.tokens[slot], self.cached[slot], self.page_table[slot] = (
                request.prompt + request.output,
                0,
                {},
            )
        for pool, slot, index, page in plan.new_pages:
            self.page_table[slot][pool, index] = page
        for slot, request in plan.admitted:
            if request in handed_over:
                handed_over.remove(request)
                self.write(slot, 0, request.prompt)
                self.cached[slot] = len(request.prompt)
        in_use = [(key[0], page) for row in plan.rows for key, page in self.page_table[row.slot].items()]
        assert len(in_use) == len(set(in_use))
        assert PADDING_PAGE not in {page for _, page in in_use}
        return [self.run_row(row.slot, row.query_length) for row in plan.rows]

    def run_row(self, slot, query_length):
        tokens, start = self.tokens[slot], self.cached[slot]
        drafted, known = start + query_length - len(tokens), len(tokens)
        assert drafted <= 0 or drafted == self.drafts
        self.write(slot, start, (tokens + [-1] * drafted)[start : start + query_length])
        self.cached[slot] = min(start + query_length, known)
        if drafted >= 0:
            for _ in range(1 + self.rng.randint(0, drafted)):
                self.write(slot, len(tokens) - 1, tokens[-1:])
                context = [{self.kv[place] for place in self.places(slot, p)} for p in range(len(tokens))]
                tokens.append(next_token(token for (token,) in context))
            self.cached[slot] = len(tokens) - 1
        self.write(slot, self.cached[slot], [-1] * (self.drafts - 1))  # the drafter's guesses
        return tokens[known:]


def simulate(seed, lag):
    rng = random.Random(seed)
    max_batch, chunk, drafts = rng.randint(1, 6), rng.randint(1, 12), rng.choice([0, 0, 1, 3])
    requests = [
        Request(rng.choices(range(5), k=rng.randint(1, 12)), rng.randint(1, 12), frozenset(stop))
        for stop in rng.choices([(), (0,)], k=rng.randint(1, 15))
    ]
    longest = reach(max(request.longest for request in requests), drafts)
    sizes = [rng.randint(1, 4) for _ in range(rng.randint(1, 2))]
    pools = [Pool(pages_for(longest, size) + rng.randint(0, 8), size) for size in sizes]
    scheduler, device = Scheduler(pools, max_batch, chunk, drafts), MockDevice(pools, drafts, rng)
    arriving, launched, first_admitted, handed_over = deque(requests), deque(), {}, set()
    for _ in range(5000):
        while arriving and rng.random() < 0.6:
            request = arriving.popleft()
            if rng.random() < 0.3 and len(served_alone(request)) > 1:
                request.output.append(next_token(request.prompt))
                handed_over.add(request)
            scheduler.submit(request, prefilled=request in handed_over)
        plan = scheduler.plan()
        assert len({row.slot for row in plan.rows} & set(range(max_batch))) == len(plan.rows)
        assert all(row.query_length >= 1 for row in plan.rows)
        assert sum(row.query_length for row in plan.rows if not row.decoding) <= chunk
        first_admitted |= {request: None for _, request in plan.admitted}
        launched.append((plan, device.run(plan, handed_over)))
        if len(launched) > lag:
            scheduler.commit(*launched.popleft())
        if scheduler.idle and not arriving and not any(plan.rows for plan, _ in launched):
            break
    assert [request.output for request in requests] == [served_alone(request) for request in requests]
    assert list(first_admitted) == requests
    assert scheduler.idle
    assert [allocator.free for allocator in scheduler.allocators] == [pool.pages for pool in pools]
    return scheduler.preemptions


@pytest.mark.parametrize("lag", [0, 1])
def test_every_request_gets_the_tokens_it_would_get_alone(lag):
    preemptions = [simulate(seed, lag) for seed in range(1000)]
    assert sum(count > 0 for count in preemptions) > 200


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
