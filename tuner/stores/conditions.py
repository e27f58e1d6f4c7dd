"""What must stay the same for a study to go on, and what may change at the price of its earlier trials."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from servetune.kernels.gemm.identity import KERNEL_NAMES, kernel_of
from servetune.tuner.base.identity import identity
from servetune.tuner.base.secrets import WORDS_KEYS, concealed
from servetune.tuner.base.text import as_typed, flatten
from servetune.tuner.config.given import GivenConfig
from servetune.tuner.config.schema import Config
from servetune.tuner.config.tree import OPEN_SECTIONS
from servetune.tuner.trials.measurement import MEASUREMENT_VERSION, Environment
from servetune.tuner.trials.trial import Loaded, Trial

# These change how much is measured, or where it goes, but not what a measurement means.
_FREE_TO_CHANGE = (
    *("format", "home", "out", "worker.timeout_s", "gates.record", "search.study", "search.storage"),
    *("search.trials", "search.timeout_s", "search.finalists", "search.confirm_repeats"),
    *("search.live", "backend.client_processes", "gates.max_runs"),
    *("capacity.demand", "capacity.width", "capacity.max_requests", "cost.gpu_hour"),
)
# The measurement's own version stands for the first two, and the prompts for all that transformers decides.
_FREE_VERSIONS = ("servetune", "python", "transformers", *KERNEL_NAMES)
_SERVER_VARIABLES = "the server's environment"
_COMMAND = "the command"


@dataclass(frozen=True)
class Conditions:
    device: str
    versions: dict[str, str]
    settings: dict[str, Any]  # by key
    # These are known once the model is loaded.
    prompts: str | None = None
    own_tiles: str | None = None  # the identity of a table of the user's
    # These are what the study began with, and are not compared.
    knobs: tuple[str, ...] = ()
    measured_with: dict[str, Any] = field(default_factory=dict)
    at_default: frozenset[str] = frozenset()  # of the settings; it is not stored

    @classmethod
    def of(
        cls,
        given: GivenConfig,
        config: Config,
        environment: Environment,
        server_variables: dict[str, str] | None,
        command: str = "tune",
    ) -> "Conditions":
        versions = {name: v for name, v in environment.versions.items() if name not in _FREE_VERSIONS}
        settings = flatten(config.of_a_trial())
        binding = {key: value for key, value in settings.items() if key not in _FREE_TO_CHANGE}
        if server_variables is not None:
            binding[_SERVER_VARIABLES] = server_variables
        binding[_COMMAND] = command
        at_default = (
            given.keys_at_their_default() | {_SERVER_VARIABLES} | ({_COMMAND} if command == "tune" else set())
        )
        return cls(environment.device, versions, binding, at_default=at_default)

    def once_loaded(
        self, default: Trial, loaded: Loaded, environment: Environment, knobs: Iterable[str]
    ) -> "Conditions":
        kernels = _kernels_that_run(default.config, loaded, environment)
        measured_with: dict[str, Any] = {"measurement": MEASUREMENT_VERSION}
        measured_with |= {name: environment.versions[name] for name in kernels}
        if (
            default.config.backend.name != "builtin"
            and default.config.replica_gpus != default.config.processes
        ):
            measured_with["gpu_count"] = default.config.replica_gpus  # earlier releases counted the ranks
        tiles = tuple((shape, tile) for shape, tile in default.tiles if kernel_of(shape) in kernels)
        is_shipped = default.config.gemm.tiles == "shipped"
        if is_shipped and tiles:  # they change with a release, as a kernel does
            measured_with["shipped_tiles"] = identity(tiles)
        own_tiles = None if is_shipped else identity(default.tiles)
        return replace(
            self,
            prompts=loaded.prompts_digest + (f"+{loaded.eval_digest}" if loaded.eval_digest else ""),
            own_tiles=own_tiles,
            knobs=tuple(knobs),
            measured_with=measured_with,
        )

    def changes_since(self, stored: "Conditions") -> list[str]:
        """Each as a part of a sentence. A key that is newer than the study counts as at its default there."""
        pairs: dict[str, tuple[Any, Any]] = {"the device": (stored.device, self.device)}
        removed = {key: "not set" for key in stored.settings if key.startswith(OPEN_SECTIONS)}
        for key, value in (removed | self.settings).items():
            before = stored.settings.get(key, value if key in self.at_default else "its default")
            if key in WORDS_KEYS and before:  # an earlier release stored their secrets
                before = concealed(before, {})
            pairs[key] = before, value
        for name, version in self.versions.items():
            pairs[f"the {name} version"] = stored.versions.get(name, version), version
        if self.prompts is not None:
            pairs["the prompts"] = stored.prompts, self.prompts
            pairs["the tile table"] = stored.own_tiles, self.own_tiles
        return [
            f"{what} was {as_typed(before)} and is now {as_typed(now)}"
            for what, (before, now) in pairs.items()
            if before != now
        ]


def _kernels_that_run(config: Config, loaded: Loaded, environment: Environment) -> list[str]:
    """Experts run on our kernel whichever GEMM backend is chosen."""
    takes_tiles = config.gemm.backend != "native" and not loaded.why_no_triton
    shapes = loaded.weights if environment.gpu else ()
    return sorted({kernel_of(shape) for shape in shapes if takes_tiles or shape.experts})
