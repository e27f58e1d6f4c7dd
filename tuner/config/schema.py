"""The config as frozen, typed values. Each field's description is what its error message asks for."""

import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from servetune.kernels.gemm.tiles import Activations, Design, Quantization
from servetune.runtime.parallel.layout import Layout
from servetune.tuner.base.urls import redacted

MAX_BATCH = 1024
MAX_DRAFT_LENGTH = 64
MAX_REQUESTS = 1_000_000
MAX_RANDOM_TOKENS = 100_000_000  # in all prompts that are made up
# The sections of other commands, and of where things run and go.
UNMEASURED = (
    *("tracking", "cluster", "compare", "diagnose", "train"),
    *("kv_size", "ui", "bench", "export", "report"),
)


def absolute(path: Path) -> Path:
    return path.expanduser().resolve()


def _folder_or_hub_id(path: str) -> str:
    return str(folder) if (folder := absolute(Path(path))).is_dir() else path


def _splittable(words: str) -> str:
    shlex.split(words)
    return words


def _ascending(sizes: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted(set(sizes)))


def _whole(low: int, high: int) -> Any:
    return Field(strict=True, ge=low, le=high, description=f"a whole number from {low} to {high}")


def _number(description: str, **bounds: Any) -> Any:
    return Field(strict=True, allow_inf_nan=False, description=description, **bounds)


Flag = Annotated[bool, Field(strict=True, description="true or false")]
AbsolutePath = Annotated[Path, AfterValidator(absolute)]
BatchSizes = Annotated[
    tuple[Annotated[int, _whole(1, MAX_BATCH)], ...],
    AfterValidator(_ascending),
    Field(description=f"a list of whole numbers from 1 to {MAX_BATCH}, such as [1,2,4,8]"),
]
_Dimension = Annotated[int, _whole(1, 1 << 20)]
_FolderOrHubId = Annotated[str, Field(min_length=1), AfterValidator(_folder_or_hub_id)]
_DraftLength = Annotated[int, _whole(1, MAX_DRAFT_LENGTH)]
_Share = Annotated[float | None, _number("a number from 0 to 1, or null", ge=0, le=1)]
_Limit = Annotated[float | None, _number("a number above 0, or null", gt=0)]
_Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]*$")]
_Counts = Annotated[
    tuple[Annotated[int, _whole(1, 1 << 16)], ...],
    AfterValidator(_ascending),
    Field(max_length=64, description=f"a list of up to 64 whole numbers from 1 to {1 << 16}"),
]
# The config holds a URL without its credentials, so nothing that stores a config can leak them.
_Url = Annotated[str, AfterValidator(redacted)]
_ServerUrl = Annotated[
    str | None,
    Field(
        pattern=r"^https?://[^\s@?#/][^\s@?#]*$",
        description="a URL such as http://HOST:8000, or null. A key goes in the variable SERVETUNE_API_KEY",
    ),
]
_Version = Annotated[
    str | None,
    Field(
        pattern=r"^\d+\.\d+[\w.+]*$",
        description="a release such as '0.30.0' (in a file, with the quotes), or null",
    ),
]
_Words = Annotated[
    Annotated[str, AfterValidator(_splittable)] | None,
    Field(description="words as a shell splits them, with every quote closed, or null"),
]
_Seconds = Annotated[float, _number("seconds above 0, up to 1e6", gt=0, le=1e6)]
_Ranks = Annotated[int, _whole(1, 1024)]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", serialize_by_alias=True)


class ModelConfig(Frozen):
    path: _FolderOrHubId = Field(description="a hub id or a folder")
    dtype: Literal["bfloat16", "float32"]
    quantization: Quantization
    random_weights: Flag
    layers: Annotated[int, _whole(1, 1024)] | None = Field(
        description="a whole number from 1 to 1024, or null"
    )


class DraftConfig(Frozen):
    name: Literal["none", "mha", "gqa", "eagle3"]
    path: _FolderOrHubId | None = Field(description="a hub id or a folder")
    length: _DraftLength
    kv: Literal["separate", "unified"]
    layer_ids: tuple[Annotated[int, _whole(0, 1024)], ...] | None = Field(
        min_length=1, description="a list of target layers, such as [2,15,27], or null"
    )

    @property
    def tokens(self) -> int:
        """Drafts in each step."""
        return 0 if self.name == "none" else self.length


