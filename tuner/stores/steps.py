"""The steps of a study. Each is measured once, and is then found again by its values."""

from collections.abc import Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from servetune.tuner.base.identity import identity
from servetune.tuner.trials.failure import Failure
from servetune.tuner.trials.measurement import Measurement
from servetune.tuner.trials.trial import Trial


@dataclass(frozen=True)
class StudyStep:
    kind: str  # default, control, tiles, sizes, trial, rate, pass, or a stage of the contest
    trials: tuple[Trial, ...] = ()  # several, if they run in turns
    turn: tuple[float, ...] = ()  # then the repeat, and which of them runs; or the numbers of an offer

    def key(self, default: Trial, measured_with: Mapping[str, Any]) -> str:
        """A trial counts by how it differs from the study's default, which the study's conditions fix."""
        differences = [
            {
                "config": {
                    key: value for key, (_, value) in default.config.differences(trial.config).items()
                },
                "tiles": sorted(set(trial.tiles) - set(default.tiles), key=itemgetter(0)),
            }
            for trial in self.trials
        ]
        return f"{self.kind}/{identity([differences, self.turn, measured_with])}"


@dataclass(frozen=True)
class StoredTrial:
    settings: dict[str, Any]  # as `Settings.plain` gives them
    outcome: Measurement | Failure
    tuned_shapes: int | None = None  # format 1 did not keep it
