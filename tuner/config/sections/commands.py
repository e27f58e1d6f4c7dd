"""The sections that each belong to one command."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from servetune.kernels.shapes.gemm import Quantization
from servetune.tuner.base.fields import AbsolutePath, FolderOrHubId, Frozen, Release, number, whole
from servetune.tuner.config.bench_cases import PRESETS, Case, Pass
from servetune.tuner.config.sections.serving import MAX_BATCH, BatchSizes
from servetune.tuner.traffic.settings import MAX_REQUESTS

_Dimension = Annotated[int, whole(1, 1 << 20)]
_GemmShape = tuple[_Dimension, Annotated[_Dimension, Field(multiple_of=32)], _Dimension]
_Scalar = bool | int | float | str | None
_Item = _Scalar | tuple[_Scalar, ...]  # a draft schedule's items are pairs


class CompareConfig(Frozen):
    key: str | None = Field(description="a key or a group, such as gemm.backend")
    values: tuple[_Scalar | tuple[_Item, ...], ...] = Field(
        max_length=16, description="a list of up to 16, such as [native,auto]"
    )
    repeats: int = whole(2, 1000)


class DiagnoseConfig(Frozen):
    other_head: FolderOrHubId | None = Field(description="a hub id or a folder, or null")


class ExportConfig(Frozen):
    source: AbsolutePath | None = Field(alias="from", description="a finished run's folder")
    target: str | None = Field(description="the name of an engine")
    version: Release
    config: str = Field(
        pattern=r"^(best|(pareto|side)-\d+)$",
        description="best, or a point such as pareto-2, or a comparison's side such as side-1",
    )


class ReportConfig(Frozen):
    source: AbsolutePath | None = Field(alias="from", description="the folder of a finished run or sweep")


class TrainConfig(Frozen):
    kv_heads: BatchSizes
    prompts: AbsolutePath | None = Field(description="the path of a file of prompts, or null")
    max_prompts: int | None = whole(1, MAX_REQUESTS)
    samples: int = whole(1, 1000)
    temperature: float = number("a number from 1e-6 up", ge=1e-6)
    max_tokens: int = whole(2, 1 << 24)
    vocab_size: int = whole(2, 1 << 24)
    unroll: int = whole(1, 16)
    epochs: int = whole(1, 10_000)
    batch_tokens: int = whole(16, 1 << 20)
    learning_rate: float = number("a number above 0", gt=0)
    holdout: float = number("a number from 0 to 0.5", ge=0, le=0.5)
    checkpoint_s: float = number("seconds above 0", gt=0)
    timeout_s: float | None = number("seconds above 0, or null", gt=0)


class KVSizeConfig(Frozen):
    kv_heads: BatchSizes = Field(min_length=1)
    head_dim: int = whole(1, 4096)
    layers: int = whole(1, 4096)
    tp: int = whole(1, 1024)


def _known_preset(name: str) -> str:
    if name not in PRESETS:
        raise ValueError(name)
    return name


class BenchConfig(Frozen):
    rows: BatchSizes = Field(min_length=1)
    shapes: (
        Literal["minimax_m3_tp1", "minimax_m3_tp4", "model"]
        | Annotated[tuple[_GemmShape, ...], Field(min_length=1)]
    ) = Field(
        description="minimax_m3_tp1, minimax_m3_tp4, model, or a list of [N,K,count], with K divisible by 32"
    )
    quantizations: tuple[Quantization, ...] = Field(
        min_length=1, description="a list of none, fp8, mxfp8 and nvfp4"
    )
    batches: BatchSizes = Field(min_length=1)
    decode_prompt: int = whole(1, 1 << 16)
    decode_outputs: tuple[_Dimension, _Dimension] = Field(description="two token counts, such as [16,272]")
    mixed_requests: int = whole(1, 1 << 10)
    mixed_concurrency: int = whole(1, MAX_BATCH)
    mixed_prompt: int = whole(1, 1 << 16)
    mixed_output: int = whole(1, 1 << 16)
    presets: Literal["all"] | tuple[Annotated[str, AfterValidator(_known_preset)], ...] = Field(
        description=f"all, or a list of {', '.join(PRESETS)}"
    )
    vllm: bool
    vllm_python: str | None = Field(description="the path of a Python that has vLLM, or null")

    def step_case(self, batch: int, sampling: tuple[float, float]) -> Case:
        short, long = self.decode_outputs
        return Case(Pass(batch, self.decode_prompt, long, batch, *sampling), short)

    def mixed_case(self, sampling: tuple[float, float]) -> Case:
        sizes = self.mixed_requests, self.mixed_prompt, self.mixed_output, self.mixed_concurrency
        return Case(Pass(*sizes, *sampling))

    def cases(self, sampling: tuple[float, float]) -> dict[str, Case]:
        """Those that the keys describe, and the presets. One that is both goes by the preset's name."""
        own = {f"batch_{batch}": self.step_case(batch, sampling) for batch in self.batches}
        own["mixed"] = self.mixed_case(sampling)
        presets = {name: PRESETS[name] for name in (PRESETS if self.presets == "all" else self.presets)}
        return {name: case for name, case in own.items() if case not in presets.values()} | presets