class ArmConfig(Frozen):
    name: Literal["aggregated", "disaggregated"]


class ParallelConfig(Frozen):
    tp: _Ranks
    ep: _Ranks
    attention_dp: Flag

    @property
    def layout(self) -> Layout:
        return Layout(self.tp, self.ep, self.attention_dp)


class Seats(NamedTuple):
    """Where one role's ranks run."""

    section: str  # of the config
    layout: Layout
    gpus: range  # among the visible ones


class ContextConfig(ParallelConfig):
    gpu: int = _whole(0, 63)
    max_batch: int = _whole(1, MAX_BATCH)
    prefill_chunk: int = _whole(1, 1 << 16)
    page_size: int = _whole(1, 1024)
    kv_pages: int | None = _whole(1, 1 << 30)


class EngineConfig(Frozen):
    max_batch: int = _whole(1, MAX_BATCH)
    prefill_chunk: int = _whole(1, 1 << 16)
    prefill_graphs: Annotated[tuple[Annotated[int, _whole(1, 1 << 14)], ...], AfterValidator(_ascending)] = (
        Field(description=f"a list of token counts from 1 to {1 << 14}, such as [64,128]")
    )


class KVConfig(Frozen):
    dtype: Literal["bfloat16", "float32", "fp8"]
    page_size: int = _whole(1, 1024)
    pages: int | None = _whole(1, 1 << 30)
    memory_fraction: float = _number("a number above 0, up to 1", gt=0, le=1)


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


class WorkloadConfig(Frozen):
    name: Literal["gsm8k", "mt_bench", "synthetic", "file"]
    path: AbsolutePath | None = Field(description="the path of a JSON Lines, JSON, CSV or Parquet file")
    replay: Flag
    requests: int = _whole(1, MAX_REQUESTS)
    concurrency: int = _whole(1, MAX_REQUESTS)
    rate: float | None = _number("requests a second, from 0.001 up, or null", ge=1e-3)
    burstiness: float = _number("a number from 0.01 to 1000", ge=0.01, le=1000)
    max_tokens: int = _whole(1, 1 << 24)
    prompt_tokens: int = _whole(1, 1 << 24)
    length_spread: float = _number("a number from 0 to 1", ge=0, le=1)
    temperature: Annotated[float, _number("", ge=0, le=0)] | Annotated[float, _number("", ge=1e-6)] = Field(
        description="0 for greedy decoding, or a number from 1e-6 up"
    )
    top_p: float = _number("a number from 1e-6 to 1", ge=1e-6, le=1)
    ignore_eos: Flag
    chat_template: Flag
    warm_up: int = _whole(0, MAX_REQUESTS)

    @property
    def is_closed_loop(self) -> bool:
        return self.rate is None and not self.replay


class BackendConfig(Frozen):
    name: Literal["builtin", "vllm", "sglang", "trtllm", "openai"]
    url: _ServerUrl
    metrics_url: _ServerUrl
    model: _Name | None = Field(description="the name that the server gives its model, or null")
    version: _Version
    command: _Words
    flags: _Words
    start_timeout_s: _Seconds
    timeout_s: _Seconds
    blocks: int = _whole(1, 1000)

    @property
    def is_external(self) -> bool:
        return self.name != "builtin"


class GoodputConfig(Frozen):
    ttft_ms: _Limit
    tpot_ms: _Limit
    latency_ms: _Limit

    @property
    def is_set(self) -> bool:
        return any((self.ttft_ms, self.tpot_ms, self.latency_ms))


class ProbesConfig(Frozen):
    logit_requests: int = _whole(0, MAX_REQUESTS)
    multiple_choice: AbsolutePath | None = Field(description="the path of a CSV or JSON Lines file, or null")


