"""Checks and times MXFP8 GEMM tiles on random operands."""

import math

import torch

from servetune.kernels.formats import mxfp8
from servetune.kernels.formats.mxfp8 import Mxfp8
from servetune.kernels.gemm.checks import WrongResult, checked_error, random_matrix
from servetune.kernels.gemm.dense import gemm_reference, gemm_triton
from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.launch.timing import capture, device_ms
from servetune.kernels.shapes.gemm import Activations, Shape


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
