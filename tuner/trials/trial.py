"""What a search asks of a backend."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from servetune.kernels.gemm.tiles import Tiles
from servetune.kernels.shapes.gemm import Shape
from servetune.runtime.base.notices import Notice
from servetune.tuner.config.schema import Config
from servetune.tuner.traffic.offers import Offer

Progress = Callable[[float], object]  # takes the fraction done
Gemms = tuple[tuple[Shape, int], ...]  # those that take a tile, at M=1, with their counts in one step


@dataclass(frozen=True)
class SharedServer:
    """A server that stays up after a trial, and serves the next that names the same."""

    config: Config  # that it is started with
    limits: Mapping[str, int] | None = None  # to set before the trial; with None it gets no route for that
    start: int = 0  # another number asks for a fresh start

    def is_same_start(self, other: "SharedServer") -> bool:
        return (self.config, self.limits is None, self.start) == (
            other.config,
            other.limits is None,
            other.start,
        )


@dataclass(frozen=True)
class Trial:
    config: Config
    tiles: Tiles = ()
    base: Config | None = None  # whose weights and prompts it keeps, if not its own config's
    server: SharedServer | None = None  # or else a server is started for this trial alone
    offer: Offer | None = None  # in place of the workload's own arrivals
    # These two are for a search for capacity.
    repeat: int = 0  # trials with the same one meet the same arrivals
    rate_to_beat: float | None = None  # a trial that is clearly below it is pruned

    @property
    def loaded_config(self) -> Config:
        return self.base or self.config

    @property
    def clients(self) -> int:
        return self.offer.clients if self.offer else self.config.workload.concurrency

    @property
    def is_only_timed(self) -> bool:
        """It tries a rate, and so needs no probes."""
        return bool(self.offer and not self.offer.is_the_workload)

    @property
    def most_misses(self) -> float:
        return self.offer.most_misses if self.offer else math.inf


@dataclass(frozen=True)
class Checkpoint:
    """What a model's config files say."""

    stored_as: str = "none"  # such as mxfp8, or awq for one that only other engines read
    model_type: str | None = None  # as in its config.json
    commit: str | None = None  # of a hub id


@dataclass(frozen=True)
class Loaded:
    """A backend's model, and what can be tuned on it."""

    gemms: Gemms = ()
    why_no_triton: str | None = None  # why tiles cannot run
    prompts_digest: str = ""
    stored_as: str = "none"
    model_type: str | None = None  # as in its config.json
    notes: tuple[Notice, ...] = ()  # on its workload, and on what it cannot do
    eval_digest: str | None = None

    @property
    def weights(self) -> set[Shape]:
        return {shape for shape, _ in self.gemms}
