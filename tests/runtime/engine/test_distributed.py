"""Ranks as threads, with steps overlapped as on a GPU. test_ranks.py has them as processes."""

from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe

import pytest
import torch

from servetune.runtime.engine.distributed import DistributedEngine, follow
from servetune.runtime.models.source import ModelSource
from servetune.runtime.parallel.layout import Layout
from servetune.runtime.parallel.ranks import Ranks
from tiny_heads import PROMPTS, load_head
from tiny_models import load, make_engine, serve

pytestmark = pytest.mark.thorough

CPU = torch.device("cpu")
STOP = frozenset(range(0, 256, 25))


@pytest.mark.parametrize("layout", [Layout(2, 1), Layout(2, 2, attention_dp=True)], ids=["tp", "dp"])
def test_overlap_stops_and_preemption_change_no_token(layout, checkpoints, moe_heads, tmp_path):
    folder, head = checkpoints("minimax_m3_vl_text"), moe_heads("minimax_m3_vl_text")
    source, (ours, theirs) = ModelSource(str(folder)), Pipe()

    def engine(rank):
        ranks = Ranks.connect(layout, rank, str(tmp_path / "store"), CPU)
        model = source.load(source.placement(torch.float32, CPU, "none", ranks))
        made = make_engine(
            model, 22, drafter=load_head(head, folder, model), graph_sizes=(2, 4), prefill_chunk=16
        )
        made.overlap = True
        return made

    with ThreadPoolExecutor(1) as other, ours:
        followed = other.submit(lambda: follow(engine(1), theirs))
        requests = serve(DistributedEngine(leader := engine(0), [ours]), PROMPTS[:7], 20, STOP)
        ours.send(None)
        followed.result()
    expected = serve(make_engine(load(folder, CPU)), PROMPTS[:7], 20, STOP)
    assert [request.output for request in requests] == [request.output for request in expected]
    assert leader.counts.preemptions
    assert len({len(request.output) for request in requests}) > 2
