"""The whole config, with no `auto` left in it.

conf/base.yaml gives every key its default. That of a new key must behave as earlier releases did, since
their results and studies are read as having it.
"""

import copy
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import Field

from servetune.runtime.parallel.layout import Layout
from servetune.runtime.scheduling.draft_schedule import decode_shapes
from servetune.tuner.base.fields import AbsolutePath, Frozen, whole
from servetune.tuner.base.text import flatten
from servetune.tuner.config.bench_cases import Case
from servetune.tuner.config.sections.backend import BackendConfig
from servetune.tuner.config.sections.capacity import CapacityConfig, CostConfig
from servetune.tuner.config.sections.commands import (
    BenchConfig,
    CompareConfig,
    DiagnoseConfig,
    ExportConfig,
    KVSizeConfig,
    ReportConfig,
    TrainConfig,
)
from servetune.tuner.config.sections.limits import GatesConfig, GoodputConfig, ProbesConfig
from servetune.tuner.config.sections.search import SearchConfig
from servetune.tuner.config.sections.serve import ServeConfig
from servetune.tuner.config.sections.services import ClusterConfig, TrackingConfig, UiConfig, WorkerConfig
from servetune.tuner.config.sections.serving import (
    ArmConfig,
    ContextConfig,
    DraftConfig,
    EngineConfig,
    GemmConfig,
    GraphsConfig,
    KVConfig,
    ModelConfig,
    ParallelConfig,
)
from servetune.tuner.config.tree import ENGINE_SECTIONS, Tree
from servetune.tuner.traffic.settings import MAX_REQUESTS, WorkloadConfig

# The sections of other commands, and of where things run and go.
UNMEASURED = (
    *("tracking", "cluster", "compare", "diagnose", "train"),
    *("kv_size", "serve", "ui", "bench", "export", "report"),
)
_AS_IN_FORMAT_1 = {
    "backend.base": "export",
    "search.where": "shortlist",
    "workload.row_sampling": False,
    "kv.prefix_cache": False,
}


class RolePlacement(NamedTuple):
    """Where one role's ranks run."""

    section: str  # of the config
    layout: Layout
    gpus: range  # among the visible ones


class Config(Frozen):
    format: Literal[1, 2] = Field(description="1 or 2; a higher format needs a newer servetune")
    home: AbsolutePath = Field(description="the path of a folder")
    out: AbsolutePath = Field(description="the path of a folder, or null")
    device: Literal["cpu", "cuda"]
    seed: int = whole(0, 2**32 - 1)
    fault: Literal["none", "drop_draft_kv", "small_graph_draft_kv", "stale_draft_page", "paused_draft_kv"]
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
    capacity: CapacityConfig
    cost: CostConfig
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
    serve: ServeConfig
    ui: UiConfig
    bench: BenchConfig
    export: ExportConfig
    report: ReportConfig

    @property
    def kernel_cache(self) -> Path:
        return self.home / "cache" / "triton"

    @property
    def placements(self) -> list[RolePlacement]:
        """Of the role that decodes, and then of the context role, if there is one."""
        first = self.context.gpu if self.device == "cuda" else 0
        context = RolePlacement("context", self.context.layout, range(first, first + self.context.tp))
        decoding = RolePlacement("parallel", self.parallel.layout, range(self.parallel.tp))
        return [decoding, context] if self.arm.name == "disaggregated" else [decoding]

    @property
    def gpus(self) -> set[int]:
        return {gpu for role in self.placements for gpu in role.gpus}

    @property
    def processes(self) -> int:
        return sum(role.layout.tp for role in self.placements)

    @property
    def replica_gpus(self) -> int:
        """Our own roles may share a GPU, and those of other engines cannot."""
        if self.backend.url and self.cost.gpus > 1:
            return self.cost.gpus
        if self.backend.name in ("builtin", "servetune"):
            return len(self.gpus)
        return self.backend.gpus_with(self.processes)

    @property
    def seeks_capacity(self) -> bool:
        return self.search.objective == "capacity"

    @property
    def most_in_flight(self) -> int:
        """In a search. One for capacity opens the loop, and sends the workload many times over."""
        workload = self.workload
        is_capped = not workload.is_closed_loop and workload.concurrency < workload.requests
        is_open = self.seeks_capacity and not is_capped
        return MAX_REQUESTS if is_open else min(workload.concurrency, workload.requests)

    @property
    def decode_graphs(self) -> int:
        """A size takes several if its batches differ in their draft length."""
        graphs = self.graphs
        return len(decode_shapes(self.draft.steps, graphs.batch_sizes, graphs.padding, self.engine.max_batch))

    @property
    def bench_cases(self) -> dict[str, Case]:
        return self.bench.cases((self.workload.temperature, self.workload.top_p))

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def of_a_trial(self) -> dict[str, Any]:
        """Without the sections that have no part in a measurement."""
        return self.model_dump(mode="json", exclude=set(UNMEASURED))

    def value_of(self, key: str) -> Any:
        """None for a flag or variable of the engine that is not set."""
        if key.startswith(ENGINE_SECTIONS):
            return Tree({"backend": dict(self.backend)}).get(key)
        return attrgetter(key)(self)

    def differences(self, other: "Config") -> dict[str, tuple[Any, Any]]:
        """This one's value and the other's, for each key of a trial on which they disagree."""
        ours, theirs = flatten(self.of_a_trial()), flatten(other.of_a_trial())
        pairs = {key: (ours.get(key), theirs.get(key)) for key in ours | theirs}
        return {key: (our, their) for key, (our, their) in pairs.items() if our != their}

    def filling_in(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """A stored config, with this one's values for the keys that are newer than it."""
        defaults = self.changed(_AS_IN_FORMAT_1).plain()
        filled = defaults | dict(stored)
        for name, section in defaults.items():
            if isinstance(section, dict) and isinstance(filled[name], dict):
                filled[name] = section | filled[name]
        return filled

    def changed(self, changes: Mapping[str, Any]) -> "Config":
        """A copy with other values for keys such as "draft.length"."""
        tree = Tree(self.plain())
        for key, value in changes.items():
            tree.set(key, copy.deepcopy(value))
        return Config.model_validate(tree.values)
