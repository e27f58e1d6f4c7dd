"""What passes between a search and a backend: plain, frozen values that serialise to JSON."""

from dataclasses import dataclass

from servetune.kernels.gemm_tiles import Gpu, Shape, Tile
from servetune.tuner.config import GraphsConfig

Tiles = tuple[tuple[Shape, Tile], ...]  # by bucket


@dataclass(frozen=True)
class Trial:
    """The knobs that can change while the weights stay loaded."""

    graphs: GraphsConfig
    tiles: Tiles = ()


@dataclass(frozen=True)
class Environment:
    backend: str
    device_type: str
    device: str
    gpu: Gpu | None
    versions: dict[str, str]


@dataclass(frozen=True)
class RequestRecord:
    prompt_token_ids: list[int]
    output_token_ids: list[int]
    sent_s: float  # times count from the start of the run
    first_token_s: float
    finished_s: float


@dataclass(frozen=True)
class Steps:
    decode_by_batch: dict[int, int]  # by live rows
    replays_by_size: dict[int, int]
    prefill: int
    preemptions: int


@dataclass(frozen=True)
class GemmUse:
    """What ran the MXFP8 GEMMs. The backends are "none" for a model that has no such layer."""

    in_graphs: str
    eager: str
    fallback: str | None
    tuned_shapes: tuple[Shape, ...]
    default_shapes: tuple[Shape, ...]


@dataclass(frozen=True)
class Measurement:
    requests: tuple[RequestRecord, ...]
    steps: Steps
    gemm: GemmUse
    environment: Environment


@dataclass(frozen=True)
class Failure:
    reason: str


class RunFailed(Exception):
    """The run cannot go on, through no fault of the input."""
