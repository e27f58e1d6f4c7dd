"""Our MXFP8 GEMM as the first choice for vLLM's MXFP8 linear layers."""

import sys
from pathlib import Path
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.kernels import linear
from vllm.platforms import PlatformEnum, current_platform

from servetune import __version__, ops
from servetune.kernels.formats.mxfp8 import BLOCK
from servetune.vllm_plugin.names import GEMM_MARK, GEMM_VARIABLE

_OLDEST_CAPABILITY = 80
_CHECKED_ROWS, _MOST_ERROR = 16, 1e-2


class ServetuneMxfp8LinearKernel(linear.Mxfp8LinearKernel):
    tiles = "shipped"
    _checked_shapes: set[torch.Size] = set()  # noqa: RUF012

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        if current_platform.has_device_capability(_OLDEST_CAPABILITY):
            return True, None
        return False, "servetune's GEMM needs compute capability 8.0"

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        _, k = getattr(config, "weight_shape", (0, 0))  # 0.26 does not tell
        return (False, f"servetune's GEMM needs K divisible by {BLOCK}") if k % BLOCK else (True, None)

    @classmethod
    def _supports_quant_scheme(cls, weight_key: object, activation_key: object) -> bool:
        return True  # as Marlin, it leaves the activations in bf16

    @classmethod
    def executed_activation_key(cls, activation_quant_key: object) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        n, k = layer.weight.shape
        scales = layer.weight_scale.data.view(torch.uint8)[:n, : k // BLOCK]  # a checkpoint may pad them
        # This also loads the tiles and makes the counters, which must not happen while a graph is captured.
        ours = ops.MXFP8Linear(layer.weight.data, scales, tiles=self.tiles)
        layer.weight = torch.nn.Parameter(ours.elements.view(torch.float8_e4m3fn), requires_grad=False)
        layer.weight_scale = torch.nn.Parameter(ours.scales, requires_grad=False)
        if not self._checked_shapes:
            print(f"{GEMM_MARK}, with the tiles {self.tiles}.", file=sys.stderr, flush=True)
        if layer.weight.shape not in self._checked_shapes:
            self._checked_shapes.add(layer.weight.shape)
            _check(ours)

    def apply_weights(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        out = torch.ops.servetune.mxfp8_linear(x, layer.weight, layer.weight_scale, "bf16", self.tiles)
        return out if bias is None else out + bias


def _check(layer: ops.MXFP8Linear) -> None:
    """vLLM brings its own torch and Triton, on which this kernel may never have run."""
    device = layer.elements.device
    generator = torch.Generator(device).manual_seed(0)  # vLLM's own draws must stay as they are
    x = torch.randn(_CHECKED_ROWS, layer.in_features, generator=generator, device=device).bfloat16()
    scales = torch.exp2(layer.scales.float() - 127).repeat_interleave(BLOCK, 1)
    wanted = x.float() @ (layer.elements.view(torch.float8_e4m3fn).float() * scales).T
    if wanted.norm().isfinite() and not (layer(x) - wanted).norm() <= _MOST_ERROR * wanted.norm():
        raise RuntimeError(f"servetune's GEMM gives a wrong result here. Unset {GEMM_VARIABLE}.")


def install(tiles: str) -> None:
    kernel = ServetuneMxfp8LinearKernel
    kernel.tiles = tiles if tiles == "shipped" else str(Path(tiles).expanduser().resolve())
    # vLLM's compile cache knows nothing of plugins, but its key covers every variable in this table.
    envs.environment_variables[GEMM_VARIABLE] = lambda: f"{__version__} {kernel.tiles}"
    # The public `register_linear_kernel` appends, and the first that fits is taken.
    kernels = linear._POSSIBLE_MXFP8_KERNELS[PlatformEnum.CUDA]
    if kernel not in kernels:
        kernels.insert(0, kernel)
