import random

import pytest
import torch

from servetune.kernels.fused import ngram
from servetune.kernels.fused.penalties import History
from tiny_heads import plain_lookup


@pytest.mark.parametrize("look_up", [ngram.look_up_reference, ngram.look_up_triton])
@pytest.mark.parametrize(("shortest", "longest", "length"), [(1, 1, 1), (2, 8, 5), (5, 5, 4)])
def test_it_copies_what_followed_the_longest_and_latest_match(look_up, shortest, longest, length, device):
    rng = random.Random(0)
    sizes = [1, 2, 3, 6, 1023, 1024, 1025, 2100, *rng.choices(range(1, 60), k=12)]
    rows = [rng.choices(range(rng.choice([1, 2, 3, 9, 5000])), k=2200) for _ in sizes]
    slots = rng.sample(range(len(sizes)), len(sizes))
    history = History(
        *(torch.tensor(each, dtype=torch.int32, device=device) for each in (rows, slots, sizes))
    )
    drafts, counts = look_up(history, shortest, longest, length)
    found = [row[:count] for row, count in zip(drafts.tolist(), counts.tolist(), strict=True)]
    expected = [
        plain_lookup(rows[s][:n], length, shortest, longest) for s, n in zip(slots, sizes, strict=True)
    ]
    assert found == expected
    assert {len(row) for row in found} == {0, length}
