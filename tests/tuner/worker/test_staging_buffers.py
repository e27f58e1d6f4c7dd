"""A server's context role takes all the memory that it may, and still has room to hand over."""

import pytest
import torch

from servetune.runtime.base.errors import BadInput
from servetune.runtime.engine.loop import Engine
from servetune.runtime.kv import cache
from servetune.tuner.worker import handoff
from servetune.tuner.worker.specs import Demand, role_specs

MEMORY = 20 << 20


@pytest.fixture
def opened(configs, checkpoints, monkeypatch):
    """As on a GPU, whatever is allocated is no longer available."""
    model = [f"model.path={checkpoints('llama')}", "model.dtype=float32"]
    (config,) = configs(*model, "arm=disaggregated", "kv.prefix_cache=true")
    taken, empty = [], torch.empty

    def counting_empty(*shape, **options):
        made = empty(*shape, **options)
        taken.append(0 if made.is_meta else made.nbytes)
        return made

    monkeypatch.setattr(torch, "empty", counting_empty)
    for module in (cache, handoff):
        monkeypatch.setattr(module, "available_bytes", lambda _: MEMORY - sum(taken))

    def open_role(context):
        spec = role_specs(config, Demand(context, context - 1, samples=True)).prefilling
        return handoff.ContextRole(None).open(config, spec, Engine), sum(taken)

    return open_role


def test_the_pool_takes_what_the_staging_buffers_leave(opened):
    (buffers, size), taken = opened(500)
    assert buffers * size > 0.1 * MEMORY  # which is all that kv.memory_fraction would leave
    assert 0.9 * MEMORY < taken < MEMORY


def test_buffers_that_cannot_fit_are_refused(opened):
    with pytest.raises(BadInput, match=r"context\.max_batch: handing over 8 prompts of 4999 tokens"):
        opened(5000)
