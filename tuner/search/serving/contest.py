"""The decision. A search's winner is partly its luckiest, so only fresh runs count here."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from servetune.tuner.analysis.gain import paired_gain
from servetune.tuner.trials.failure import Failure, RunFailed
from servetune.tuner.trials.findings import Gain
from servetune.tuner.trials.results.tuning import Verdict

Side = TypeVar("Side")
Run = TypeVar("Run")

_RUNOFF_ROUNDS = 2
_MOST_CHALLENGERS = 3


@dataclass(frozen=True)
class HeadToHead(Generic[Side, Run]):
    challenger: Side
    default_runs: Sequence[Run]
    challenger_runs: Sequence[Run]
    gain: Gain


@dataclass(frozen=True)
class Contest(Generic[Side, Run]):
    in_turns: Callable[[Sequence[Side], int, str], Sequence[Sequence[Run] | Failure]]  # sides, rounds, stage
    score: Callable[[Run], float]
    passes: Callable[[Side, Sequence[Run]], bool]  # the limits, on these runs or else on the search's
    finalists: int
    repeats: int
    gain_of: Callable[[Sequence[float], Sequence[float]], Gain] = paired_gain

    def decide(self, default: Side, ranked: Sequence[Side]) -> tuple[Verdict, HeadToHead[Side, Run] | None]:
        """A default that keeps the limits meets one challenger only: each further test could pass by luck."""
        duel, default_passes = None, self.passes(default, ())
        for challenger in self._after_runoff(ranked)[:_MOST_CHALLENGERS]:
            before, after = self.in_turns([default, challenger], self.repeats, "confirm")
            if isinstance(before, Failure):
                raise RunFailed(f"The default config failed: {before.reason}")
            default_passes = self.passes(default, before)
            if isinstance(after, Failure):
                continue
            gain = self.gain_of(list(map(self.score, before)), list(map(self.score, after)))
            duel = HeadToHead(challenger, before, after, gain)
            # Limits come before speed: a default that breaks them loses to any trial that keeps them.
            if self.passes(challenger, after) and (gain.is_real or not default_passes):
                return "improved", duel
            if default_passes:
                break
        return "keep_default" if default_passes else "infeasible", duel

    def _after_runoff(self, ranked: Sequence[Side]) -> list[Side]:
        """The search ran its trials one after another, so drift has a part in their order."""
        finalists, others = ranked[: self.finalists], ranked[self.finalists :]
        if len(finalists) < 2:
            return list(ranked)
        results = [
            ((self.passes(side, runs), statistics.geometric_mean(map(self.score, runs))), side)
            for side, runs in zip(finalists, self.in_turns(finalists, _RUNOFF_ROUNDS, "runoff"), strict=True)
            if not isinstance(runs, Failure)
        ]
        return [side for _, side in sorted(results, key=lambda result: result[0], reverse=True)] + list(
            others
        )
