"""What passes between a search and a backend: plain, frozen values that serialise to JSON."""

from dataclasses import asdict, dataclass
from typing import Any

from servetune.kernels.gemm.tiles import Gpu, Shape, Tile
from servetune.runtime.scheduling.request import Round
from servetune.tuner.config.schema import Config, GoodputConfig

Tiles = tuple[tuple[Shape, Tile], ...]  # by bucket


@dataclass(frozen=True)
class Trial:
    """A trial keeps the model and prompts of the config that was loaded for it. The rest may differ."""

    config: Config
    tiles: Tiles = ()
    loaded: int = 0  # which of the backend's loaded configs


@dataclass(frozen=True)
class Environment:
    backend: str
    device_type: str
    device: str
    gpu: Gpu | None
    versions: dict[str, str]


@dataclass(frozen=True)
class Tally:
    """A server's count of drafts: for one request, or for a block of conversations from that request on."""

    rounds: int
    accepted: int
    drafted: int
    by_position: tuple[int, ...] = ()  # accepted at each position, if the server says
    conversations: int = 1


@dataclass(frozen=True)
class RequestRecord:
    prompt_token_ids: list[int]
    output_token_ids: list[int]
    sent_s: float  # times count from the start of the run
    first_token_s: float
    finished_s: float
    conversation: int = 0
    rounds: tuple[Round, ...] = ()
    correct: bool | None = None  # where the workload knows the answer
    # The rest is from a server.
    unnamed_tokens: int = 0  # of output whose ids it does not send
    text: str | None = None
    tally: Tally | None = None
    failure: str | None = None

    @property
    def output_length(self) -> int:
        return len(self.output_token_ids) + self.unnamed_tokens


@dataclass(frozen=True)
class Steps:
    decode_by_batch: dict[int, int]  # by live rows
    replays_by_size: dict[int, int]
    prefill: int
    prefill_replays: int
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
class KVUse:
    """Of the role that decodes. Bytes per token are for one rank."""

    pages: int
    bytes: int
    target_bytes_per_token: int
    draft_bytes_per_token: int
    target_share: float  # of the pool's bytes
    capacity_tokens: int  # if the pool took all that kv.memory_fraction allows


@dataclass(frozen=True)
class Measurement:
    draft_length: int
    requests: tuple[RequestRecord, ...]
    steps: Steps | None  # a server shows none of these three
    gemm: GemmUse | None
    kv: KVUse | None
    environment: Environment
    figures: dict[str, float]  # of memory, the handoff and the probes, by metric name
    gpus: int
    goodput: GoodputConfig
    notes: tuple[str, ...] = ()

    @property
    def is_of_a_server(self) -> bool:
        return self.steps is None

    def insides(self) -> dict[str, Any]:
        """The sections of a result that only our own runtime can fill."""
        return {name: asdict(part) for name in ("steps", "gemm", "kv") if (part := getattr(self, name))}


@dataclass(frozen=True)
class SizeCost:
    """Of one decode graph. A list takes its graphs' own bytes, and the pool of its largest."""

    step_ms: float
    own_bytes: int = 0
    pool_bytes: int = 0
    capture_s: float = 0.0


@dataclass(frozen=True)
class Failure:
    reason: str
    pruned: bool = False  # it was stopped as a clear loser

    def __str__(self) -> str:
        return f"{'pruned' if self.pruned else 'failed'}: {self.reason}"


class RunFailed(Exception):
    """The run cannot go on, through no fault of the input."""


class GateFailed(Exception):
    """The run finished and its files are written, but a gate did not pass."""