class GatesConfig(Frozen):
    min_acceptance_length: float | None = _number("a number from 1 up, or null", ge=1)
    min_acceptance_rate: _Share
    min_gsm8k_accuracy: _Share
    min_choice_accuracy: _Share
    min_logit_agreement: _Share
    max_ttft_ms_p50: _Limit
    max_ttft_ms_p99: _Limit
    max_tpot_ms_p50: _Limit
    max_tpot_ms_p99: _Limit
    max_memory_gb: _Limit
    max_graph_memory_mb: _Limit
    max_capture_s: _Limit
    max_failed_requests: int = _whole(0, 2 * MAX_REQUESTS)
    reference: AbsolutePath | None = Field(description="a finished run's folder, or null")
    record: AbsolutePath | None = Field(description="the path of a folder, or null")
    tolerance: float = _number("a number from 0 to 0.5", ge=0, le=0.5)
    alpha: float = _number("a number above 0, up to 0.5", gt=0, le=0.5)


class SearchConfig(Frozen):
    objective: Literal["throughput", "goodput", "pareto"]
    sampler: Literal["tpe", "random"]
    trials: int = _whole(1, 100_000)
    max_graphs: int = _whole(1, MAX_BATCH)
    banned_sizes: BatchSizes
    paddings: tuple[Flag, ...] = Field(min_length=1, description="[true], [false] or [true,false]")
    draft_lengths: tuple[_DraftLength, ...] = Field(
        description=f"a list of whole numbers from 1 to {MAX_DRAFT_LENGTH}"
    )
    max_batches: BatchSizes = Field(max_length=64)
    prefill_chunks: _Counts
    concurrencies: _Counts
    tile_sampler: Literal["model", "tpe", "random"]
    tile_trials: int = _whole(0, 100_000)
    tile_designs: tuple[Design, ...] | None = Field(
        min_length=1, description=f"a list from {', '.join(get_args(Design))}, or null"
    )
    prune: Flag
    finalists: int = _whole(1, 16)
    confirm_repeats: int = _whole(2, 1000)
    timeout_s: float | None = _number("seconds above 0, or null", gt=0)
    study: _Name | None = Field(description="a name of up to 200 characters, or null")
    storage: _Url | None = Field(
        pattern=r"^postgres(ql(\+\w+)?)?://.", description="a URL such as postgresql://HOST/DATABASE, or null"
    )


class TrackingConfig(Frozen):
    uri: _Url | None = Field(pattern="^https?://.", description="a URL such as http://HOST:5000, or null")
    experiment: _Name = Field(description="a name of up to 200 characters")


class ClusterConfig(Frozen):
    address: _Url | None = Field(
        pattern=r"^(auto|local|ray://.+|[^/]+:\d{1,5})$",
        description="auto, local, HOST:PORT, a ray:// URL, or null",
    )
    workers: Annotated[int, _whole(1, 1024)] | None = Field(
        description="a whole number from 1 to 1024, or null"
    )
    device: _Name | None = Field(description="a GPU's name, or null")


class DiagnoseConfig(Frozen):
    other_head: _FolderOrHubId | None = Field(description="a hub id or a folder, or null")


class TrainConfig(Frozen):
    kv_heads: BatchSizes
    prompts: AbsolutePath | None = Field(description="the path of a file of prompts, or null")
    max_prompts: int | None = _whole(1, MAX_REQUESTS)
    samples: int = _whole(1, 1000)
    temperature: float = _number("a number from 1e-6 up", ge=1e-6)
    max_tokens: int = _whole(2, 1 << 24)
    vocab_size: int = _whole(2, 1 << 24)
    unroll: int = _whole(1, 16)
    epochs: int = _whole(1, 10_000)
    batch_tokens: int = _whole(16, 1 << 20)
    learning_rate: float = _number("a number above 0", gt=0)
    timeout_s: float | None = _number("seconds above 0, or null", gt=0)


class KVSizeConfig(Frozen):
    kv_heads: BatchSizes = Field(min_length=1)
    head_dim: int = _whole(1, 4096)
    layers: int = _whole(1, 4096)
    tp: int = _whole(1, 1024)


class WorkerConfig(Frozen):
    timeout_s: _Seconds


class ExportConfig(Frozen):
    source: AbsolutePath | None = Field(alias="from", description="a finished run's folder")
    target: Literal["trtllm", "vllm", "sglang"] | None = Field(description="one of trtllm, vllm, sglang")
    version: _Version
    config: str = Field(pattern=r"^(best|pareto-\d+)$", description="best, or a point such as pareto-2")


