"""What is served, and how: the model, the drafter, the ranks and the engine."""

from itertools import pairwise
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, Field

from servetune.kernels.shapes.gemm import Activations, Quantization
from servetune.runtime.drafts.table import DRAFTERS
from servetune.runtime.parallel.layout import Layout
from servetune.runtime.scheduling.draft_schedule import DraftSchedule
from servetune.tuner.base.fields import AbsolutePath, Flag, FolderOrHubId, Frozen, ascending, number, whole

MAX_PREFILL_GRAPH = 1 << 14
MAX_BATCH = 1024
MAX_DRAFT_LENGTH = 64
MAX_MATCH = 32

BatchSizes = Annotated[
    tuple[Annotated[int, whole(1, MAX_BATCH)], ...],
    AfterValidator(ascending),
    Field(description=f"a list of whole numbers from 1 to {MAX_BATCH}, such as [1,2,4,8]"),
]
DraftLength = Annotated[int, whole(1, MAX_DRAFT_LENGTH)]
_Ranks = Annotated[int, whole(1, 1024)]
BACKEND_VARIABLE = "SERVETUNE_GEMM_BACKEND"  # it overrides gemm.backend
_Revision = Annotated[
    str | None,
    Field(pattern=r"^[\w][\w./-]*$", description="a branch, tag or commit (in a file, with quotes), or null"),
]
_DRAFTS = ("none", *DRAFTERS)


def _by_rising_batch(schedule: DraftSchedule) -> DraftSchedule:
    if any(earlier >= later for (earlier, _), (later, _) in pairwise(schedule)):
        raise ValueError("its batches do not rise")
    return schedule


_Schedule = Annotated[
    tuple[tuple[Annotated[int, whole(1, 1 << 16)], Annotated[int, whole(0, MAX_DRAFT_LENGTH)]], ...],
    AfterValidator(_by_rising_batch),
    Field(min_length=1),
]


class ModelConfig(Frozen):
    path: FolderOrHubId = Field(description="a hub id or a folder")
    dtype: Literal["bfloat16", "float32"]
    revision: _Revision
    quantization: str = Field(description=f"one of {', '.join(get_args(Quantization))}")
    random_weights: Flag
    layers: Annotated[int, whole(1, 1024)] | None = Field(
        description="a whole number from 1 to 1024, or null"
    )


class DraftConfig(Frozen):
    name: str = Field(pattern=f"^({'|'.join(_DRAFTS)})$", description=f"one of {', '.join(_DRAFTS)}")
    path: FolderOrHubId | None = Field(description="a hub id or a folder")
    revision: _Revision
    length: int = whole(0, MAX_DRAFT_LENGTH)
    schedule: _Schedule | None = Field(
        description=f"pairs of the largest batch and its draft length (0 to {MAX_DRAFT_LENGTH}), by rising "
        "batch, such as [[4,5],[16,3],[64,0]], or null"
    )
    min_match: int = whole(1, MAX_MATCH)
    max_match: int = whole(1, MAX_MATCH)
    kv: Literal["separate", "unified"]
    layer_ids: tuple[Annotated[int, whole(0, 1024)], ...] | None = Field(
        min_length=1, description="a list of target layers, such as [2,15,27], or null"
    )

    @property
    def tokens(self) -> int:
        """The most drafts in a step."""
        return max(self.lengths)

    @property
    def lengths(self) -> set[int]:
        return {length for _, length in self.steps}

    @property
    def steps(self) -> DraftSchedule:
        """Its schedule, whether it has a fixed length or no draft at all."""
        if self.name == "none":
            return ((MAX_BATCH, 0),)
        return self.schedule or ((MAX_BATCH, self.length),)

    @property
    def follows_the_load(self) -> bool:
        return len(self.lengths) > 1

    @property
    def shown_length(self) -> str:
        """As it is typed."""
        return (
            str([list(step) for step in self.schedule]).replace(" ", "")
            if self.schedule
            else str(self.length)
        )

    @property
    def has_a_head(self) -> bool:
        return self.name not in ("none", "ngram")


class ArmConfig(Frozen):
    name: Literal["aggregated", "disaggregated"]


class ParallelConfig(Frozen):
    tp: _Ranks
    ep: _Ranks
    attention_dp: Flag

    @property
    def layout(self) -> Layout:
        return Layout(self.tp, self.ep, self.attention_dp)


class ContextConfig(ParallelConfig):
    gpu: int = whole(0, 63)
    max_batch: int = whole(1, MAX_BATCH)
    prefill_chunk: int = whole(1, 1 << 16)
    page_size: int = whole(1, 1024)
    kv_pages: int | None = whole(1, 1 << 30)


class EngineConfig(Frozen):
    max_batch: int = whole(1, MAX_BATCH)
    prefill_chunk: int = whole(1, 1 << 16)
    prefill_graphs: Annotated[
        tuple[Annotated[int, whole(1, MAX_PREFILL_GRAPH)], ...], AfterValidator(ascending)
    ] = Field(description=f"a list of token counts from 1 to {MAX_PREFILL_GRAPH}, such as [64,128]")


class KVConfig(Frozen):
    dtype: Literal["bfloat16", "float32", "fp8"]
    page_size: int = whole(1, 1024)
    pages: int | None = whole(1, 1 << 30)
    memory_fraction: float = number("a number above 0, up to 1", gt=0, le=1)
    prefix_cache: Flag


class GraphsConfig(Frozen):
    batch_sizes: BatchSizes = Field(
        description=f"trtllm, vllm, sglang, all, or a list of whole numbers from 1 to {MAX_BATCH}"
    )
    padding: Flag

    def __str__(self) -> str:
        return f"[{','.join(map(str, self.batch_sizes))}] {'padded' if self.padding else 'exact'}"


class GemmConfig(Frozen):
    backend: Literal["auto", "native", "triton"]
    activations: Activations
    tiles: Literal["shipped"] | AbsolutePath | None = Field(
        union_mode="left_to_right", description="shipped, the path of a tile table, or null"
    )
