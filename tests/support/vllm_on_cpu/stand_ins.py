"""Lets vLLM's ordinary wheel run on a CPU, by standing in for the compiled kernels that it lacks there."""

import os

import torch
from torch.nn.functional import scaled_dot_product_attention


def platform():
    return os.environ.get("STAND_IN_PLATFORM", "vllm.platforms.cpu.CpuPlatform")


def _store(key, value, keys, values, slots, *_, **__):
    """The pools are [block, head, slot, dim]."""
    (rows,) = torch.where(slots >= 0)
    blocks, places = slots[rows] // keys.shape[2], slots[rows] % keys.shape[2]
    keys[blocks, :, places], values[blocks, :, places] = key[rows], value[rows]


def _attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    starts, block = query_start_loc.tolist(), key_cache.shape[2]
    for start, end, length, blocks in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        used = blocks[: (length + block - 1) // block]
        keys, values = (
            pool[used].transpose(0, 1).flatten(1, 2)[:, :length] for pool in (key_cache, value_cache)
        )
        visible = torch.arange(length) <= torch.arange(length - (end - start), length)[:, None]
        heads = query[start:end].transpose(0, 1)
        attended = scaled_dot_product_attention(heads, keys, values, visible, scale=scale, enable_gqa=True)
        output[start:end] = attended.transpose(0, 1)


def _nothing(*_, **__):
    return None


def register():
    from vllm.v1.attention.backends.cpu_attn import ops

    torch.ops._C.silu_and_mul = torch.ops._C.init_cpu_memory_env = ops.cpu_attn_get_scheduler_metadata = (
        _nothing
    )
    ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = _store, _attend
