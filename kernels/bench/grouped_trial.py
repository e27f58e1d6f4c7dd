"""Checks and times the grouped GEMM on random operands, under modelled routing."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import torch

from servetune.kernels.formats import matrix, mxfp8
from servetune.kernels.formats.fp8 import BLOCK, Fp8, Scaling
from servetune.kernels.formats.matrix import Matrix
from servetune.kernels.formats.mxfp8 import Mxfp8
from servetune.kernels.formats.nvfp4 import Nvfp4
from servetune.kernels.fused.routing import Groups, group
from servetune.kernels.gemm.checks import WrongResult, check_product, random_matrix
from servetune.kernels.gemm.grouped import grouped_reference, grouped_triton, nvfp4_native
from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.launch.timing import capture, device_ms
from servetune.kernels.shapes.gemm import Shape

_LAUNCHES = 8
_SKEW = 0.5  # the standard deviation of an expert's log popularity


def modelled_routing(shape: Shape, seed: int) -> torch.Tensor:
    """Each pair's expert. A token's experts differ, and some are several times as popular as others."""
    generator = torch.Generator().manual_seed(seed)
    each = min(math.ceil(shape.picks), shape.experts)
    popularity = (_SKEW * torch.randn(shape.experts, generator=generator)).exp()
    picked = popularity.expand(math.ceil(shape.pairs / each), -1).multinomial(each, generator=generator)
    return picked.flatten()[: shape.pairs].int()


def random_weights(shape: Shape, device: torch.device) -> Matrix:
    """Made as bytes, since quantising billions of values would take longer than the trials."""
    rows = shape.n * max(shape.experts, 1)

    def between(low: int, high: int, columns: int) -> torch.Tensor:
        return torch.randint(low, high, (rows, columns), dtype=torch.uint8, device=device)

    if shape.weights == "nvfp4":
        row_scales = torch.rand(rows, device=device) + 0.5
        return Nvfp4(between(0, 256, shape.k // 2), between(48, 72, shape.k // 16), row_scales)
    if shape.weights == "mxfp8":
        codes = between(0, 256, shape.k).bitwise_and_(0xF7)  # no NaN
        return Mxfp8(codes.view(torch.float8_e4m3fn), between(120, 123, shape.k // mxfp8.BLOCK))
    if shape.is_fp8:  # the values' spread matters too, since tensor cores sum FP8 products with fewer bits
        scaling = Scaling(by_block=shape.weights == "fp8_block")
        elements = torch.randn(rows, shape.k, dtype=torch.bfloat16, device=device).mul_(64)
        scales = torch.rand(rows, scaling.groups(shape.k), device=device).add_(0.5).div_(64)
        if scaling.by_block:  # in squares, as such checkpoints are
            scales = scales[::BLOCK].repeat_interleave(BLOCK, 0)[:rows]
        return Fp8(elements.to(torch.float8_e4m3fn), scales, scaling)
    return torch.randn(rows, shape.k, dtype=torch.bfloat16, device=device)


@lru_cache(maxsize=2)  # gigabytes, which the shapes of every M share
def held_weights(weights: Shape, device: torch.device) -> list[Matrix]:
    """Enough copies that no launch finds its own in L2."""
    first, l2_bytes = random_weights(weights, device), torch.cuda.get_device_properties(device).L2_cache_size
    copies = min(math.ceil(4 * l2_bytes / first.nbytes), 256)
    return [first, *(matrix.mapped(torch.clone, first) for _ in range(copies - 1))]


class GroupedTrial:
    """Each launch has a routing of its own."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self._shape = shape
        self._graph: torch.cuda.CUDAGraph | None = None
        weights = held_weights(shape.at(1), device)
        self._weights = weights * math.ceil(_LAUNCHES / len(weights))
        self._x = random_matrix(shape.pairs, 32 * math.ceil(shape.k / 32), device)[:, : shape.k].contiguous()
        routings = (modelled_routing(shape, seed).to(device) for seed in range(len(self._weights)))
        self._groups: list[Groups | None] = [None] * len(self._weights)
        if shape.experts:
            self._groups = [group(experts, shape.experts) for experts in routings]
        first, wide = self._groups[0], self._prepared(self._x)
        self._x = wide.to(self._x.dtype)
        self._reference = (
            grouped_reference(wide, weights[0], first)
            if first
            else wide @ matrix.widened(weights[0], wide.dtype).T
        )

    @property
    def read_bytes(self) -> float:
        """Of the weights of the experts that got a pair, in a mean launch."""
        active = sum(int(groups.counts.count_nonzero()) if groups else 1 for groups in self._groups)
        return active / len(self._groups) * self._shape.matrix_bytes

    def microseconds(self, tile: Tile, repeats: int = 5) -> float:
        """Raises WrongResult rather than time a tile that disagrees with the reference, or with itself."""
        launches = [
            partial(self._tiled, weight, groups, tile)
            for weight, groups in zip(self._weights, self._groups, strict=True)
        ]
        check_product(launches[0](), self._reference, self._shape)
        return self._timed(launches, repeats)

    def peer_microseconds(self) -> float:
        """torch's grouped GEMM in bf16, on rows sorted beforehand. For a linear layer, the native path."""
        first = self._groups[0]
        if first is None:
            check_product(self._native(self._weights[0]), self._reference, self._shape, tolerance=8e-3)
            return self._timed([partial(self._native, weight) for weight in self._weights], 5)
        size = self._shape.experts, self._shape.n, self._shape.k
        distinct = {id(weight): weight for weight in self._weights}
        stacks = {
            key: matrix.widened(weight, torch.bfloat16).view(size).mT for key, weight in distinct.items()
        }
        launches = [
            partial(torch._grouped_mm, self._x[g.order], stacks[id(w)], g.counts.cumsum(0, dtype=torch.int32))
            for w, g in zip(self._weights, filter(None, self._groups), strict=True)
        ]
        check_product(launches[0](), self._reference[first.order], self._shape, tolerance=8e-3)
        return self._timed(launches, 5)

    def _prepared(self, x: torch.Tensor) -> torch.Tensor:
        """The values that the kernel will multiply, in float64."""
        return x.double()

    def _tiled(self, weight: Matrix, groups: Groups | None, tile: Tile) -> torch.Tensor:
        return grouped_triton(self._x, weight, groups, tile)

    def _native(self, weight: Matrix) -> torch.Tensor:
        assert isinstance(weight, Nvfp4)
        return nvfp4_native(self._x, weight)

    def _timed(self, launches: Sequence[Callable[[], torch.Tensor]], repeats: int) -> float:
        outputs: list[torch.Tensor] = []

        def launch_all() -> None:
            outputs[:] = [launch() for launch in launches]

        # A dead graph's memory is not used again, so each takes over the pool of the one before.
        self._graph = capture(launch_all, self._graph.pool() if self._graph else None)
        milliseconds = device_ms(self._graph.replay, repeats)
        # Launches overlap in a graph, so a race may show only there.
        if not all(output.equal(launch()) for output, launch in zip(outputs, launches, strict=True)):
            raise WrongResult("its result in a graph differs from its result alone")
        return 1e3 * milliseconds / len(launches)