class ReportConfig(Frozen):
    source: AbsolutePath | None = Field(alias="from", description="the folder of a finished run or sweep")


class UiConfig(Frozen):
    port: int = _whole(1, 65535)


_Scalar = bool | int | float | str | None


class CompareConfig(Frozen):
    key: str | None = Field(description="a key or a group, such as gemm.backend")
    values: tuple[_Scalar | tuple[_Scalar, ...], ...] = Field(
        max_length=16, description="a list of up to 16, such as [native,auto]"
    )
    repeats: int = _whole(2, 1000)


_GemmShape = tuple[_Dimension, Annotated[_Dimension, Field(multiple_of=32)], _Dimension]


class BenchConfig(Frozen):
    rows: BatchSizes = Field(min_length=1)
    shapes: (
        Literal["minimax_m3_tp1", "minimax_m3_tp4", "model"]
        | Annotated[tuple[_GemmShape, ...], Field(min_length=1)]
    ) = Field(
        description="minimax_m3_tp1, minimax_m3_tp4, model, or a list of [N,K,count], with K divisible by 32"
    )
    quantizations: tuple[Quantization, ...] = Field(
        min_length=1, description="a list of none, mxfp8 and nvfp4"
    )
    batches: BatchSizes = Field(min_length=1)
    decode_prompt: int = _whole(1, 1 << 16)
    decode_outputs: tuple[_Dimension, _Dimension] = Field(description="two token counts, such as [16,272]")
    mixed_requests: int = _whole(1, 1 << 10)
    mixed_concurrency: int = _whole(1, MAX_BATCH)
    mixed_prompt: int = _whole(1, 1 << 16)
    mixed_output: int = _whole(1, 1 << 16)


class Config(Frozen):
    format: Literal[1] = Field(description="1; a higher format needs a newer servetune")
    home: AbsolutePath = Field(description="the path of a folder")
    out: AbsolutePath = Field(description="the path of a folder, or null")
    device: Literal["cpu", "cuda"]
    seed: int = _whole(0, 2**32 - 1)
    fault: Literal["none", "drop_draft_kv", "small_graph_draft_kv"]
    model: ModelConfig
    draft: DraftConfig
    arm: ArmConfig
    backend: BackendConfig
    parallel: ParallelConfig
    context: ContextConfig
    engine: EngineConfig
    kv: KVConfig
    graphs: GraphsConfig
    gemm: GemmConfig
    workload: WorkloadConfig
    goodput: GoodputConfig
    probes: ProbesConfig
    gates: GatesConfig
    search: SearchConfig
    tracking: TrackingConfig
    cluster: ClusterConfig
    compare: CompareConfig
    diagnose: DiagnoseConfig
    train: TrainConfig
    kv_size: KVSizeConfig
    worker: WorkerConfig
    ui: UiConfig
    bench: BenchConfig
    export: ExportConfig
    report: ReportConfig

    @property
    def kernel_cache(self) -> Path:
        return self.home / "cache" / "triton"

    @property
    def seats(self) -> list[Seats]:
        """Of the role that decodes, and then of the context role, if there is one."""
        first = self.context.gpu if self.device == "cuda" else 0
        context = Seats("context", self.context.layout, range(first, first + self.context.tp))
        decoding = Seats("parallel", self.parallel.layout, range(self.parallel.tp))
        return [decoding, context] if self.arm.name == "disaggregated" else [decoding]

    @property
    def gpus(self) -> set[int]:
        return {gpu for seats in self.seats for gpu in seats.gpus}

    @property
    def processes(self) -> int:
        return sum(seats.layout.tp for seats in self.seats)

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def of_a_trial(self) -> dict[str, Any]:
        """Without the sections that have no part in a measurement."""
        return self.model_dump(mode="json", exclude=set(UNMEASURED))

    def changed(self, changes: Mapping[str, Any]) -> "Config":
        """A copy with other values for keys such as "draft.length"."""
        values = self.plain()
        for key, value in changes.items():
            section, _, name = key.rpartition(".")
            (values[section] if section else values)[name] = value
        return Config.model_validate(values)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} as {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat
