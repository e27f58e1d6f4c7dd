"""Checks and times MXFP8 GEMM tiles on random operands."""

import math
from functools import cache

import torch
from triton.errors import TritonError

from servetune.kernels.formats import mxfp8
from servetune.kernels.formats.mxfp8 import Mxfp8
from servetune.kernels.gemm.dense import gemm_reference, gemm_triton
from servetune.kernels.gemm.rules import default_tile
from servetune.kernels.gemm.tiles import Activations, Gpu, Shape, Tile
from servetune.kernels.launch.timing import capture, device_ms

# Rounding the output to bf16 alone costs 1.7e-3.
TOLERANCE = 4e-3


class WrongResult(Exception):
    pass


def random_matrix(rows: int, k: int, device: torch.device) -> torch.Tensor:
    """bf16 values whose size varies from block to block, so that a misplaced scale shows."""
    blocks = torch.randn(rows, k // mxfp8.BLOCK, mxfp8.BLOCK, dtype=torch.bfloat16, device=device)
    return blocks.mul_(torch.randn_like(blocks[..., :1]).exp()).view(rows, k)


def checked_error(out: torch.Tensor, reference: torch.Tensor, tolerance: float = TOLERANCE) -> float:
    """The relative error of `out`. Single elements count too, since a norm hides a few bad ones."""
    difference = out.double() - reference
    error = (difference.norm() / reference.norm()).item()
    allowed = 4 * tolerance * (reference.abs() + reference.square().mean().sqrt())
    strays = int((~(difference.abs() <= allowed)).sum())
    if strays or not error < tolerance:
        raise WrongResult(f"relative error {error:.1e} (limit {tolerance:.0e}), {strays} elements far off")
    return error


@cache
def default_tiles_fault(gpu: Gpu, dtype: torch.dtype, device: torch.device) -> str | None:
    """What goes wrong with the default tiles on this GPU, for few rows or for many. None if nothing does."""
    weight = mxfp8.quantize(random_matrix(128, 1024, device))
    for rows in (8, 128):
        x, tile = random_matrix(rows, 1024, device).to(dtype), default_tile(Shape(rows, *weight.shape), gpu)
        try:
            checked_error(gemm_triton(x, weight, "bf16", tile), gemm_reference(x, weight, "bf16"))
        except (TritonError, WrongResult, RuntimeError) as error:  # a compiler pass fails with the last
            return f"{tile} failed on {gpu.name} with {type(error).__name__}: {error}"
    return None


class GemmTrial:
    """One shape's operands, with enough copies of the weight that no launch finds its own in L2."""

    def __init__(self, shape: Shape, activations: Activations, device: torch.device) -> None:
        self._activations = activations
        self._graph: torch.cuda.CUDAGraph | None = None
        self._x = random_matrix(shape.m, shape.k, device)
        weight = mxfp8.quantize(random_matrix(shape.n, shape.k, device))
        self._reference = gemm_reference(self._x, weight, activations)
        l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        copies = min(max(math.ceil(4 * l2_bytes / weight.nbytes), 4), 1024)
        self._weights = [Mxfp8(weight.elements.clone(), weight.scales.clone()) for _ in range(copies)]
        self._weights *= math.ceil(24 / copies)  # spreads the cost of launching the graph itself

    def microseconds(self, tile: Tile, repeats: int = 5) -> float:
        """Raises WrongResult rather than time a tile that disagrees with the reference, or with itself."""
        alone = gemm_triton(self._x, self._weights[0], self._activations, tile)
        checked_error(alone, self._reference)
        outputs: list[torch.Tensor] = []

        def launch_all() -> None:
            outputs[:] = [gemm_triton(self._x, weight, self._activations, tile) for weight in self._weights]

        # A dead graph's memory is not used again, so each takes over the pool of the one before.
        self._graph = capture(launch_all, self._graph.pool() if self._graph else None)
        milliseconds = device_ms(self._graph.replay, repeats)
        # Launches overlap in a graph, so a race may show only there.
        if not (torch.stack(outputs) == alone).all():
            raise WrongResult("its result in a graph differs from its result alone")
        return 1e3 * milliseconds / len(self._weights)
