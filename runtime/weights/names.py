"""One name for each tensor, whether MiniMax published it or transformers saved it, fused or not."""

import re
from collections.abc import Callable
from functools import cache, partial

import torch

from servetune.runtime.weights.checkpoint import StoredTensors

_RENAMED = (
    (r"^language_model\.", ""),
    (r"^model\.language_model\.", "model."),
    (r"\.block_sparse_moe\.e_score", ".mlp.gate.e_score"),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.indexer\.", ".index_"),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"\.w2\.", ".down_proj."),
)


def by_our_names(stored: StoredTensors) -> StoredTensors:
    tensors: StoredTensors = {}
    for name, read in stored.items():
        for pattern, replacement in _RENAMED:
            name = re.sub(pattern, replacement, name)
        tensors |= {
            part: view for whole in _by_expert(name, read).items() for part, view in _halves(*whole).items()
        }
    return tensors


def _by_expert(name: str, read: Callable[[], torch.Tensor]) -> StoredTensors:
    if not name.endswith((".experts.gate_up_proj", ".experts.down_proj")):
        return {name: read}
    (block, _, projection), stack = name.rpartition("."), cache(read)
    return {f"{block}.{e}.{projection}.weight": partial(lambda e: stack()[e], e) for e in range(len(stack()))}


def _halves(name: str, read: Callable[[], torch.Tensor]) -> StoredTensors:
    def half(index: int) -> torch.Tensor:
        both = read()
        return both.chunk(2)[index] if both.numel() > 1 else both  # a tensor's scale serves both

    if ".gate_up_proj." not in name:
        return {name: read}
    return {name.replace("gate_up", part): partial(half, index) for index, part in enumerate(("gate", "up"))}
