"""What every backend offers: a trial goes in, and a measurement or a failure comes out."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from servetune.tuner.analysis.comparison import config_difference
from servetune.tuner.config.capabilities import Capabilities
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serving import DraftConfig, ModelConfig
from servetune.tuner.trials.failure import Failure
from servetune.tuner.trials.measurement import Environment, Measurement
from servetune.tuner.trials.timings import SizeCost
from servetune.tuner.trials.trial import Checkpoint, Loaded, Progress, Trial


@dataclass(frozen=True)
class BackendRequest:
    """What a job asks for when it opens its backends."""

    config: Config  # provisional, since the device is not known yet
    device: str  # auto, cpu or cuda
    cluster_address: str | None = None  # with its credentials
    shares_work: bool = False  # the job can keep several workers busy


class Backend(ABC):
    capabilities: Capabilities
    environment: Environment
    starts = 0  # of servers, so far

    @abstractmethod
    def load(self, config: Config) -> Loaded:
        """Raises BadInput for whatever would keep this config from running."""

    @abstractmethod
    def measure(
        self, trial: Trial, progress: Progress, give_up_after_s: float = math.inf
    ) -> Measurement | Failure:
        """The trial's `loaded_config` has been loaded."""

    def load_once(self, config: Config) -> Loaded:
        key = config.model_dump_json()
        if key not in self._loaded:
            self._loaded[key] = self.load(config)
        return self._loaded[key]

    def load_alone(self, config: Config) -> Loaded:
        """Without other weights beside it, which would take its memory and count as its own."""
        return self.load_once(config)

    def checkpoint(self, model: ModelConfig) -> Checkpoint:
        """It checks the model's config, and reads no weights."""
        return Checkpoint()

    def head_commit(self, draft: DraftConfig) -> str | None:
        """None unless draft.path is a hub id."""
        return None

    def unload(self) -> None:
        """Frees whatever its loaded configs hold."""
        self._loaded.clear()

    def cannot_vary(self, first: Config, other: Config) -> str | None:
        """Why a change from one config to the other cannot be tried here."""
        fixed = [key for key in config_difference(first, other) if not self.capabilities.can_vary(key)]
        return f"backend={self.environment.backend} cannot vary {fixed[0]}" if fixed else None

    def check_flags(self, config: Config, section: str) -> None:  # noqa: B027
        """Raises BadInput for a name in backend.args that its engine lacks. `section` is its place."""

    def refusal(self, config: Config) -> str | None:
        """Why its engine would not start with this config, if that can be known beforehand."""
        return None

    def graph_tokens(self, config: Config) -> int | None:
        """The tokens in the largest CUDA graph that its engine would capture, if that can be known."""
        return None

    def stop_server(self) -> None:  # noqa: B027
        """Ends the one that it has kept from its last trial."""

    def size_costs(self, trial: Trial, progress: Progress) -> dict[int, SizeCost] | Failure:
        """Of each of the trial's graph sizes. A backend that declares `times_graphs` overrides this."""
        return Failure(f"backend={self.environment.backend} does not time graphs")

    def texts(self, model: ModelConfig, measurement: Measurement) -> Sequence[str | None]:
        return [request.text for request in measurement.requests]

    def lock_gpus(self, config: Config) -> None:  # noqa: B027
        """Waits until no other job uses those that it runs on."""

    def close(self) -> None:  # noqa: B027
        """Ends whatever it has started."""

    @cached_property
    def _loaded(self) -> dict[str, Loaded]:
        return {}
