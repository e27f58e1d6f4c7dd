"""Weights from an FP8 checkpoint: Qwen's and DeepSeek's blocks, compressed-tensors, or ModelOpt.

In all of them a value is its element times its scale. The scales' shape tells what each one covers.
"""

import torch

from servetune.kernels.formats import fp8
from servetune.kernels.formats.fp8 import Fp8, Scaling
from servetune.kernels.fused.rope import KVScales
from servetune.kernels.shapes.gemm import Format
from servetune.runtime.parallel.layout import Cut
from servetune.runtime.weights.checkpoint import PLAIN_DTYPES, CheckpointWeights
from servetune.runtime.weights.shards import check_blocks

_SCALE_DTYPES = (torch.float32, *PLAIN_DTYPES, torch.float8_e8m0fnu, torch.uint8)


class Fp8CheckpointWeights(CheckpointWeights):
    def kv_scales(self, attention: str, heads: Cut) -> KVScales | None:
        """Under ModelOpt's names or those of compressed-tensors, which may have a scale for each head."""
        names = [self._first_of(attention, f"{part}_proj.{part}_scale", f"{part}_scale") for part in "kv"]
        if not any(names):
            return None
        found = []
        for name in names:
            scales = self._scales(name).flatten() if name else torch.ones(1)
            if len(scales) not in (1, heads.whole):
                raise self._refusal(
                    f"has {len(scales)} scales in {name}, for {heads.whole} KV heads. Mend it."
                )
            found.append(self._placed(scales.expand(heads.whole)[heads.span], torch.float32))
        return KVScales(*found) if any((scales != 1).any() for scales in found) else None

    def _quantized(self, name: str, rows: Cut, inputs: Cut) -> Fp8 | None:
        # Qwen's "weight_scale_inv" is multiplied too, despite its name.
        if not (scale_name := self._first_of(name, "weight_scale", "weight_scale_inv")):
            return None
        scales = self._scales_by_row(scale_name, rows.whole, inputs.whole)[rows.span]
        scaling = Scaling(scales.shape[1] > 1, self._input_scale(name))
        if scaling.by_block and scaling.fixed:
            raise self._refusal(
                f"has block scales and a fixed input scale in {name}, which no engine serves together. "
                "Quantise the model again with dynamic input scales."
            )
        form: Format = "fp8_block" if scaling.by_block else "fp8"
        check_blocks(name, inputs, form)
        own = self._placed(fp8.scales_of_columns(scales, scaling, inputs.start, inputs.size), torch.float32)
        return Fp8(self._elements(name, rows, inputs), own, scaling)

    def _scales_by_row(self, name: str, n: int, k: int) -> torch.Tensor:
        scales, blocks = self._scales(name), (-(-n // fp8.BLOCK), -(-k // fp8.BLOCK))
        if scales.numel() == 1 or scales.shape in ((n,), (n, 1)):
            return scales.reshape(-1, 1).expand(n, 1)
        if scales.shape == blocks:
            return scales.repeat_interleave(fp8.BLOCK, 0)[:n]
        raise self._refusal(
            f"has {name} as {list(scales.shape)}, for a weight of {[n, k]}. An FP8 scale must cover the "
            "whole weight, one row, or a block of 128 by 128. Use another checkpoint."
        )

    def _input_scale(self, layer: str) -> float | None:
        if not (name := self._first_of(layer, "input_scale", "activation_scale")):
            return None
        scales = self._scales(name)
        if scales.numel() > 1:
            raise self._refusal(
                f"has {scales.numel()} scales in {name}, and not one. Use another checkpoint."
            )
        return scales.item()

    def _scales(self, name: str) -> torch.Tensor:
        """As float32. Bytes are powers of two."""
        stored = self.read(name, tuple(self._stored[name]().shape), _SCALE_DTYPES)
        scales = (stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored).float()
        # Only a weight's scale may be 0, for a row of zeros: the others are divided by.
        is_sound = scales >= 0 if ".weight_scale" in name else scales > 0
        if not (is_sound & scales.isfinite()).all():
            raise self._refusal(
                f"has a scale in {name} that is not a positive number. Quantise the model again."
            )
        return scales
