"""Marlin, the kernel that vLLM runs for MXFP8 on GPUs before Blackwell. Importing this needs vLLM."""

import torch
from vllm.model_executor.layers.quantization.utils import marlin_utils_fp8

from servetune.kernels.formats.mxfp8 import Mxfp8


class MarlinLinear:
    """Repacks a copy of the weight, as vLLM does when it loads a model."""

    def __init__(self, weight: Mxfp8) -> None:
        self._shape = weight.shape
        self._layer = layer = torch.nn.Module()
        layer.weight = torch.nn.Parameter(weight.elements.clone(), requires_grad=False)
        layer.weight_scale = torch.nn.Parameter(weight.scales.clone(), requires_grad=False)
        vars(layer).update(
            output_size_per_partition=weight.shape[0],
            input_size_per_partition=weight.shape[1],
            orig_dtype=torch.bfloat16,
        )
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.bfloat16)  # vLLM loads models under their dtype, and relies on that
        try:
            marlin_utils_fp8.prepare_mxfp8_layer_for_marlin(layer)
        finally:
            torch.set_default_dtype(default)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        layer = self._layer
        return marlin_utils_fp8.apply_mxfp8_marlin_linear(
            x, layer.weight, layer.weight_scale, layer.workspace, *self._shape
        )
