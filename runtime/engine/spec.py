"""All that it takes to start an engine, as plain values. No torch here.

spec = EngineSpec(ModelSpec("/models/mine"), EngineSettings(context=512))
engine = build_engine(spec)
"""

from dataclasses import dataclass
from typing import Literal

from servetune.kernels.gemm.tiles import GemmBackend, Tiles
from servetune.kernels.shapes.gemm import Activations, Quantization
from servetune.runtime.drafts.table import DraftSpec
from servetune.runtime.scheduling.draft_schedule import DecodeShape, DraftSchedule, decode_shapes, length_at
from servetune.runtime.scheduling.pages import pages_for
from servetune.runtime.scheduling.scheduler import reach

KVDtype = Literal["bfloat16", "float32", "fp8"]


@dataclass(frozen=True)
class ModelSpec:
    """Engines that agree in this can share their weights."""

    path: str  # a hub id or a folder
    device: Literal["cpu", "cuda"] = "cpu"
    dtype: Literal["bfloat16", "float32"] = "float32"
    quantization: Quantization = "none"
    random_weights: bool = False
    layers: int | None = None  # only the first so many
    seed: int = 0  # of random weights
    revision: str | None = None  # of a hub id


@dataclass(frozen=True)
class KVSpec:
    dtype: KVDtype | None = None  # by default, the model's
    page_size: int = 16
    pages: int | None = None  # by default, what a full batch can use, within `memory_fraction`
    memory_fraction: float = 0.9
    unified: bool = False  # the draft's KV lies inside the target's pages
    cache_tokens: int | None = 0  # room for prefixes in the default pool; None is all that it may take
    pages_key: str = "kv.pages"  # what a message calls `pages`


@dataclass(frozen=True)
class GemmSpec:
    backend: GemmBackend = "auto"
    activations: Activations = "bf16"
    tiles: Tiles = ()


@dataclass(frozen=True)
class EngineSettings:
    context: int  # the longest request, prompt and output together
    max_batch: int = 64
    prefill_chunk: int = 2048
    graph_sizes: tuple[int, ...] = ()
    padding: bool = True
    samples: bool = True  # or else every request takes the argmax, which spares each step the sampler
    draft_length: int = 0  # the most, under a schedule
    prefill_graphs: tuple[int, ...] = ()  # token counts
    prefix_cache: bool = False
    draft_schedule: DraftSchedule = ()

    @property
    def lengths_by_batch(self) -> DraftSchedule:
        return self.draft_schedule or ((self.max_batch, self.draft_length),)

    @property
    def decode_shapes(self) -> list[DecodeShape]:
        return decode_shapes(self.lengths_by_batch, self.graph_sizes, self.padding, self.max_batch)

    def drafts_at(self, batch: int) -> int:
        return length_at(self.lengths_by_batch, min(batch, self.max_batch))


@dataclass(frozen=True)
class EngineSpec:
    model: ModelSpec
    settings: EngineSettings
    draft: DraftSpec | None = None  # it goes with settings.draft_length
    kv: KVSpec = KVSpec()
    gemm: GemmSpec = GemmSpec()

    @property
    def kv_dtype(self) -> KVDtype:
        return self.kv.dtype or self.model.dtype

    @property
    def pages_per_request(self) -> int:
        return pages_for(reach(self.settings.context, self.settings.draft_length), self.kv.page_size)
