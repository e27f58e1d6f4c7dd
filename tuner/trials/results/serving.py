"""The results of `measure`, `diagnose` and `compare`."""

from dataclasses import replace
from typing import Any

from servetune.tuner.config.schema import Config
from servetune.tuner.trials.findings import AcceptanceBreakdown, Gain, Gate, Metrics
from servetune.tuner.trials.measurement import GemmUse, KVUse, Steps
from servetune.tuner.trials.results.base import Result, ResultHeader, Stored, optional


class GatedResult(Result):
    provisional: bool  # no recorded reference stands behind its gates


class ServingFields(ResultHeader):
    """The fields that a judge fills in."""

    gates: list[Gate]
    metrics: Metrics
    provisional: bool
    steps: Steps | None
    gemm: GemmUse | None
    kv: KVUse | None
    acceptance: AcceptanceBreakdown | None


class ServingResult(GatedResult):
    """Of a run that ends on one config."""

    steps: Steps | None = optional()
    gemm: GemmUse | None = optional()
    kv: KVUse | None = optional()
    acceptance: AcceptanceBreakdown | None = optional()

    @property
    def served_config(self) -> Config:
        """The one that its metrics describe."""
        return self.config


class Experiment(Stored):
    variable: str
    stage: str
    overrides: list[str]
    drop_gone: bool = False


class FailedExperiment(Experiment):
    failure: str


class MeasuredExperiment(Experiment):
    acceptance_length: float | None
    control_length: float | None
    failed_gates: list[str]


class DiagnoseResult(ServingResult):
    dropped: bool
    conditions: list[str]
    cause: str | None
    remedy: list[str]
    experiments: list[MeasuredExperiment | FailedExperiment]
    untested: dict[str, str]  # by variable, why the backend cannot change it

    @property
    def is_tested(self) -> bool:
        """The config ran enough rounds to be held against its control."""
        suspect = self.experiments[0]
        return isinstance(suspect, MeasuredExperiment) and suspect.control_length is not None

    @property
    def is_sound(self) -> bool:
        return super().is_sound and not self.dropped


class ComparedSide(Stored):
    name: str
    config_difference: dict[str, tuple[Any, Any]]  # the first side's value, and this one's
    metrics: Metrics
    change: dict[str, Gain]
    repeats: list[Metrics]
    steps: Steps | None = optional()
    gemm: GemmUse | None = optional()
    kv: KVUse | None = optional()
    config_file: str | None = optional()  # the name, less .yaml, of the file that runs it

    @property
    def gain(self) -> Gain:
        """In throughput, over the first side."""
        return self.change.get("output_tok_s", Gain(0.0, 0.0, 0.0))


class CompareResult(GatedResult):
    sides: list[ComparedSide]

    def config_of(self, side: ComparedSide) -> Config:
        return self.config.changed({key: value for key, (_, value) in side.config_difference.items()})

    def gates_of(self, side: ComparedSide) -> list[Gate]:
        """Under their own names. A value that was given twice has its gates listed twice, in order."""
        named = ((gate, *gate.name.rpartition(": ")) for gate in self.gates)
        gates = [replace(gate, name=name) for gate, owner, _, name in named if owner == side.name]
        namesakes = [each for each in self.sides if each.name == side.name]
        place = next(index for index, each in enumerate(namesakes) if each is side)
        count = len(gates) // len(namesakes)
        return gates[place * count : (place + 1) * count]

    def side_is_sound(self, side: ComparedSide) -> bool:
        """Nothing speaks against deploying it."""
        return self.config_of(side).fault == "none" and all(gate.passed for gate in self.gates_of(side))

    @property
    def winner(self) -> ComparedSide | None:
        """The side to deploy. A sound first side stays, unless a sound one is shown to be faster."""
        first, *others = self.sides
        ranked = sorted(filter(self.side_is_sound, others), key=lambda side: -side.gain.mean)
        if faster := next((side for side in ranked if side.gain.is_real), None):
            return faster
        return first if self.side_is_sound(first) else next(iter(ranked), None)
