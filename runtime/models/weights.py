"""The one place where a model gets its tensors: from safetensors files, or at random."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from servetune.kernels import mxfp8
from servetune.kernels.mxfp8 import Mxfp8
from servetune.runtime.errors import BadInput
from servetune.runtime.linear import Linear
from servetune.runtime.models.files import ModelFiles

_INDEX = "model.safetensors.index.json"
# MiniMax's "weight_scale_inv" is multiplied too, despite its name.
_SCALE_NAMES = ("weight_scale", "weight_scale_inv")
_PLAIN_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Weights(ABC):
    def __init__(self, dtype: torch.dtype, device: torch.device, quantized: bool) -> None:
        self.dtype = dtype
        self.device = device
        self._quantized = quantized

    @abstractmethod
    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        """An unquantised tensor, in the model's dtype."""

    def linear(self, outputs: Mapping[str, int], inputs: int, bias: bool, quantize: bool = True) -> Linear:
        """The named projections of one input, fused. `quantize` says whether to quantise them on load."""
        matrices = [self._matrix(name, rows, inputs, quantize) for name, rows in outputs.items()]
        fused = tuple(_stacked(list(alike)) for _, alike in groupby(matrices, type))
        if not bias:
            return Linear(fused)
        return Linear(fused, torch.cat([self.tensor(f"{name}.bias", rows) for name, rows in outputs.items()]))

    def _matrix(self, name: str, rows: int, inputs: int, quantize: bool) -> torch.Tensor | Mxfp8:
        if not (self._quantized and quantize):
            return self.tensor(f"{name}.weight", rows, inputs)
        if inputs % mxfp8.BLOCK:
            raise BadInput(
                f"model.quantization: MXFP8 needs input widths divisible by 32, and {name} has {inputs}. "
                "Use model.quantization=none."
            )
        return mxfp8.quantize(self.tensor(f"{name}.weight", rows, inputs))


def _stacked(matrices: list[Any]) -> torch.Tensor | Mxfp8:
    if len(matrices) == 1:
        return matrices[0]
    if isinstance(matrices[0], Mxfp8):
        elements = torch.cat([matrix.codes for matrix in matrices]).view(torch.float8_e4m3fn)
        return Mxfp8(elements, torch.cat([matrix.scales for matrix in matrices]))
    return torch.cat(matrices)


class RandomWeights(Weights):
    def __init__(self, dtype: torch.dtype, device: torch.device, quantized: bool, seed: int) -> None:
        super().__init__(dtype, device, quantized)
        self._generator = torch.Generator(device).manual_seed(seed)

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        values = torch.empty(shape, dtype=self.dtype, device=self.device)
        return values.normal_(float(name.endswith("norm.weight")), 0.02, generator=self._generator)


class CheckpointWeights(Weights):
    def __init__(
        self, dtype: torch.dtype, device: torch.device, quantized: bool, files: ModelFiles, stored_mxfp8: bool
    ) -> None:
        super().__init__(dtype, device, quantized)
        self._path = files.path
        self._stored_mxfp8 = stored_mxfp8
        self._shards: dict[str, Any] = {}
        # Opening checks a shard's length against its header, so a cut file is found before any loading.
        for shard_name in sorted(set(files.json(_INDEX).get("weight_map", {}).values())) or [
            "model.safetensors"
        ]:
            file = files.require(shard_name)
            try:
                shard = safe_open(file, framework="pt")
            except (SafetensorError, OSError) as error:
                raise BadInput(f"{file} is truncated or damaged ({error}). Fetch it again.") from None
            self._shards |= dict.fromkeys(shard.keys(), shard)

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        return self._read(name, shape, _PLAIN_DTYPES).to(self.dtype)

    def _matrix(self, name: str, rows: int, inputs: int, quantize: bool) -> torch.Tensor | Mxfp8:
        if not self._stored_mxfp8:
            return super()._matrix(name, rows, inputs, quantize)
        # The tensors say which layers the producer left out; its lists of patterns differ by format.
        scale_name = next((f"{name}.{end}" for end in _SCALE_NAMES if f"{name}.{end}" in self._shards), None)
        if scale_name is None:
            return self.tensor(f"{name}.weight", rows, inputs)
        elements = self._read(f"{name}.weight", (rows, inputs), (torch.float8_e4m3fn,))
        scales = self._read(scale_name, (rows, inputs // mxfp8.BLOCK), (torch.uint8, torch.float8_e8m0fnu))
        matrix = Mxfp8(elements, scales.view(torch.uint8))
        # The kernels' bit moves would read a NaN element as 480.
        if ((matrix.codes & 0x7F) == 0x7F).any() or (matrix.scales == 255).any():
            raise BadInput(f"model.path: {name} in {self._path} holds NaN. Quantise the model again.")
        return matrix if self._quantized else mxfp8.widen(matrix, self.dtype)

    def _read(self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> torch.Tensor:
        if name not in self._shards:
            raise BadInput(f"model.path: {self._path} lacks the tensor {name}. Fetch the checkpoint again.")
        tensor: torch.Tensor = self._shards[name].get_tensor(name)
        if tensor.shape != shape or tensor.dtype not in dtypes:
            raise BadInput(
                f"model.path: {name} in {self._path} is {tensor.dtype} {list(tensor.shape)}, but config.json "
                f"calls for {dtypes[0]} {list(shape)}. Use the config that belongs to these weights."
            )
        # A copy, since the file is mapped: it may be unaligned, and may change while the model serves.
        return tensor.to(self.device, copy=True)
