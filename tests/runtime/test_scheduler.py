"""Seeded property tests. A mock device with tiny pages checks each plan as the real one would run it."""

import random
from collections import deque

import pytest

from servetune.runtime.pages import PADDING_PAGE, PageAllocator, pages_for
from servetune.runtime.request import Request
from servetune.runtime.scheduler import Scheduler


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

    def __init__(self, page_size):
        self.page_size = page_size
        self.kv, self.tokens, self.cached, self.page_table = {}, {}, {}, {}

    def place(self, slot, position):
        return self.page_table[slot][position // self.page_size], position % self.page_size

    def run(self, plan):
        for slot, request in plan.admitted:
            self.tokens[slot], self.cached[slot], self.page_table[slot] = (
                request.prompt + request.output,
                0,
                {},
            )
        for slot, index, page in plan.new_pages:
            self.page_table[slot][index] = page
        in_use = [page for row in plan.rows for page in self.page_table[row.slot].values()]
        assert len(in_use) == len(set(in_use))
        assert PADDING_PAGE not in in_use
        return [self.run_row(row.slot, row.query_length) for row in plan.rows]

    def run_row(self, slot, query_length):
        length = self.cached[slot] + query_length
        for position in range(self.cached[slot], length):
            self.kv[self.place(slot, position)] = self.tokens[slot][position]
        self.cached[slot] = length
        if length < len(self.tokens[slot]):
            return []
        self.tokens[slot].append(next_token(self.kv[self.place(slot, p)] for p in range(length)))
        return self.tokens[slot][-1:]


def simulate(seed, lag):
    rng = random.Random(seed)
    page_size, max_batch, chunk = rng.randint(1, 4), rng.randint(1, 6), rng.randint(1, 12)
    requests = [
        Request(rng.choices(range(5), k=rng.randint(1, 12)), rng.randint(1, 12), frozenset(stop))
        for stop in rng.choices([(), (0,)], k=rng.randint(1, 15))
    ]
    capacity = pages_for(max(request.longest for request in requests), page_size) + rng.randint(0, 8)
    pages, device = PageAllocator(capacity, page_size), MockDevice(page_size)
    scheduler = Scheduler(pages, max_batch, chunk)
    arriving, launched, first_admitted = deque(requests), deque(), {}
    for _ in range(5000):
        while arriving and rng.random() < 0.6:
            scheduler.submit(arriving.popleft())
        plan = scheduler.plan()
        assert len({row.slot for row in plan.rows} & set(range(max_batch))) == len(plan.rows)
        assert all(row.query_length >= 1 for row in plan.rows)
        assert sum(row.query_length for row in plan.rows if row.query_length > 1) <= chunk
        first_admitted |= {request: None for _, request in plan.admitted}
        launched.append((plan, device.run(plan)))
        if len(launched) > lag:
            scheduler.commit(*launched.popleft())
        if scheduler.idle and not arriving and not any(plan.rows for plan, _ in launched):
            break
    assert [request.output for request in requests] == [served_alone(request) for request in requests]
    assert list(first_admitted) == requests
    assert scheduler.idle
    assert pages.free == capacity
    return scheduler.preemptions


@pytest.mark.parametrize("lag", [0, 1])
def test_every_request_gets_the_tokens_it_would_get_alone(lag):
    preemptions = [simulate(seed, lag) for seed in range(1000)]
    assert sum(count > 0 for count in preemptions) > 200


def test_a_request_that_can_never_fit_is_refused():
    with pytest.raises(ValueError, match="never fit"):
        Scheduler(PageAllocator(2, 4), 1, 8).submit(Request([1] * 6, 3))


def test_pages_are_never_shared_or_lost():
    for seed in range(200):
        rng = random.Random(seed)
        capacity, page_size = rng.randint(1, 20), rng.randint(1, 4)
        pages, owners = PageAllocator(capacity, page_size), [[] for _ in range(4)]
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
