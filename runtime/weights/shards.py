"""The one place where a model gets its shard of each tensor, in the format that it serves in."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby

import torch

from servetune.kernels.formats import fp8, matrix, mxfp8, nvfp4
from servetune.kernels.formats.fp8 import Fp8, Scaling
from servetune.kernels.formats.matrix import Matrix
from servetune.kernels.fused.rope import KVScales
from servetune.kernels.shapes.gemm import Format
from servetune.runtime.base.errors import BadInput
from servetune.runtime.linear.layers import Embedding, Linear, joined_logits
from servetune.runtime.parallel.layout import Cut, Indivisible
from servetune.runtime.parallel.ranks import Ranks


@dataclass(frozen=True)
class Placement:
    dtype: torch.dtype
    device: torch.device
    linears: Format = "bf16"
    experts: Format = "bf16"
    ranks: Ranks = field(default_factory=Ranks)


class Weights(ABC):
    def __init__(self, placement: Placement) -> None:
        self.dtype, self.device, self.ranks = placement.dtype, placement.device, placement.ranks
        self._placement = placement

    @abstractmethod
    def _values(self, name: str, shape: tuple[int, ...], mean: float = 0.0) -> torch.Tensor:
        """A whole unquantised tensor, wherever it lies. Random values would lie around `mean`."""

    def tensor(self, name: str, *shape: Cut | int, dtype: torch.dtype | None = None) -> torch.Tensor:
        cuts = [Cut.of(size) for size in shape]
        values = self._values(name, tuple(cut.whole for cut in cuts), float("norm" in name))
        return self._placed(values[tuple(cut.span for cut in cuts)], dtype or self.dtype)

    def gain_around_one(self, name: str, size: int) -> torch.Tensor:
        """Gemma's kind. It stays in float32, since bf16 would round most of it away."""
        return self._placed(self._values(name, (size,)), self.dtype).float() + 1

    def linear(
        self, outputs: Mapping[str, Cut | int], inputs: Cut | int, bias: bool = False, quantize: bool = True
    ) -> Linear:
        """The named projections of one input, fused. `quantize` says whether to quantise them on load.

        With a part of the inputs, the ranks' products are summed.
        """
        form, inputs = self._placement.linears if quantize else "bf16", Cut.of(inputs)
        matrices = [self._matrix(name, Cut.of(rows), inputs, form) for name, rows in outputs.items()]
        return Linear(
            tuple(matrix.stacked(list(alike)) for _, alike in groupby(matrices, matrix.format_of)),
            torch.cat([self.tensor(f"{name}.bias", rows) for name, rows in outputs.items()])
            if bias
            else None,
            self.ranks.sum if inputs.size < inputs.whole else None,
        )

    def kv_scales(self, attention: str, heads: Cut) -> KVScales | None:
        """For an FP8 cache, if the checkpoint was calibrated for one."""
        return None

    def embedding(self, name: str, vocabulary: int, hidden: int) -> Embedding:
        own = self.ranks.vocabulary(vocabulary)
        return Embedding(self.tensor(f"{name}.weight", own, hidden), own, self.ranks)

    def head(self, name: str, vocabulary: int, hidden: int, tied: Embedding | None = None) -> Linear:
        own = self.ranks.vocabulary(vocabulary)
        head = Linear((tied.rows,)) if tied else self.linear({name: own}, hidden, quantize=False)
        return (
            replace(head, combine=partial(joined_logits, self.ranks, vocabulary))
            if own.size < vocabulary
            else head
        )

    def experts(self, names: Sequence[str], rows: Cut, inputs: Cut) -> Matrix:
        """The named matrices, stacked. Each is copied in as it is read, so the stack is never held twice."""
        stack, scalings = None, []
        for index, name in enumerate(names):
            part = self._matrix(name, rows, inputs, self._placement.experts)
            if stack is None:
                form = matrix.format_of(part)
                stack = matrix.empty(len(names) * rows.size, inputs.size, form, self.dtype, self.device)
            if matrix.format_of(part) != matrix.format_of(stack):
                raise BadInput(
                    f"model.path: {name} is stored unlike {names[0]}. Quantise a layer's experts alike."
                )
            matrix.mapped(torch.Tensor.copy_, matrix.rows_of(stack, index * rows.size, rows.size), part)
            scalings += [part.scaling] if isinstance(part, Fp8) else []
        assert stack is not None
        return replace(stack, scaling=fp8.shared_scaling(scalings)) if isinstance(stack, Fp8) else stack

    def _matrix(self, name: str, rows: Cut, inputs: Cut, form: Format) -> Matrix:
        check_blocks(name, inputs, form)
        whole = self._values(f"{name}.weight", (rows.whole, inputs.whole))
        if form == "fp8":  # a row's scale is that of the whole row, on every rank alike
            own_rows = self._rows_in_fp8(self._placed(whole[rows.span], self.dtype))
            return fp8.columns_of(own_rows, inputs.start, inputs.size)
        if form == "fp8_block":  # in squares, as such checkpoints are
            squares = fp8.quantize(self._placed(whole, self.dtype), Scaling(by_block=True), fp8.BLOCK)
            own_columns = fp8.columns_of(squares, inputs.start, inputs.size)
            return matrix.mapped(lambda tensor: tensor[rows.span].clone(), own_columns)
        own = self._placed(whole[rows.span, inputs.span], self.dtype)
        if form == "nvfp4":  # its scale is the whole tensor's, on every rank alike
            return nvfp4.quantize(own, (own if own.shape == whole.shape else whole).abs().max().to(own))
        return mxfp8.quantize(own) if form == "mxfp8" else own

    def _rows_in_fp8(self, weight: torch.Tensor) -> Fp8:
        return fp8.quantize(weight, Scaling())

    def _placed(self, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A copy, since a file is mapped: it may be unaligned, and may change while the model serves."""
        return values.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)


def check_blocks(name: str, inputs: Cut, form: Format) -> None:
    if form != "bf16" and inputs.whole % mxfp8.BLOCK:
        raise BadInput(
            f"model.quantization: {form.removesuffix('_block').upper()} needs input widths divisible "
            f"by 32, and {name} has {inputs.whole}. Use model.quantization=none."
        )
    if form != "bf16" and inputs.size % mxfp8.BLOCK:
        raise Indivisible(f"{inputs.whole // mxfp8.BLOCK} blocks of 32 quantised inputs in {name}")
    if form == "fp8_block" and inputs.size < inputs.whole and inputs.size % fp8.BLOCK:
        raise Indivisible(f"{-(-inputs.whole // fp8.BLOCK)} blocks of 128 quantised inputs in {name}")


class RandomWeights(Weights):
    """A tensor follows from its name and the seed, so any layout gets the same model."""

    def __init__(self, placement: Placement, seed: int) -> None:
        super().__init__(placement)
        self._seed, self._generator = seed, torch.Generator(self.device)

    def _values(self, name: str, shape: tuple[int, ...], mean: float = 0.0) -> torch.Tensor:
        self._generator.manual_seed(zlib.crc32(name.encode(), self._seed))
        values = torch.empty(shape, dtype=self.dtype, device=self.device)
        return values.normal_(mean, 0.02, generator=self._generator)


class ShapesOnly(Weights):
    """Tensors with no memory behind them, and a count of the bytes that they would take."""

    def __init__(self, placement: Placement) -> None:
        super().__init__(replace(placement, device=torch.device("meta")))
        self.nbytes = 0

    def _values(self, name: str, shape: tuple[int, ...], mean: float = 0.0) -> torch.Tensor:
        return torch.empty(shape, device=self.device)

    def gain_around_one(self, name: str, size: int) -> torch.Tensor:
        return self.tensor(name, size, dtype=torch.float32)

    def experts(self, names: Sequence[str], rows: Cut, inputs: Cut) -> Matrix:
        return self._matrix(names[0], rows.times(len(names)), inputs, self._placement.experts)

    def _matrix(self, name: str, rows: Cut, inputs: Cut, form: Format) -> Matrix:
        check_blocks(name, inputs, form)
        made = matrix.empty(rows.size, inputs.size, form, self.dtype, self.device)
        self.nbytes += made.nbytes
        return made

    def _placed(self, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        self.nbytes += values.numel() * dtype.itemsize
        return torch.empty(values.shape, dtype=dtype, device=self.device)
