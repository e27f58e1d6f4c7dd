"""The handoff between roles, with requests as large as a server may get."""

import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from servetune.runtime.disaggregated.channel import GlooChannel
from servetune.runtime.disaggregated.roles import GenerationRole, serve_context
from servetune.runtime.kv.cache import KVCache, KVLayout
from servetune.runtime.kv.geometry import TARGET, KVGeometry
from servetune.runtime.scheduling.request import Request
from tiny_models import load, make_engine, run_to_the_end

CPU = torch.device("cpu")


def narrow_pipe():
    """It holds a few kilobytes, and a write that nobody reads fails in the end."""
    ends = socket.socketpair()
    for end in ends:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 20, 0))
    return [Connection(end.detach()) for end in ends]


def test_long_prompts_go_out_while_a_prompts_logprobs_come_back(checkpoints, tmp_path):
    model, (ours, theirs) = load(checkpoints("llama"), CPU), narrow_pipe()
    context, generation = (make_engine(model, pages=1000, context=1010) for _ in range(2))
    size = context.payload_layout.payload_bytes(1000)

    def channel(rank):
        return GlooChannel(torch.empty(6, size, dtype=torch.uint8), str(tmp_path / "store"), rank)

    with theirs, ThreadPoolExecutor(1) as other, ours:
        prefilling = other.submit(lambda: serve_context(context, theirs, channel(0)))
        role = GenerationRole(generation, ours, channel(1))
        role.submit(scored := Request(list(range(100)), 2, top_logprobs=20, scores_prompt=True))
        assert ours.poll(60)  # its answer has begun, and is more than the pipe holds
        others = run_to_the_end(role, [Request([token] * 1000, 2) for token in range(5)])
        ours.send(None)
        prefilling.result()
    assert len(scored.prompt_logprobs) == 99
    assert [len(request.output) for request in (scored, *others)] == [2] * 6


class LargestCopy(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if not any(returned.alias_info for returned in operation._schema.returns):
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


def test_a_long_prompts_kv_is_gathered_without_a_second_copy_of_it():
    """A server's pools leave a GPU less free memory than that copy would take."""
    length, pages, layout = 20_001, 1251, KVLayout({TARGET: KVGeometry(2, 2, 8)}, 16, torch.float32)
    kv, page_tables = KVCache(layout, pages, CPU), (torch.randperm(pages) + 1).view(1, 1, -1)
    payload = torch.randint(256, (layout.payload_bytes(length),), dtype=torch.uint8)
    gathered = torch.zeros_like(payload)
    kv.scatter(page_tables, length, payload)
    with LargestCopy() as largest:
        kv.gather(page_tables, length, gathered)
    assert torch.equal(gathered, payload)
    assert 0 < largest.nbytes < payload.nbytes / 8
