"""A GEMM's shape, and the formats of its operands."""

from dataclasses import dataclass, replace
from typing import Literal

Activations = Literal["bf16", "mxfp8"]
Quantization = Literal["none", "fp8", "mxfp8", "nvfp4"]  # of a model
# Of weights. "bf16" stands for the model's own dtype. FP8 has a scale for each row, or for each block.
Format = Literal["bf16", "fp8", "fp8_block", "mxfp8", "nvfp4"]

_SMALLEST_BUCKET = 8
_BYTES_IN_32 = {"bf16": 64, "fp8": 32, "fp8_block": 33, "mxfp8": 33, "nvfp4": 18}  # with their scales


@dataclass(frozen=True, order=True)
class Shape:
    """out[m, n] = x[m, k] @ weight[n, k]^T. With experts, each of the m tokens goes to `picks` of them."""

    m: int
    n: int
    k: int
    weights: Format = "mxfp8"
    experts: int = 0  # on this rank; 0 for a linear layer
    picks: float = 1.0  # on average, among this rank's experts

    def __str__(self) -> str:
        return f"M={self.m} {self.matrix_name}"

    @property
    def matrix_name(self) -> str:
        routed = f" x{self.experts} experts, {self.picks:g} picked" if self.experts else ""
        return f"N={self.n} K={self.k}" + ("" if self.is_mxfp8_layer else f" {self.weights}{routed}")

    def at(self, m: int) -> "Shape":
        """The same weights under other rows. At M=1, a shape stands for its weights."""
        return replace(self, m=m)

    def bucket(self) -> "Shape":
        """The shape whose tile this one shares: M rounds up to a power of two, and to at least 8."""
        return self.at(max(_SMALLEST_BUCKET, 1 << (self.m - 1).bit_length()))

    @property
    def is_mxfp8_layer(self) -> bool:
        return self.weights == "mxfp8" and not self.experts

    @property
    def is_fp8(self) -> bool:
        return self.weights in ("fp8", "fp8_block")

    @property
    def is_grouped(self) -> bool:
        """The grouped kernel runs what the other two do not."""
        return not (self.is_mxfp8_layer or self.is_fp8)

    @property
    def word(self) -> int:
        """32s in one step along K: as many as every row's scales can be loaded as aligned words."""
        most = 2 if self.weights == "bf16" else 4
        return next((blocks for blocks in (most, 2) if self.k % (32 * blocks) == 0), 1)

    @property
    def steps(self) -> int:
        return -(-self.k // (32 * self.word))

    @property
    def pairs(self) -> int:
        """Of a token and an expert."""
        return max(round(self.m * self.picks), 1)

    @property
    def active(self) -> float:
        """How many matrices a launch reads, if all experts are equally likely."""
        return self.experts * (1 - (1 - 1 / self.experts) ** self.pairs) if self.experts else 1

    @property
    def matrix_bytes(self) -> int:
        return self.n * self.k * _BYTES_IN_32[self.weights] // 32
