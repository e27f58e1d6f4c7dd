"""What `tune` searches, for how long, and in which study."""

from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, Field

from servetune.kernels.gemm.tiles import Design
from servetune.tuner.base.fields import Flag, Frozen, Name, Url, ascending, number, whole
from servetune.tuner.config.sections.serving import MAX_BATCH, MAX_DRAFT_LENGTH, BatchSizes, DraftLength

_Counts = Annotated[
    tuple[Annotated[int, whole(1, 1 << 16)], ...],
    AfterValidator(ascending),
    Field(max_length=64, description=f"a list of up to 64 whole numbers from 1 to {1 << 16}"),
]


class SearchConfig(Frozen):
    objective: Literal["throughput", "goodput", "capacity", "pareto"]
    space: dict[str, Any] = Field(description="a tree like the config's, with lists or ranges as its leaves")
    only_space: Flag
    where: Literal["engine", "shortlist"]
    live: Flag
    sampler: Literal["tpe", "random"]
    trials: int = whole(1, 100_000)
    max_graphs: int = whole(1, MAX_BATCH)
    banned_sizes: BatchSizes
    paddings: tuple[Flag, ...] = Field(min_length=1, description="[true], [false] or [true,false]")
    draft_lengths: tuple[DraftLength, ...] = Field(
        description=f"a list of whole numbers from 1 to {MAX_DRAFT_LENGTH}"
    )
    max_batches: BatchSizes = Field(max_length=64)
    prefill_chunks: _Counts
    concurrencies: _Counts
    tile_sampler: Literal["model", "tpe", "random"]
    tile_trials: int = whole(0, 100_000)
    tile_designs: tuple[Design, ...] | None = Field(
        min_length=1, description=f"a list from {', '.join(get_args(Design))}, or null"
    )
    prune: Flag
    finalists: int = whole(1, 16)
    confirm_repeats: int = whole(2, 1000)
    timeout_s: float | None = number("seconds above 0, or null", gt=0)
    study: Name | None = Field(description="a name of up to 200 characters, or null")
    storage: Url | None = Field(
        pattern=r"^postgres(ql(\+\w+)?)?://.", description="a URL such as postgresql://HOST/DATABASE, or null"
    )
