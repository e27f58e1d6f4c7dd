"""What an exporter takes and gives."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from packaging.version import Version

from servetune.runtime.scheduling.draft_schedule import length_at, merged
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serving import ParallelConfig
from servetune.tuner.exports.heads import Head

HOST = "127.0.0.1"
_MINIMAX_M3_BLOCK = 128


@dataclass(frozen=True)
class Role:
    name: Literal["aggregated", "context", "generation"]
    port: int
    ranks: ParallelConfig
    max_batch: int
    prefill_chunk: int
    page_size: int
    pages: int | None
    graph_sizes: tuple[int, ...]
    prefill_graphs: tuple[int, ...]


@dataclass(frozen=True)
class Deployment:
    config: Config
    head: Head | None
    stored_as: str
    model_type: str | None = None
    port: int = 8000
    tiles_file: str | None = None  # beside the config file of our own server

    @property
    def is_minimax_m3(self) -> bool:
        return self.model_type in ("minimax_m3_vl", "minimax_m3_vl_text")

    @property
    def page_size(self) -> int:
        """Of every role. The engines' sparse attention takes a page for one block."""
        return _MINIMAX_M3_BLOCK if self.is_minimax_m3 else self.config.kv.page_size

    @property
    def roles(self) -> list[Role]:
        config = self.config
        engine, own, kv = config.engine, config.context, config.kv
        # No engine captures a size above its batch limit, so the limit stands in for such a size.
        sizes = tuple(sorted({min(size, engine.max_batch) for size in config.graphs.batch_sizes}))
        decoding = config.parallel, engine.max_batch, engine.prefill_chunk, kv.page_size, kv.pages, sizes
        if config.arm.name == "aggregated":
            return [Role("aggregated", self.port, *decoding, engine.prefill_graphs)]
        prefilling = own, own.max_batch, own.prefill_chunk, own.page_size, own.kv_pages, ()
        return [
            Role("context", self.port + 1, *prefilling, engine.prefill_graphs),
            Role("generation", self.port + 2, *decoding, ()),
        ]

    @property
    def looks_up_ngrams(self) -> bool:
        return self.config.draft.name == "ngram" and self.config.draft.tokens > 0

    @property
    def speculates(self) -> bool:
        return bool(self.head) or self.looks_up_ngrams

    @property
    def draft_ranges(self) -> list[tuple[int, int, int]]:
        """The first batch, the last and their draft length, up to the batch limit. Empty for one length."""
        draft = self.config.draft
        if not draft.follows_the_load:
            return []
        *steps, (last, length) = merged(draft.steps)
        steps.append((max(last, self.config.engine.max_batch), length))
        starts = [1, *(end + 1 for end, _ in steps)]
        return [(start, *step) for start, step in zip(starts, steps, strict=False)]

    def with_one_draft_length(self) -> "Deployment":
        """That of the largest batch that the workload can reach."""
        config = self.config
        length = length_at(config.draft.steps, min(config.workload.concurrency, config.engine.max_batch))
        fixed = config.changed({"draft.length": length, "draft.schedule": None})
        return replace(self, config=fixed, head=self.head if length else None)

    @property
    def quantizes_on_load(self) -> str | None:
        """The format, which vLLM and SGLang name as we do."""
        wanted = self.config.model.quantization
        return wanted if wanted in ("fp8", "mxfp8") and self.stored_as == "none" else None

    @property
    def dtype(self) -> str | None:
        """A CPU's float32 is no choice for a GPU."""
        return (
            None
            if (self.config.device, self.config.model.dtype) == ("cpu", "float32")
            else self.config.model.dtype
        )

    @property
    def kv_dtype(self) -> str | None:
        """For vLLM and SGLang, whose `auto` takes an FP8 cache from a checkpoint that declares one."""
        return (
            "fp8_e4m3" if self.config.kv.dtype == "fp8" else "bfloat16" if self.dtype == "bfloat16" else None
        )

    def step_tokens(self, role: Role) -> int:
        """Our chunk counts prompt tokens alone. A budget for a whole step counts the decoding rows too."""
        return role.prefill_chunk + role.max_batch * (1 + self.config.draft.tokens)

    def caveats(self) -> Iterator[str]:
        """What no other engine can express."""
        config = self.config
        if (config.model.quantization, self.stored_as) == ("nvfp4", "none"):
            yield "model.quantization=nvfp4: the engine serves this one as it is. Name an NVFP4 checkpoint."
        if config.model.layers:
            yield f"model.layers={config.model.layers}: the engine serves all layers."
        if config.model.quantization == "fp8":
            yield "The engine runs its own FP8 GEMM, so no gain from tiles carries over."
        elif config.model.quantization != "none" and not config.backend.uses_our_gemm:
            yield (
                "Tiles serve only servetune's GEMM kernel. The engine runs its own, so no gain from tiles "
                "carries over, and its kernel decides whether activations are rounded (gemm.activations). "
                "servetune.ops offers the tuned kernel to PyTorch code, and SERVETUNE_VLLM_GEMM=1 to vLLM."
            )
        elif config.model.quantization == "none" and self.stored_as != "none":
            yield "model.quantization=none: the engine serves this quantised checkpoint without widening it."
        if not self.dtype:
            yield "model.dtype: float32 was the CPU's, so the type is left to the engine."
        if config.kv.dtype not in ("fp8", config.model.dtype):
            yield f"kv.dtype={config.kv.dtype}: the engine keeps KV in the model's type."
        if self.head:
            yield f"draft.kv={config.draft.kv}: the engine places the draft's KV itself."
        if above := [size for size in config.graphs.batch_sizes if size > config.engine.max_batch]:
            yield f"graphs.batch_sizes: {above} lie above engine.max_batch, which is captured in their place."


@dataclass(frozen=True)
class Program:
    """One process. Its command is `start`, then `arguments`, in which {config} is its file's path.

    {folder} and {name} are the two parts of that path.
    """

    role: str
    settings: dict[str, Any] | None
    start: tuple[str, ...]
    arguments: tuple[str, ...]
    gpus: int = 0
    environment: dict[str, str] = field(default_factory=dict)
    flags: dict[str, Any] = field(default_factory=dict)  # those among its arguments that backend.args gave
    secrets: tuple[str, ...] = ()  # the variables that whoever starts it must set
    json_files: dict[str, Any] = field(default_factory=dict)  # by name, those that lie beside its own


@dataclass(frozen=True)
class Export:
    programs: list[Program]
    caveats: list[str]


@dataclass(frozen=True)
class Exporter:
    name: str
    title: str
    package: str
    oldest: Version
    newest: Version
    export: Callable[[Deployment, Version], Export]
    random_weights: tuple[str, ...]  # the flags that make it skip the checkpoint; () if it has none
    variable_prefixes: tuple[str, ...] = ()  # of the environment variables that it reads
    # What it needs to serve the model at all, each with the value that adds nothing to its own defaults.
    stock_settings: Mapping[str, Any] = field(default_factory=dict)
    switch_off: Callable[[str], list[str]] = lambda _: []  # the words for a flag that is false
    takes_json_flags: bool = True  # or else a mapping goes in its file
    is_ours: bool = False  # it takes our config, heads and tiles as they are
    why_no_schedule: Callable[[Deployment, Version], str | None] = lambda *_: None


def release(version: Version) -> tuple[int, ...]:
    """A release candidate has its release's fields."""
    return (*version.release, 0)[:3]


def without_unset(settings: dict[str, Any]) -> dict[str, Any]:
    """Without None and False. A flag takes None for the text "None", and vLLM 0.26 skips a False."""
    return {key: value for key, value in settings.items() if value is not None and value is not False}
