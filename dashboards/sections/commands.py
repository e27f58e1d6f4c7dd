"""The commands that a report offers. Each runs as it stands, from any folder."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from servetune.dashboards.base.page import Step
from servetune.dashboards.sections.gates import metric_of
from servetune.tuner.config.schema import Config
from servetune.tuner.trials.findings import Gate
from servetune.tuner.trials.results.base import Result

_MASK = "***"  # stands in a stored URL where its credentials were
_SPEED_AND_SIZE = ("ttft", "tpot", "memory", "graph_memory", "capture")


def command(*words: str) -> str:
    return shlex.join(["servetune", *words])


def settings(config: Config, *keys: str) -> list[str]:
    """As overrides, without those that are not set."""
    return [f"{key}={config.value_of(key)}" for key in keys if config.value_of(key) is not None]


def is_masked(overrides: Sequence[str]) -> bool:
    return any(_MASK in override for override in overrides)


@dataclass(frozen=True)
class SavedConfig:
    """A config file in a run's folder. Earlier releases saved only best.yaml and a front's points."""

    folder: Path
    name: str | None
    config: Config

    def step(self, label: str, verb: str, *overrides: str, with_fault: bool = True) -> list[Step]:
        """The file leaves out the fault and the cluster, so the command names them."""
        if not self.name:
            return []
        fault = settings(self.config, "fault") if with_fault and self.config.fault != "none" else []
        cluster = settings(self.config, "cluster.address", "cluster.workers", "cluster.device")
        words = *verb.split(), *self._file, *fault, *([] if is_masked(cluster) else cluster), *overrides
        return [Step(label, command(*words))]

    def serve_step(self, label: str = "Serve it") -> list[Step]:
        """For what our own runtime has served, in a worker or over HTTP, with real weights."""
        config = self.config
        is_ours = config.backend.name in ("builtin", "servetune") and not config.backend.url
        is_fit = self.name and config.fault == "none" and not config.model.random_weights
        return [Step(label, command("serve", *self._file))] if is_ours and is_fit else []

    @property
    def _file(self) -> tuple[str, ...]:
        return "--config-dir", str(self.folder), "--config-name", str(self.name)


def export_step(result: Result, folder: Path, config: Config, label: str, *overrides: str) -> list[Step]:
    if config.fault != "none" or not result.knows_settings:
        return []
    target = "vllm" if config.backend.name == "builtin" else config.backend.name
    return [Step(label, command("export", f"export.from={folder}", f"export.target={target}", *overrides))]


def is_of_acceptance(gate: Gate) -> bool:
    return metric_of(gate.name).startswith(("acceptance", "draft_length"))


def steps_after_failing(failed: Sequence[Gate], saved: SavedConfig) -> list[Step]:
    """What finds the cause of these gates, or a way round it."""
    config, steps = saved.config, []
    if any(is_of_acceptance(gate) and gate.value for gate in failed):
        steps += saved.step("Find the cause", "diagnose")
    series = settings(config, "tracking.series", "home", "search.storage")
    if config.tracking.series and not is_masked(series):
        steps.append(Step("See what changed, and when", command("trend", *series)))
    if any(metric_of(gate.name).startswith(_SPEED_AND_SIZE) for gate in failed):
        if not config.backend.url:
            steps += saved.step("Search for settings that keep the limits", "tune")
        if config.workload.is_closed_loop and config.workload.concurrency > 1:
            fewer = f"workload.concurrency={config.workload.concurrency // 2}"
            steps += saved.step("Measure it with half the clients", "measure", fewer)
    return steps


def advice_after_failing(failed: Sequence[Gate]) -> list[str]:
    """For the gates that no command looks into."""
    metrics = {metric_of(gate.name) for gate in failed}
    advice = []
    if "failed_requests" in metrics:
        advice.append("The outputs.jsonl of a measure run gives the cause of each failed request.")
    if any(metric.endswith(("accuracy", "agreement")) for metric in metrics):
        advice.append("For a loss of accuracy, look first at model.quantization and kv.dtype.")
    return advice
