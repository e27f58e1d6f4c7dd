"""One decode step's MXFP8 GEMMs as a single CUDA graph over distinct weights, beside cuBLAS and Marlin."""

import importlib.util
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from servetune.kernels.formats import mxfp8
from servetune.kernels.formats.mxfp8 import Mxfp8
from servetune.kernels.gemm.checks import checked_error, random_matrix
from servetune.kernels.gemm.dense import gemm_native, gemm_reference, gemm_triton
from servetune.kernels.gemm.rules import default_tile, why_illegal
from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.launch.chaining import describe_gpu
from servetune.kernels.launch.timing import capture, copy_bytes_per_ms, device_ms
from servetune.kernels.shapes.gemm import Activations, Shape

_ROUNDS = 9


@dataclass(frozen=True, eq=False)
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
        self._marlin: dict[_Weight, Callable[[torch.Tensor], torch.Tensor]] = {}
        self.why_no_marlin = self._prepare_marlin() if importlib.util.find_spec("vllm") else None

    def contest(self, rows: int) -> tuple[dict[str, float], dict[str, float]]:
        """Each contender's milliseconds, and its worst error against the float64 product of its operands."""
        torch.cuda.empty_cache()  # the pools of the last contest's graphs
        one_of_each = {weight.wide.shape: weight for weight in self._weights}
        graphs, errors = {}, {}
        for name, contender in self._contenders(rows).items():
            outputs: dict[torch.Size, torch.Tensor] = {}
            graphs[name] = capture(partial(self._launch_all, contender, outputs))
            graphs[name].replay()  # what is checked is what is timed
            errors[name] = max(
                checked_error(outputs[s], contender.reference(w)) for s, w in one_of_each.items()
            )
        # A power-hungry contender slows the next, so each round has an order of its own.
        orders = (random.Random(seed).sample(list(graphs), len(graphs)) for seed in range(_ROUNDS))
        rounds = [{name: device_ms(graphs[name].replay, 3) for name in order} for order in orders]
        times = {name: statistics.median(timed[name] for timed in rounds) for name in graphs}
        return times | {"floor": self._floor_ms()}, errors

    def _prepare_marlin(self) -> str | None:
        try:
            from servetune.kernels.bench.marlin_peer import MarlinLinear

            self._marlin = {weight: MarlinLinear(weight.quantized) for weight in self._weights}
        except Exception as error:  # another vLLM, or a shape that Marlin refuses, must not cost the rest
            return f"{type(error).__name__}: {error}"
        return None

    def _launch_all(self, contender: _Contender, outputs: dict[torch.Size, torch.Tensor]) -> None:
        for weight in self._weights:
            outputs[weight.wide.shape] = contender.launch(weight)

    def _contenders(self, rows: int) -> dict[str, _Contender]:
        inputs = {k: random_matrix(rows, k, self._device) for k in {w.wide.shape[1] for w in self._weights}}
        codes = {k: mxfp8.quantize(x).elements for k, x in inputs.items()}
        one = torch.ones((), device=self._device)

        def x(weight: _Weight) -> torch.Tensor:
            return inputs[weight.wide.shape[1]]

        def reference(activations: Activations, weight: _Weight) -> torch.Tensor:
            return gemm_reference(x(weight), weight.quantized, activations)

        def tiled(tiles: Mapping[Shape, Tile], activations: Activations) -> _Contender:
            def launch(weight: _Weight) -> torch.Tensor:
                shape = Shape(rows, *weight.wide.shape)
                tile = tiles.get(shape.bucket())
                if not tile or why_illegal(tile, shape, activations, self._gpu):
                    tile = default_tile(shape, self._gpu)
                return gemm_triton(x(weight), weight.quantized, activations, tile)

            return _Contender(launch, partial(reference, activations))

        def fp8_operands(weight: _Weight) -> tuple[torch.Tensor, torch.Tensor]:
            return codes[weight.wide.shape[1]], weight.quantized.elements.T

        mode = self._activations
        other_mode: Activations = "mxfp8" if mode == "bf16" else "bf16"
        contenders = {
            "tuned": tiled(self._tiles, mode),
            "default": tiled({}, mode),
            f"{other_mode}_activations": tiled(self._tiles, other_mode),
            "native": _Contender(lambda w: gemm_native(x(w), w.quantized, mode), partial(reference, mode)),
            "cublas_bf16": _Contender(lambda w: x(w) @ w.wide.T, lambda w: x(w).double() @ w.wide.double().T),
        }
        if self._gpu.capability >= 89 and not any(len(w.wide) % 16 for w in self._weights):
            # One scale for each tensor: not MXFP8, but it shows what moving these bytes can cost.
            contenders["cublas_fp8"] = _Contender(
                lambda w: torch._scaled_mm(*fp8_operands(w), one, one, out_dtype=torch.bfloat16),
                lambda w: torch.mm(*(operand.double() for operand in fp8_operands(w))),
            )
        if self._marlin:
            contenders["marlin"] = _Contender(lambda w: self._marlin[w](x(w)), partial(reference, "bf16"))
        return contenders

    def _floor_ms(self) -> float:
        """Modelled: the weights' bytes at the bandwidth of a large copy."""
        return sum(weight.quantized.nbytes for weight in self._weights) / copy_bytes_per_ms(self._device)
