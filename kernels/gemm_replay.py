"""One decode step's MXFP8 GEMMs as a single CUDA graph over distinct weights, beside cuBLAS."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from servetune.kernels import mxfp8
from servetune.kernels.gemm import describe_gpu, gemm_native, gemm_reference, gemm_triton
from servetune.kernels.gemm_tiles import Activations, Shape, Tile, default_tile
from servetune.kernels.gemm_trial import checked_error, random_matrix
from servetune.kernels.mxfp8 import Mxfp8
from servetune.kernels.timing import capture, device_ms

_ROUNDS = 5


@dataclass(frozen=True)
class _Weight:
    quantized: Mxfp8
    wide: torch.Tensor


@dataclass(frozen=True)
class _Contender:
    launch: Callable[[_Weight], torch.Tensor]
    reference: Callable[[_Weight], torch.Tensor]


class GemmReplay:
    def __init__(
        self,
        shapes: Sequence[tuple[int, int, int]],
        activations: Activations,
        tiles: Mapping[Shape, Tile],
        device: torch.device,
    ) -> None:
        """`shapes` holds (N, K, count). They take turns, as the layers of a model do."""
        self._activations, self._tiles, self._device = activations, tiles, device
        self._gpu = describe_gpu(device)
        self._weights = []
        for layer in range(max(count for _, _, count in shapes)):
            for n, k in ((n, k) for n, k, count in shapes if layer < count):
                quantized = mxfp8.quantize(random_matrix(n, k, device))
                self._weights.append(_Weight(quantized, mxfp8.widen(quantized, torch.bfloat16)))

    def contest(self, rows: int) -> tuple[dict[str, float], dict[str, float]]:
        """Each contender's milliseconds, and its worst error against the float64 product of its operands."""
        one_of_each = {weight.wide.shape: weight for weight in self._weights}.values()
        graphs, errors = {}, {}
        for name, contender in self._contenders(rows).items():
            errors[name] = max(
                checked_error(contender.launch(w), contender.reference(w)) for w in one_of_each
            )
            graphs[name] = capture(partial(self._launch_all, contender))
        rounds = [{name: device_ms(g.replay, 3) for name, g in graphs.items()} for _ in range(_ROUNDS)]
        times = {name: statistics.median(timed[name] for timed in rounds) for name in graphs}
        return times | {"floor": self._floor_ms()}, errors

    def _launch_all(self, contender: _Contender) -> None:
        for weight in self._weights:
            contender.launch(weight)

    def _contenders(self, rows: int) -> dict[str, _Contender]:
        inputs = {k: random_matrix(rows, k, self._device) for k in {w.wide.shape[1] for w in self._weights}}
        codes = {k: mxfp8.quantize(x).elements for k, x in inputs.items()}
        one = torch.ones((), device=self._device)

        def x(weight: _Weight) -> torch.Tensor:
            return inputs[weight.wide.shape[1]]

        def reference(weight: _Weight) -> torch.Tensor:
            return gemm_reference(x(weight), weight.quantized, self._activations)

        def tiled(tiles: Mapping[Shape, Tile], weight: _Weight) -> torch.Tensor:
            shape = Shape(rows, *weight.wide.shape)
            tile = tiles.get(shape.bucket()) or default_tile(shape, self._gpu)
            return gemm_triton(x(weight), weight.quantized, self._activations, tile)

        def fp8_operands(weight: _Weight) -> tuple[torch.Tensor, torch.Tensor]:
            return codes[weight.wide.shape[1]], weight.quantized.elements.T

        contenders = {
            "tuned": _Contender(partial(tiled, self._tiles), reference),
            "default": _Contender(partial(tiled, {}), reference),
            "native": _Contender(lambda w: gemm_native(x(w), w.quantized, self._activations), reference),
            "cublas_bf16": _Contender(lambda w: x(w) @ w.wide.T, lambda w: x(w).double() @ w.wide.double().T),
        }
        if self._gpu.capability >= 89 and not any(len(w.wide) % 16 for w in self._weights):
            # One scale for each tensor: not MXFP8, but it shows what moving these bytes can cost.
            contenders["cublas_fp8"] = _Contender(
                lambda w: torch._scaled_mm(*fp8_operands(w), one, one, out_dtype=torch.bfloat16),
                lambda w: torch.mm(*(operand.double() for operand in fp8_operands(w))),
            )
        return contenders

    def _floor_ms(self) -> float:
        """Modelled: the weights' bytes at the bandwidth of a large copy."""
        source = torch.randn(1 << 28, device=self._device)
        target = torch.empty_like(source)
        bytes_per_ms = 2 * source.nbytes / device_ms(lambda: target.copy_(source), 9)
        return sum(weight.quantized.nbytes for weight in self._weights) / bytes_per_ms
