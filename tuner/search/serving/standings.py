"""A search's trials, and which of them may win. It keeps no request, so that thousands of trials fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from servetune.tuner.analysis.gates import fixed_gates, is_of_all_repeats
from servetune.tuner.analysis.metrics import derive, duration_s
from servetune.tuner.analysis.objectives import values_of
from servetune.tuner.config.sections.search import SearchConfig
from servetune.tuner.jobs.judge import Judged
from servetune.tuner.trials.findings import Gate, Metrics
from servetune.tuner.trials.measurement import Measurement, ServerUse
from servetune.tuner.trials.results.tuning import DEFAULT_TRIAL
from servetune.tuner.trials.settings import Settings
from servetune.tuner.trials.trial import Trial


@dataclass(frozen=True, eq=False)
class Scored:
    name: str
    settings: Settings
    trial: Trial
    metrics: Metrics
    seconds: float
    gates: list[Gate]
    server: ServerUse | None = None

    @property
    def is_accurate(self) -> bool:
        return all(gate.passed for gate in self.gates if gate.is_of_accuracy)


def search_gates(search: SearchConfig, settings: Settings) -> list[Gate]:
    """The limits that a trial keeps or breaks whatever it measures."""
    used = len(set(search.banned_sizes) & set(settings.batch_sizes))
    return [Gate("max_banned_sizes", not used, used, 0)] if search.banned_sizes else []


class Standings:
    def __init__(self, search: SearchConfig, settings: Settings, default: Judged) -> None:
        self._search = search
        self._broken: set[int] = set()
        self._proven: set[int] = set()
        self._unproven: set[int] = set()
        self.scored: list[Scored] = []
        self.default = self.add(DEFAULT_TRIAL, settings, default)

    def add(self, name: str, settings: Settings, judged: Judged) -> Scored:
        self._broken |= judged.broken_sizes
        self._proven |= judged.proven_sizes
        self._unproven |= judged.unproven_sizes
        run, gates = judged.measurement, [*judged.gates, *search_gates(self._search, settings)]
        self.scored.append(
            Scored(name, settings, judged.trial, derive(run), duration_s(run), gates, run.server)
        )
        return self.scored[-1]

    def on_fresh_runs(
        self,
        scored: Scored,
        runs: Sequence[Measurement],
        paired: Sequence[Gate] = (),
        speed: Sequence[Gate] = (),
    ) -> Scored:
        """A fixed limit may have been kept, or broken, by luck. `paired` replaces the search's own tests."""
        if not runs:
            return scored
        metrics, limits = derive(*runs), scored.trial.config.gates
        others = [
            g for g in scored.gates if not (is_of_all_repeats(g) or (paired and g.reference is not None))
        ]
        return replace(
            scored,
            metrics=metrics,
            gates=[*fixed_gates(limits, metrics), *others, *paired, *speed],
            server=runs[0].server,
        )

    @property
    def suspect_sizes(self) -> set[int]:
        """Once one graph size is known to be broken, a size that ran too little to tell is not trusted."""
        return self._broken and self._broken | self._unproven - self._proven

    def feasible(self, scored: Scored) -> bool:
        return all(g.passed for g in scored.gates) and self.suspect_sizes.isdisjoint(
            scored.settings.batch_sizes
        )

    def violation(self, scored: Scored) -> float:
        return 0.0 if self.feasible(scored) else sum(gate.miss for gate in scored.gates) or 1.0

    def values(self, scored: Scored) -> tuple[float, ...]:
        return values_of(self._search.objective, scored.metrics)

    def in_the_space(self, scored: Scored) -> bool:
        """The configured list competes at any length. The engines' lists do so only within the limits."""
        settings, given = scored.settings, self.default.settings
        if "graphs" in self._search.space:  # the user has listed these
            return True
        is_configured = settings.batch_sizes in (given.batch_sizes, settings.configured_sizes)
        return (is_configured and settings.padding == given.padding) or (
            scored.trial.config.decode_graphs <= self._search.max_graphs
            and settings.padding in self._search.paddings
        )

    def comparable(self) -> list[Scored]:
        """Those that may become the best config, which is for the configured load."""
        return [s for s in self.scored if s.settings.keeps_the_load and self.in_the_space(s)]

    def leader(self) -> Scored:
        """The best that is feasible, or else the closest to it."""
        return max(self.comparable(), key=self.rank)

    def rank(self, scored: Scored) -> tuple[bool, float, tuple[float, ...]]:
        """No other knob mends a precision that fails."""
        return scored.is_accurate, -self.violation(scored), self.values(scored)

    def challengers(self) -> list[Scored]:
        feasible = (s for s in self.comparable() if s is not self.default and self.feasible(s))
        return sorted(feasible, key=self.values, reverse=True)
