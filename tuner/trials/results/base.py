"""What every result holds. The file only ever gains keys, so a field that is added needs a default."""

from datetime import datetime
from typing import Any, Literal, TypedDict

from pydantic import BaseModel, ConfigDict, Field

from servetune.kernels.launch.gpu import Gpu
from servetune.runtime.base.notices import RunWarning
from servetune.tuner.config.schema import Config
from servetune.tuner.trials.findings import Gate, Metrics

RESULT_FORMAT: Literal[1] = 1


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)


def optional() -> Any:
    """A key that the file leaves out when it has no value."""
    return Field(default=None, exclude_if=lambda value: value is None)


def now() -> datetime:
    return datetime.now().astimezone().replace(microsecond=0)


class EnvironmentLabels(Stored):
    """What a reader must know to trust the figures."""

    backend: str
    device_type: str
    device: str
    gpu: Gpu | None
    versions: dict[str, str]
    timings: Literal["measured"]
    weights: Literal["real", "random"]
    fault: str | None = optional()
    caveat: str | None = optional()
    shortlist: str | None = optional()  # the backend that searched, if another one confirmed
    server_variables: dict[str, str] | None = optional()  # of a server that was started


class ResultHeader(TypedDict):
    """The fields that a job fills in, whichever command it runs."""

    format: Literal[1]
    command: str
    config: Config
    environment: EnvironmentLabels
    stored_as: str
    model_type: str | None
    notes: list[str]
    warnings: list[RunWarning]
    mlflow_run_id: str | None
    finished_at: datetime


class Result(Stored):
    format: Literal[1]
    command: str
    config: Config
    environment: EnvironmentLabels
    stored_as: str
    model_type: str | None
    gates: list[Gate] = []
    metrics: Metrics
    notes: list[str]  # with the warnings' texts
    warnings: list[RunWarning] = []
    mlflow_run_id: str | None
    finished_at: datetime | None = None
    config_file: str | None = optional()  # the name, less .yaml, of the file that runs `config` again

    @property
    def failed_gates(self) -> list[str]:
        return [gate.name for gate in self.gates if not gate.passed]

    @property
    def is_sound(self) -> bool:
        """Nothing speaks against deploying its config."""
        return not (self.failed_gates or self.environment.fault)

    @property
    def ran_on_our_runtime(self) -> bool:
        return self.environment.backend == "builtin"

    @property
    def knows_settings(self) -> bool:
        """The config says nothing of how a server that was running already serves."""
        return not self.config.backend.url
