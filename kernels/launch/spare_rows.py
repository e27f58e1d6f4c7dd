"""Room for more rows behind a GEMM's input.

Hopper's copy engine is slow to read a box that ends well past its matrix. The MXFP8 GEMM therefore takes its
last block of rows whole where the memory is there. No row of a product depends on another row of the input.
"""

from collections.abc import Sequence

import torch

_BLOCK = 128  # the most rows that one of that GEMM's blocks holds
_FEWEST = 33  # in smaller blocks, reading the weights hides the loss


def empty_input(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    rows, *rest = shape
    return like.new_empty(rows + -rows % _BLOCK if rows >= _FEWEST else rows, *rest)[:rows]


def in_whole_blocks(x: torch.Tensor, block: int) -> torch.Tensor:
    """`x` with the arbitrary rows that lie behind it, or alone if there are too few."""
    rows, width = len(x) + -len(x) % block, x.shape[1]
    held = x.untyped_storage().nbytes() // x.itemsize - x.storage_offset()
    has_room = len(x) >= _FEWEST and x.is_contiguous() and rows * width <= held
    return x.as_strided((rows, width), (width, 1)) if has_room else x
