"""Trials that tie with the best. A change that adds nothing should not be among the flags to set."""

from collections.abc import Mapping, Sequence

from servetune.tuner.search.serving.standings import Scored, Standings
from servetune.tuner.trials.settings import Settings

# A trial ties if it gives up neither more than this share of the best score, nor of the best gain.
_SHARE_OF_SCORE, _SHARE_OF_GAIN = 0.005, 0.1


def simplest_first(ranked: Sequence[Scored], standings: Standings, baseline: float = 0) -> list[Scored]:
    """Those with a change that adds nothing fall behind the other feasible ones."""
    scores = {scored.settings: standings.values(scored)[0] for scored in ranked if standings.feasible(scored)}
    idle = with_idle_changes(scores, baseline)
    return sorted(ranked, key=lambda scored: (scored.settings not in scores, scored.settings in idle))


def with_idle_changes(scores: Mapping[Settings, float], baseline: float) -> set[Settings]:
    """Those that tie with the best, while a trial with only some of their changes does too."""
    best = max(scores.values(), default=baseline)
    allowance = min(_SHARE_OF_SCORE * best, _SHARE_OF_GAIN * max(best - baseline, 0))
    tied = {settings: _changes(settings) for settings, score in scores.items() if score >= best - allowance}
    return {settings for settings, changes in tied.items() if any(other < changes for other in tied.values())}


def _changes(settings: Settings) -> set[tuple[str, object]]:
    return {(knob.name, value) for knob, value in settings.items() if not knob.is_default(value)}
