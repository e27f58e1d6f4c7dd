"""The results of the benchmarks, and of `train-draft`."""

from collections.abc import Sequence
from dataclasses import dataclass

from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.shapes.gemm import Shape
from servetune.tuner.trials.findings import Acceptance, Gain, Number
from servetune.tuner.trials.results.base import Result, Stored, optional
from servetune.tuner.trials.timings import GroupedSpeed, TunedShape


class TunedTile(Stored):
    shape: Shape
    tile: Tile
    tuned_us: float
    default_us: float
    trials: int
    matrix: str
    read_bytes: Number
    kept: bool | None = optional()  # by `tune`, if it also sped up a whole step

    @classmethod
    def of(cls, found: TunedShape, kept: bool | None = None) -> "TunedTile":
        shape = found.shape
        return cls(
            **vars(found), matrix=shape.matrix_name, read_bytes=shape.active * shape.matrix_bytes, kept=kept
        )


@dataclass(frozen=True)
class NamedGroupedSpeed(GroupedSpeed):
    matrix: str


class GemmBenchResult(Result):
    shapes: Sequence[tuple[int, int, int]]  # N, K and count
    replay_ms: dict[int, dict[str, float]]  # by M, then by contender
    relative_error: dict[int, dict[str, float]]
    grouped: list[NamedGroupedSpeed]
    tiles: list[TunedTile]
    copy_gb_s: float | None
    tuning_s: float


class EngineBenchResult(Result):
    """Each field is by quantisation."""

    decode_ms: dict[str, dict[int, float]]
    mixed_tok_s: dict[str, float]
    weight_bytes: dict[str, int | None]
    ready_s: dict[str, float]
    by_case: dict[str, dict[str, float]] | None = optional()  # ms for a step, or else output tokens/s
    vllm_by_case: dict[str, dict[str, float]] | None = optional()
    vllm_version: str | None = optional()


class TrainedHead(Stored):
    kv_heads: int
    parameters: int
    steps: int
    training_top1_by_step: list[float]
    path: str
    compact_path: str


@dataclass(frozen=True)
class TrainingStretch:
    """From one checkpoint to the next."""

    first_step: int  # those that were done before it
    last_step: int
    done: float  # as a share of the whole training
    losses: list[float]  # of each head; empty if nothing was left to do


class HeldOutDraft(Stored):
    name: str
    is_trained: bool  # by this run
    acceptance: Acceptance | None
    output_tok_s: Number | None
    change: Gain | None  # in acceptance length, from the first draft's


class TrainingResult(Result):
    heads: list[TrainedHead]
    held_out: Sequence[HeldOutDraft] = ()
    resumed_at_step: int | None = optional()
