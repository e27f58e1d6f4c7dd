"""The feed-forward sublayer: one gated MLP, or a mixture of experts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from servetune.kernels.formats.fp8 import Fp8, Scaling
from servetune.kernels.formats.matrix import Matrix, format_of
from servetune.kernels.fused.activation import Clamp, silu_and_mul, silu_and_mul_to_fp8
from servetune.kernels.fused.routing import Router, combine, group, route
from servetune.kernels.gemm.routes import Gemm, expert_gemm
from servetune.kernels.shapes.gemm import Shape
from servetune.runtime.linear.layers import Input, Linear
from servetune.runtime.models.attention import Step
from servetune.runtime.parallel.layout import Cut
from servetune.runtime.parallel.ranks import Ranks
from servetune.runtime.weights.shards import Weights


@dataclass(frozen=True)
class Mlp:
    gate_up: Linear
    down: Linear
    clamp: Clamp | None = None

    def takes_mxfp8(self, gemm: Gemm) -> bool:
        return self.gate_up.takes_mxfp8(gemm)

    @property
    def fp8_scaling(self) -> Scaling | None:
        return self.gate_up.fp8_scaling

    def __call__(self, normed: Input, step: Step, rounded: bool = False) -> torch.Tensor:
        gate_up, rounds = self.gate_up(normed, step.gemm, rounded), self.down.takes_mxfp8(step.gemm)
        if scaling := self.down.fp8_scaling:
            return self.down(silu_and_mul_to_fp8(gate_up, scaling, self.clamp), step.gemm)
        return self.down(silu_and_mul(gate_up, rounds, self.clamp), step.gemm, rounds)

    def gemms(self) -> Iterator[Shape]:
        yield from (*self.gate_up.gemms(), *self.down.gemms())


def load_mlp(
    weights: Weights, prefix: str, hidden: int, width: int, bias: bool = False, clamp: Clamp | None = None
) -> Mlp:
    own = weights.ranks.dense(width, "channels of an MLP")
    gate_up = weights.linear({f"{prefix}.gate_proj": own, f"{prefix}.up_proj": own}, hidden, bias)
    return Mlp(gate_up, weights.linear({f"{prefix}.down_proj": hidden}, own, bias), clamp)


@dataclass(frozen=True)
class Experts:
    """Every rank sees all tokens, and computes what its own experts add. The ranks' parts are then summed."""

    gate: torch.Tensor  # [all experts, hidden]
    router: Router
    gate_up: tuple[Matrix, Shape]
    down: tuple[Matrix, Shape]
    clamp: Clamp | None
    shared: Mlp | None
    ranks: Ranks

    def takes_mxfp8(self, gemm: Gemm) -> bool:
        return False  # the router reads the same input

    @property
    def fp8_scaling(self) -> None:
        return None

    def __call__(self, normed: Input, step: Step, rounded: bool = False) -> torch.Tensor:
        assert isinstance(normed, torch.Tensor)
        shared, layout = self.shared(normed, step) if self.shared else None, self.ranks.layout
        if layout.replicas == 1:
            update = self._routed(normed, len(normed), step.gemm, shared)
            return self.ranks.sum(update) if layout.tp > 1 else update
        widest = max(step.batch.widest, len(normed))
        padded = (
            normed
            if widest == len(normed)
            else torch.nn.functional.pad(normed, (0, 0, 0, widest - len(normed)))
        )
        routed = self._routed(self.ranks.gather(padded).flatten(0, 1), widest, step.gemm, None)
        own = self.ranks.sum_and_deal(routed.unflatten(0, (layout.tp, widest)))[: len(normed)]
        return own if shared is None else own + shared

    def gemms(self) -> Iterator[Shape]:
        yield from (self.gate_up[1], self.down[1], *(self.shared.gemms() if self.shared else ()))

    def _scores(self, x: torch.Tensor) -> torch.Tensor:
        """In float32, since a rounded score would change the choice."""
        if x.is_cuda and self.gate.dtype == torch.bfloat16:  # the same sums, on the tensor cores
            return torch.mm(x, self.gate.T, out_dtype=torch.float32)
        return x.float() @ self.gate.float().T

    def _routed(self, x: torch.Tensor, rows: int, gemm: Gemm, shared: torch.Tensor | None) -> torch.Tensor:
        """`rows` counts one rank's tokens, by which tiles are chosen."""
        routes = route(self._scores(x), self.router)
        groups = group(routes.experts, self.router.count)
        gate_up = expert_gemm(gemm, x, self.gate_up[0], groups, self.gate_up[1].at(rows))
        down, shape = self.down
        gated = (
            silu_and_mul_to_fp8(gate_up, down.scaling, self.clamp)
            if isinstance(down, Fp8)
            else silu_and_mul(gate_up, clamp=self.clamp)
        )
        return combine(expert_gemm(gemm, gated, down, groups, shape.at(rows)), routes, shared)


def load_experts(
    weights: Weights,
    prefix: str,
    hidden: int,
    width: int,
    router: Router,
    clamp: Clamp | None = None,
    shared: Mlp | None = None,
    gate_dtype: torch.dtype = torch.float32,
) -> Experts:
    """`router` comes with the count of all experts."""
    ranks = weights.ranks
    own, own_width = ranks.experts(router.count), ranks.expert_width(width)
    picks = ranks.layout.replicas * router.top_k / ranks.layout.ep

    def stack(projections: tuple[str, ...], rows: Cut, inputs: Cut) -> tuple[Matrix, Shape]:
        names = [
            f"{prefix}.experts.{e}.{name}_proj" for e in range(own.whole)[own.span] for name in projections
        ]
        matrix = weights.experts(names, rows, inputs)
        return matrix, Shape(1, len(projections) * rows.size, inputs.size, format_of(matrix), own.size, picks)

    return Experts(
        weights.tensor(f"{prefix}.gate.weight", own.whole, hidden, dtype=gate_dtype),
        replace(router, first=own.start, count=own.size),
        stack(("gate", "up"), own_width, Cut.of(hidden)),
        stack(("down",), Cut.of(hidden), own_width),
        clamp,
        shared and replace(shared, down=replace(shared.down, combine=None)),  # one sum serves both
        ranks,
    )
