"""The one place where a model gets its tensors: from safetensors files, or at random."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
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

StoredTensors = dict[str, Callable[[], torch.Tensor]]  # each is read when it is called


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


class ShapesOnly(Weights):
    """Tensors with no memory behind them, quantised as they would be on load."""

    def __init__(self) -> None:
        super().__init__(torch.bfloat16, torch.device("meta"), quantized=True)

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)


def open_safetensors(files: ModelFiles) -> StoredTensors:
    """Opening checks a shard's length against its header, so a cut file is found before any loading."""
    tensors: StoredTensors = {}
    shard_names = set(files.json(_INDEX).get("weight_map", {}).values()) or {"model.safetensors"}
    for file in map(files.require, sorted(shard_names)):
        try:
            shard = safe_open(file, framework="pt")
        except (SafetensorError, OSError) as error:
            raise BadInput(f"{file} is truncated or damaged ({error}). Fetch it again.") from None
        names = shard.keys()
        tensors |= {name: partial(shard.get_tensor, name) for name in names}
    return tensors


class CheckpointWeights(Weights):
    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        files: ModelFiles,
        stored: StoredTensors,
        quantized: bool = False,
        stored_mxfp8: bool = False,
    ) -> None:
        super().__init__(dtype, device, quantized)
        self._files = files
        self._stored = stored
        self._stored_mxfp8 = stored_mxfp8
        self.unread = set(stored)

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        return self.read(name, shape, _PLAIN_DTYPES).to(self.dtype)

    def _matrix(self, name: str, rows: int, inputs: int, quantize: bool) -> torch.Tensor | Mxfp8:
        if not self._stored_mxfp8:
            return super()._matrix(name, rows, inputs, quantize)
        # The tensors say which layers the producer left out; its lists of patterns differ by format.
        scale_name = next((f"{name}.{end}" for end in _SCALE_NAMES if f"{name}.{end}" in self._stored), None)
        if scale_name is None:
            return self.tensor(f"{name}.weight", rows, inputs)
        elements = self.read(f"{name}.weight", (rows, inputs), (torch.float8_e4m3fn,))
        scales = self.read(scale_name, (rows, inputs // mxfp8.BLOCK), (torch.uint8, torch.float8_e8m0fnu))
        matrix = Mxfp8(elements, scales.view(torch.uint8))
        # The kernels' bit moves would read a NaN element as 480.
        if ((matrix.codes & 0x7F) == 0x7F).any() or (matrix.scales == 255).any():
            raise self._refusal(f"holds NaN in {name}. Quantise the model again.")
        return matrix if self._quantized else mxfp8.widen(matrix, self.dtype)

    def read(self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> torch.Tensor:
        if name not in self._stored:
            raise self._refusal(f"lacks the tensor {name}. Fetch the checkpoint again.")
        tensor = self._stored[name]()
        self.unread.discard(name)
        if tensor.shape != shape or tensor.dtype not in dtypes:
            raise self._refusal(
                f"has {name} as {tensor.dtype} {list(tensor.shape)}, but config.json "
                f"calls for {dtypes[0]} {list(shape)}. Use the config that belongs to these weights."
            )
        # A copy, since the file is mapped: it may be unaligned, and may change while the model serves.
        return tensor.to(self.device, copy=True)

    def _refusal(self, problem: str) -> BadInput:
        return BadInput(f"{self._files.key}: {self._files.path} {problem}")
