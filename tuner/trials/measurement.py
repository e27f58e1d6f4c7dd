"""What a backend measured: raw times and counts, as plain, frozen values that serialise to JSON."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from servetune.kernels.gemm.tile_table import Origin
from servetune.kernels.launch.gpu import Gpu
from servetune.kernels.shapes.gemm import Activations, Shape
from servetune.runtime.base.notices import Notice
from servetune.runtime.scheduling.request import Round
from servetune.tuner.config.sections.limits import GoodputConfig

# Raise this only when a stored measurement no longer means what a new one does, as when a time is taken
# between other events. Studies then resume with their earlier trials marked as stale.
MEASUREMENT_VERSION = 1
CLIENT_LAG = "client_lag_ms"  # among the figures of a rate that was tried on a server


@dataclass(frozen=True)
class Environment:
    backend: str
    device_type: str
    device: str
    gpu: Gpu | None
    versions: dict[str, str]

    def tile_origin(self, activations: Activations, kernel: str = "gemm_kernel") -> Origin:
        """Of a tile that is timed here. `kernel` is its name among the versions."""
        return Origin(
            device=self.device,
            torch=self.versions["torch"],
            triton=self.versions["triton"],
            kernel=self.versions[kernel],
            activations=activations,
        )


@dataclass(frozen=True)
class DraftCounts:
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
    cached_tokens: int | None = None  # of the prompt; None if the backend does not tell
    is_argmax: bool = True  # each output token was the model's top choice
    # The rest is from a server.
    unnamed_tokens: int = 0  # of output whose ids it does not send
    text: str | None = None
    tally: DraftCounts | None = None
    failure: str | None = None
    unread_tokens: int = 0  # of the prompt, which it cut off

    @property
    def output_length(self) -> int:
        return len(self.output_token_ids) + self.unnamed_tokens

    @property
    def tpot_s(self) -> float:
        return (self.finished_s - self.first_token_s) / max(self.output_length - 1, 1)

    def ms(self, limit: str) -> float:
        """The time that this one of the `goodput` keys limits."""
        if limit == "tpot_ms":
            return 1e3 * self.tpot_s
        return 1e3 * ((self.first_token_s if limit == "ttft_ms" else self.finished_s) - self.sent_s)

    def is_good(self, limits: GoodputConfig) -> bool:
        return not self.failure and all(most is None or self.ms(name) <= most for name, most in limits)


def hopeless_after(
    most_misses: float, limits: GoodputConfig, count_a_miss: Callable[[], int] | None = None
) -> Callable[[RequestRecord], bool]:
    """For each request as it ends. `count_a_miss` gives the number of those before it."""
    earlier = count_a_miss or count().__next__
    return lambda record: (
        most_misses < math.inf and not record.is_good(limits) and earlier() + 1 > most_misses
    )


@dataclass(frozen=True)
class Steps:
    decode_by_batch: dict[int, int]  # by live rows
    replays_by_size: dict[int, int]
    prefill: int
    prefill_replays: int
    preemptions: int
    prefill_by_tokens: dict[int, int] = field(default_factory=dict)  # of those that a graph could hold
    host_ms_by_batch: dict[int, float] = field(default_factory=dict)  # where it runs beside the device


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
class LiveLimits:
    """What our plugin tells of the server that it runs in."""

    started: dict[str, int]  # by flag, the limits that it can lower without a restart
    needs_room: tuple[str, ...] = ()  # those that it can change only if it was started for that
    refusal: str | None = None  # why it can change none
    gemms: tuple[tuple[int, ...], ...] = ()  # N, K and the count of each shape of MXFP8 linear layer


@dataclass(frozen=True)
class ServerUse:
    """Of a server that servetune started."""

    is_live: bool  # it was started with other settings, so the figures are an estimate
    took_s: float  # with the start, if the trial needed one
    limits: LiveLimits | None = None


@dataclass(frozen=True)
class Answer:
    correct: bool
    text: str | None = None  # None where an earlier run's mark stands for this one


@dataclass(frozen=True)
class Measurement:
    draft_length: int
    requests: tuple[RequestRecord, ...]
    steps: Steps | None  # a server shows none of these three
    gemm: GemmUse | None
    kv: KVUse | None
    environment: Environment
    figures: dict[str, float]  # of memory, the handoff, the probes and counters, by metric name
    gpus: int
    goodput: GoodputConfig
    notes: tuple[Notice, ...] = ()
    server: ServerUse | None = None
    answers: tuple[Answer, ...] = ()  # to probes.eval, row by row

    @property
    def live_limits(self) -> LiveLimits | None:
        return self.server.limits if self.server else None

    @property
    def is_of_a_server(self) -> bool:
        return self.steps is None
