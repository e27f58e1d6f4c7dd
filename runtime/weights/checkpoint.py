"""Weights from safetensors files. The files are mapped, so a rank reads only its shard."""

from collections.abc import Callable
from functools import partial

import torch
from safetensors import SafetensorError, safe_open

from servetune.kernels.formats import fp8, matrix, mxfp8, nvfp4
from servetune.kernels.formats.fp8 import Fp8
from servetune.kernels.formats.matrix import Matrix
from servetune.kernels.formats.mxfp8 import Mxfp8
from servetune.kernels.formats.nvfp4 import Nvfp4
from servetune.kernels.shapes.gemm import Format
from servetune.runtime.base.errors import BadInput
from servetune.runtime.parallel.layout import Cut
from servetune.runtime.weights.files import ModelFiles
from servetune.runtime.weights.shards import Placement, Weights, check_blocks

_INDEX = "model.safetensors.index.json"
PLAIN_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_E4M3_NAN = 0x7F

StoredTensors = dict[str, Callable[[], torch.Tensor]]  # each is read when it is called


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
        self, placement: Placement, files: ModelFiles, stored: StoredTensors, is_quantized: bool = False
    ) -> None:
        super().__init__(placement)
        self._files, self._stored, self._is_quantized = files, stored, is_quantized
        self.unread = set(stored)

    def read(self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> torch.Tensor:
        """Where it lies in the file."""
        if name not in self._stored:
            raise self._refusal(f"lacks the tensor {name}. Fetch the checkpoint again.")
        tensor = self._stored[name]()
        self.unread.discard(name)
        if (tensor.shape if shape else tensor.squeeze().shape) != shape or tensor.dtype not in dtypes:
            raise self._refusal(
                f"has {name} as {tensor.dtype} {list(tensor.shape)}, but config.json "
                f"calls for {dtypes[0]} {list(shape)}. Use the config that belongs to these weights."
            )
        return tensor

    def _values(self, name: str, shape: tuple[int, ...], mean: float = 0.0) -> torch.Tensor:
        return self.read(name, shape, PLAIN_DTYPES)

    def _matrix(self, name: str, rows: Cut, inputs: Cut, form: Format) -> Matrix:
        if not self._is_quantized:
            return super()._matrix(name, rows, inputs, form)
        if (found := self._quantized(name, rows, inputs)) is None:
            return super()._matrix(name, rows, inputs, "bf16")
        return matrix.widened(found, self.dtype) if self._placement.experts == "bf16" else found

    def _rows_in_fp8(self, weight: torch.Tensor) -> Fp8:
        """Real weights are worth the search for their scales."""
        return fp8.quantize_closely(weight)

    def _quantized(self, name: str, rows: Cut, inputs: Cut) -> Matrix | None:
        """The tensors say how the producer stored each layer; its lists of patterns differ by format."""
        if self._first_of(name, "weight_scale_2", "weight_global_scale"):
            return self._nvfp4(name, rows, inputs)
        # MiniMax's "weight_scale_inv" is multiplied too, despite its name.
        scale_name = self._first_of(name, "weight_scale", "weight_scale_inv")
        return self._mxfp8(name, scale_name, rows, inputs) if scale_name else None

    def _mxfp8(self, name: str, scale_name: str, rows: Cut, inputs: Cut) -> Mxfp8:
        check_blocks(name, inputs, "mxfp8")
        elements = self._elements(name, rows, inputs)
        scales = self._bytes(scale_name, rows, inputs, mxfp8.BLOCK, torch.uint8, torch.float8_e8m0fnu)
        if (scales == 255).any():
            raise self._refusal(f"holds NaN in {name}. Quantise the model again.")
        return Mxfp8(elements, scales)

    def _elements(self, name: str, rows: Cut, inputs: Cut) -> torch.Tensor:
        codes = self._bytes(f"{name}.weight", rows, inputs, 1, torch.float8_e4m3fn)
        if ((codes & 0x7F) == _E4M3_NAN).any():  # the kernels' bit moves would read it as 480
            raise self._refusal(f"holds NaN in {name}. Quantise the model again.")
        return codes.view(torch.float8_e4m3fn)

    def _nvfp4(self, name: str, rows: Cut, inputs: Cut) -> Nvfp4:
        """ModelOpt's names, or those of compressed-tensors, which stores the tensor scale's reciprocal."""
        check_blocks(name, inputs, "nvfp4")
        codes = self._bytes(
            self._first_of(name, "weight_packed") or f"{name}.weight", rows, inputs, 2, torch.uint8
        )
        scales = self._bytes(f"{name}.weight_scale", rows, inputs, nvfp4.BLOCK, torch.float8_e4m3fn)
        reciprocal = self._first_of(name, "weight_global_scale")
        scale = self.read(reciprocal or f"{name}.weight_scale_2", (), PLAIN_DTYPES).float().reshape(1)
        scale = 1 / scale if reciprocal else scale
        if (scales >= _E4M3_NAN).any() or not scale.isfinite():
            raise self._refusal(f"has a scale in {name} that is negative or NaN. Quantise the model again.")
        return Nvfp4(codes, scales, scale.repeat(rows.size).to(self.device))

    def _bytes(self, name: str, rows: Cut, inputs: Cut, each: int, *dtypes: torch.dtype) -> torch.Tensor:
        """The shard of a tensor that has one byte for `each` inputs."""
        whole = self.read(name, (rows.whole, inputs.whole // each), dtypes).view(torch.uint8)
        return self._placed(
            whole[rows.span].narrow(1, inputs.start // each, inputs.size // each), torch.uint8
        )

    def _first_of(self, name: str, *endings: str) -> str | None:
        return next((f"{name}.{end}" for end in endings if f"{name}.{end}" in self._stored), None)

    def _refusal(self, problem: str) -> BadInput:
        return BadInput(f"{self._files.key}: {self._files.path} {problem}")
