"""A run's speed against a reference's, judged with the noise between the runs of both."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy  # its submodules take seconds, and so load only when they are used

from servetune.runtime.base.errors import BadInput
from servetune.tuner.analysis.metrics import derive
from servetune.tuner.base.fields import Frozen
from servetune.tuner.base.text import as_typed
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.limits import GatesConfig
from servetune.tuner.trials.findings import Gate, Metrics, SpeedChange
from servetune.tuner.trials.measurement import Measurement

# By key: the metrics, and the sign of a change for the worse.
_GATED = {
    "max_throughput_drop": (("output_tok_s",), -1),
    "max_latency_rise": (("ttft_ms_p50", "tpot_ms_p50"), 1),
}
_FEWEST_RECORDED_RUNS = 3
_OF_A_LIMIT = 0.25  # the standard error at which a reference is precise enough
_ASSUMED_NOISE = 0.05  # between runs, while there is only one on each side
_THREADS = re.compile(r", \d+ threads")  # in a CPU's name, which only our own runtime knows


class ReferenceSpeed(Frozen):
    load: dict[str, Any]
    device: str | None  # not known of a server at a URL
    runs: tuple[Metrics, ...]

    @classmethod
    def of(cls, config: Config, runs: Sequence[Measurement]) -> "ReferenceSpeed":
        device = None if config.backend.url else runs[0].environment.device
        return cls(load=load_of(config), device=device, runs=tuple(map(speed_of, runs)))

    def check_comparable(self, config: Config, device: str) -> None:
        if self.device and not config.backend.url and _are_other_devices(self.device, device):
            raise BadInput(
                f"gates.reference was measured on {self.device}, and this run is on {device}. "
                "Record a reference on this device, or set the speed gates to null."
            )
        for key, value in load_of(config).items():
            if value != self.load.get(key):
                raise BadInput(
                    f"gates.reference was timed with {key}={as_typed(self.load.get(key))}, and this run has "
                    f"{as_typed(value)}. Match it, or measure a new reference."
                )


def load_of(config: Config) -> dict[str, Any]:
    """What two runs must share for their speeds to be comparable, beside their prompts."""
    workload = config.workload
    is_random = workload.rate and not workload.replay
    return {
        "workload.replay": workload.replay,
        "workload.rate": workload.rate,
        "workload.concurrency": min(workload.concurrency, workload.requests),
        "workload.think_time_s": workload.think_time_s,
        **({"workload.burstiness": workload.burstiness, "seed": config.seed} if is_random else {}),
    }


def speed_of(run: Measurement) -> Metrics:
    metrics = derive(run)
    return {name: metrics[name] for names, _ in _GATED.values() for name in names}


def speed_gates(config: GatesConfig, runs: Sequence[Metrics], reference: Sequence[Metrics]) -> list[Gate]:
    """A figure that the reference lacks, such as the TPOT of single tokens, has no gate."""
    return [
        _gate(name, metric, sign, limit, _logs(runs, metric), theirs, len(runs))
        for name, metric, sign, limit in _gated(config)
        if (theirs := _logs(reference, metric)) is not None
    ]


def needs_another_run(
    config: GatesConfig, runs: Sequence[Metrics], reference: Sequence[Metrics] | None
) -> bool:
    gates = speed_gates(config, runs, reference) if reference else []
    if len(runs) >= config.max_runs or any(gate.conclusive and not gate.passed for gate in gates):
        return False
    is_open = not all(gate.conclusive for gate in gates)
    return is_open or bool(config.record and not _are_enough_to_record(config, runs))


def _are_enough_to_record(config: GatesConfig, runs: Sequence[Metrics]) -> bool:
    return len(runs) >= _FEWEST_RECORDED_RUNS and all(
        logs.std(ddof=1) / math.sqrt(len(logs)) <= _OF_A_LIMIT * limit
        for _, metric, _, limit in _gated(config)
        if (logs := _logs(runs, metric)) is not None
    )


def _gated(config: GatesConfig) -> Iterator[tuple[str, str, int, float]]:
    for key, limit in config.speed_limits.items():
        metrics, sign = _GATED[key]
        yield from (
            (f"{key}/{metric}" if len(metrics) > 1 else key, metric, sign, limit) for metric in metrics
        )


def _logs(runs: Sequence[Metrics], metric: str) -> np.ndarray | None:
    values = [run.get(metric) or 0 for run in runs]
    return np.log(values) if min(values) > 0 else None


def _gate(
    name: str, metric: str, sign: int, limit: float, ours: np.ndarray | None, theirs: np.ndarray, runs: int
) -> Gate:
    """It fails if the change is beyond the limit, and its interval rules out that there is none."""
    reference = math.exp(theirs.mean())
    if ours is None:
        return Gate(
            name, False, None, limit, speed=SpeedChange(metric, None, reference, runs, len(theirs), None)
        )
    margin, ratio = _margin(ours, theirs), ours.mean() - theirs.mean()
    low, worse, high = sorted(sign * math.expm1(ratio + offset) for offset in (-margin, 0, margin))
    speed = SpeedChange(metric, math.exp(ours.mean()), reference, runs, len(theirs), (low, high))
    return Gate(
        name, worse <= limit or low <= 0, worse, limit, conclusive=not low <= limit < high, speed=speed
    )


def _margin(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Half of Student's 95% interval for a difference of means, with their variances pooled."""
    freedom = len(ours) + len(theirs) - 2
    squares = len(ours) * ours.var() + len(theirs) * theirs.var()
    spread = (
        scipy.special.stdtrit(freedom, 0.975) * math.sqrt(squares / freedom)
        if freedom
        else 2 * _ASSUMED_NOISE
    )
    return min(float(spread * math.sqrt(1 / len(ours) + 1 / len(theirs))), 10)


def _are_other_devices(one: str, other: str) -> bool:
    if _THREADS.search(one) and _THREADS.search(other):
        return one != other
    return _THREADS.sub("", one) != _THREADS.sub("", other)
