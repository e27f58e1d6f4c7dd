"""What a backend can do. Callers ask this, and never what kind of backend they have."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any


@dataclass(frozen=True)
class Capabilities:
    varies: tuple[str, ...]  # patterns, such as "kv.*", of the keys that may change from trial to trial
    varies_live: tuple[str, ...] = ()  # those that change without a restart
    serves_the_config: bool = True  # or else it keeps settings of its own, which we cannot see
    counts_drafts: bool = False
    times_graphs: bool = False  # it counts decode steps by batch, and can time each graph size
    measures_memory: bool = False
    gives_logits: bool = False
    runs_our_runtime: bool = (
        False  # in a worker: with tile searches, benchmarks, training, faults and Ray workers
    )
    takes_our_config: bool = False  # every serving key and tile holds as it is, over HTTP or not
    compiles_while_serving: bool = False  # when a batch of some size first comes, even on a CPU
    needs_url: bool = False
    starts_servers: bool = False
    shortlisted_on: str | None = None  # the backend that `tune` can search on, before this one confirms
    unused_keys: Mapping[str, str] = field(default_factory=dict)  # each with the reason that it has no effect
    auto_values: Mapping[str, Any] = field(default_factory=dict)  # where they differ from the usual ones

    def can_vary(self, key: str) -> bool:
        return any(fnmatchcase(key, pattern) for pattern in self.varies)

    def restarts_for(self, key: str) -> bool:
        return not any(fnmatchcase(key, pattern) for pattern in self.varies_live)


@dataclass(frozen=True)
class Offered:
    """The names that a config may choose among. The layers that own them say which there are."""

    backends: Mapping[str, Callable[[bool], Capabilities]]  # each takes whether backend.url is set
    export_targets: Collection[str]
