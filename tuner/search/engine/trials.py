"""The order of an engine's trials. A start takes minutes and a live trial seconds, so starts are used up."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, filterfalse
from typing import Any

from servetune.tuner.search.engine.gemm import OurGemm
from servetune.tuner.search.engine.graph_limit import with_its_servers_graphs
from servetune.tuner.search.engine.knobs import THRESHOLD_KNOB, has_an_idle_threshold
from servetune.tuner.search.engine.starts import Starts
from servetune.tuner.search.engine.ties import simplest_first
from servetune.tuner.search.serving.speculation import DRAFT, one_change
from servetune.tuner.search.serving.standings import Scored
from servetune.tuner.search.serving.trials import ServingSearch
from servetune.tuner.trials.failure import Failure
from servetune.tuner.trials.settings import Settings, StudyKnob
from servetune.tuner.trials.trial import SharedServer, Trial

_FIRST_STARTS_SHARE = 0.6  # of the trials, if other starts are to follow
_WORTH_A_RESTART = 0.85  # the running server's best, as a share of the leader's
_MOST_REFUSALS = 200


class EngineSearch(ServingSearch):
    def __init__(self, *arguments: Any, starts: Starts, gemm: OurGemm) -> None:
        super().__init__(*arguments)
        self._starts, self._gemm = starts, gemm
        self._failed_starts: list[dict[str, Any]] = []  # each holds values that do not start together

    def last_server(self) -> SharedServer:
        return self._starts.server_for(next(reversed(self.outcomes), self._default))

    def _candidates(self) -> Iterator[tuple[str, Settings]]:
        job, plan = (
            self._job,
            chain(self._on_the_baselines_server(), self._other_starts(), self._around_the_best()),
        )
        while len(self.outcomes) < job.config.search.trials and job.budget_spent() < 1:
            settings = next((each for each in map(self.setups.resolved, plan) if self._is_open(each)), None)
            if settings is None or len(self.refused) >= _MOST_REFUSALS:
                return
            self._opened_study.tried.add(settings)
            if refusal := self.setups.refusal(settings) or job.backend.refusal(
                settings.applied_to(job.config)
            ):
                self._leave_out(settings, refusal)
            else:
                server = self._starts.server_for(settings)
                settings = with_its_servers_graphs(settings, job.config, server, job.backend)
                yield f"trial {len(self.outcomes)}", settings

    def _on_the_baselines_server(self) -> Iterator[Settings]:
        trials = self._job.config.search.trials
        starts = {
            knob.name: len(self._space.first_values(knob.name))
            for knob in self._starts.restarting
            if knob not in self.setups.knobs
        }
        later = sum(starts.values()) + len(self.setups.all[1:])
        # Trying another draft is no reason to leave live values untried.
        share = _FIRST_STARTS_SHARE if later > starts.get(DRAFT, 0) else 1
        most = min(math.ceil(share * trials), trials - later)
        for settings in self._live_changes(self._default):
            if len(self.outcomes) >= most:
                return
            if self._starts.fits_the_baselines_server(settings):
                yield settings

    def _other_starts(self) -> Iterator[Settings]:
        yield from self.setups.all
        for knob in (knob for knob in self._starts.restarting if knob not in self.setups.knobs):
            for value in self._space.first_values(knob.name):
                if not any(tried[knob.name] == value for tried in self.outcomes):
                    yield self._best_with(one_change(knob.name, value), self._ranked(), self._default)

    def _around_the_best(self) -> Iterator[Settings]:
        """On the server that runs, unless it is far behind. Then anywhere."""
        leader = self._standings.leader()
        here = next(iter(self._ranked(self._starts.group_of(next(reversed(self.outcomes))))), None)
        is_close = (
            here and self._standings.values(here)[0] >= _WORTH_A_RESTART * self._standings.values(leader)[0]
        )
        group = self._starts.group_of((here if here and is_close else leader).settings)
        yield from (
            sorted(self._live_changes(group), key=self._needs_a_start)
            if group == self._default
            else self._live_changes(group)
        )
        yield from self._sampled(
            {knob.name: group[knob.name] for knob in self._starts.restarting}, self._runs_here
        )
        yield from self._sampled({}, lambda _: True)

    def _live_changes(self, group: Settings) -> Iterator[Settings]:
        """One knob at a time."""
        for knob in self._starts.live:
            for value in (*self._space.first_values(knob.name), knob.default):
                yield self._best_with({knob.name: value}, self._ranked(group), group)

    def _best_with(self, change: dict[str, Any], ranked: list[Scored], otherwise: Settings) -> Settings:
        """The best trial so far to which this change makes a difference, with that change."""
        # Building on a change that only noise has favoured would carry it into every later trial.
        changed = (scored.settings.with_values(change) for scored in simplest_first(ranked, self._standings))
        return next(filterfalse(self._is_redundant, changed), otherwise.with_values(change))

    def _sampled(self, pinned: dict[str, Any], allows: Callable[[Settings], bool]) -> Iterator[Settings]:
        def is_wanted(settings: Settings) -> bool:
            return self._is_open(settings) and allows(settings)

        while settings := self._space.nearest_wanted(self._opened_study.sample(), is_wanted, pinned):
            yield settings

    def _runs_here(self, settings: Settings) -> bool:
        return not self._needs_a_start(settings)

    def _needs_a_start(self, settings: Settings) -> bool:
        last = next(reversed(self.outcomes))
        fits = self._starts.fits_the_baselines_server
        return self._starts.group_of(settings) != self._starts.group_of(last) or fits(settings) != fits(last)

    def _ranked(self, group: Settings | None = None) -> list[Scored]:
        """From the best, of one start's group or else of all."""
        trials = self._standings.comparable()
        members = (s for s in trials if group is None or self._starts.group_of(s.settings) == group)
        return sorted(members, key=self._standings.rank, reverse=True)

    def _is_redundant(self, settings: Settings) -> bool:
        """Values that the user has listed are tried all the same."""
        return THRESHOLD_KNOB not in self._given and has_an_idle_threshold(settings)

    def _is_open(self, settings: Settings) -> bool:
        fails_to_start = any(
            all(settings[name] == value for name, value in values.items()) for values in self._failed_starts
        )
        is_refused = self.setups.of(settings) in self.refused
        is_inaccurate = self.setups.has_failed_precision(settings, self._standings.scored)
        is_ruled_out = fails_to_start or is_refused or is_inaccurate or self._is_redundant(settings)
        return not (settings in self._opened_study.tried or is_ruled_out)

    def _tell(self, settings: Settings, outcome: Scored | Failure) -> Scored | Failure:
        if isinstance(outcome, Failure) and outcome.of_a_start:
            self._learn_from_a_failed_start(settings)
        return super()._tell(settings, outcome)

    def _learn_from_a_failed_start(self, settings: Settings) -> None:
        """The blame falls on what sets it apart from the nearest trial that did start."""
        starts = self._starts
        if starts.may_raise_limits and self._has_raised_limits(settings):
            starts.may_raise_limits = False
            return
        knobs: list[StudyKnob] = list(settings.knobs if not starts.may_raise_limits else starts.restarting)
        differences = (
            {
                knob.name: settings[knob.name]
                for knob in knobs
                if settings[knob.name] != scored.settings[knob.name]
            }
            for scored in self._standings.scored
        )
        if blamed := min(differences, key=len):
            self._failed_starts.append(blamed)

    def _has_raised_limits(self, settings: Settings) -> bool:
        started_as = self._starts.server_for(settings).config
        own = (each.applied_to(self._job.config) for each in (settings, self._starts.group_of(settings)))
        return started_as not in own

    def _trial(self, settings: Settings) -> Trial:
        """Every trial has the baseline's prompts, and its server loads its own weights."""
        return Trial(self._gemm.with_tiles(settings.applied_to(self._job.config)), base=self._job.config)

    def _to_run(self, settings: Settings) -> Trial:
        return self.on_its_shared_server(settings)

    def on_its_shared_server(self, settings: Settings) -> Trial:
        trial, server = self._trial(settings), self._starts.server_for(settings)
        self._gemm.tune_tiles_for(trial.config)
        if server.limits and self._job.backend.refusal(server.config):
            server = SharedServer(settings.applied_to(self._job.config))
        return replace(trial, server=replace(server, config=self._gemm.with_tiles(server.config)))
