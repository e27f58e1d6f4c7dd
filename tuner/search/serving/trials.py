"""The joint search over serving knobs, each trial of which serves the whole workload."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

from pydantic import TypeAdapter

from servetune.tuner.analysis.objectives import OBJECTIVES
from servetune.tuner.backends.base import Progress
from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.base.console import progress_bar, say
from servetune.tuner.jobs.job import Job, succeeded
from servetune.tuner.jobs.judge import Judge
from servetune.tuner.search.sampling.study import Study
from servetune.tuner.search.serving.graph_solver import Costs
from servetune.tuner.search.serving.space import Knobs, ServingSpace, Traffic
from servetune.tuner.search.serving.standings import Scored, Standings
from servetune.tuner.stores.studies import Ledger
from servetune.tuner.traffic.workloads import digest
from servetune.tuner.trials.trial import Failure, Measurement, SizeCost, Tiles, Trial

# A trial that has taken this many times as long as the leader, and still has requests to send, cannot win.
_PATIENCE = 1.2


@dataclass(frozen=True)
class _Tried:
    knobs: Knobs
    outcome: Measurement | Failure


_TRIED, _COSTS = TypeAdapter(_Tried), TypeAdapter(dict[int, SizeCost])


def measure_size_costs(job: Job[BuiltinBackend], knobs: Knobs, tiles: Tiles) -> Costs:
    knobs = replace(knobs, padding=True, max_batch=max(knobs.max_batch, *job.config.search.max_batches, 1))
    trial = Trial(knobs.applied_to(job.config), tiles)

    def measure(keep: Callable[[object], None]) -> dict[int, SizeCost] | Failure:
        drafts = f", draft length {knobs.draft_length}" * bool(knobs.draft_length)
        with progress_bar(f"Step cost at {len(knobs.batch_sizes)} sizes{drafts}") as progress:
            keep(costs := job.pool.on_one(lambda backend: backend.size_costs(trial, progress)))
        return costs

    return succeeded(
        job.once(f"sizes/{digest(f'{knobs} {tiles}')}", _COSTS, measure), "Timing the graph sizes"
    )


class ServingSearch:
    """Its attributes are whole at any moment, so an interrupted search can be reported."""

    def __init__(self, job: Job, ledger: Ledger, judge: Judge, standings: Standings) -> None:
        self._job, self._ledger, self._judge, self._standings = job, ledger, judge, standings
        self._detours: deque[Knobs | None] = deque()
        self._tiles: Tiles = ()
        self.importance: Callable[[], dict[str, float]] = dict
        self.costs: Costs = {}  # at the configured draft length
        self.proposed: list[int] = []
        self.outcomes: dict[Knobs, Scored | Failure] = {}  # in the order that they ended

    def run(self, traffic: Traffic, tiles: Tiles) -> None:
        job, search, default = self._job, self._job.config.search, traffic.default
        if job.config.backend.url:
            self._vary_clients(traffic)
            return
        if not traffic.histogram:
            job.note("Skipping the search: this workload has no decode step. Raise workload.max_tokens.")
            self.outcomes[default] = self._standings.default
            return
        # On a GPU a step's cost jumps where M passes a tile's height, so each draft length has its own.
        lengths = traffic.choices["draft_length"] if job.environment.gpu else [default.draft_length]
        every_size = replace(default, batch_sizes=tuple(traffic.candidates()))
        costs = {n: measure_size_costs(job, replace(every_size, draft_length=n), tiles) for n in lengths}
        self._tiles, self._space = tiles, ServingSpace(job.config, traffic, costs)
        self.costs, self.proposed = costs[default.draft_length], self._space.proposed()
        if not self.proposed:
            job.note("No list that holds the largest batch keeps the limits on graphs and their sizes.")
        directions = len(OBJECTIVES[search.objective])
        self._study = Study(self._space, ["maximize"] * directions, search.sampler, job.config.seed)
        self._study.keep_in(job.database.studies, f"{self._ledger.title}/serving")
        self.importance = self._study.importance
        self._recall(default)
        with progress_bar("Serving trials") as progress:

            def report(fraction: float) -> None:
                progress((len(self.outcomes) + fraction) / search.trials)

            job.pool.share(lambda backend, asked: self._try(backend, *asked, report), self._candidates())
        if len(self.outcomes) < search.trials:
            cause = (
                "search.timeout_s has passed" if job.budget_spent() >= 1 else "there is nothing more to try"
            )
            job.note(f"The search ended after {len(self.outcomes)} of {search.trials} trials: {cause}.")

    def measurement_of(self, scored: Scored) -> Measurement:
        tried = self._ledger.get(_key(scored.knobs), _TRIED)
        assert tried
        return succeeded(tried.outcome, scored.name)

    def _vary_clients(self, traffic: Traffic) -> None:
        """All that can be changed for a server that is running already."""
        job, default = self._job, traffic.default
        self.outcomes[default] = self._standings.default
        for clients in sorted(set(traffic.choices["concurrency"]) - {default.concurrency}, reverse=True):
            if len(self.outcomes) >= job.config.search.trials or job.budget_spent() >= 1:
                break
            name, trial = (
                f"trial {len(self.outcomes)}",
                self._trial(knobs := replace(default, concurrency=clients)),
            )
            with progress_bar(f"{clients} clients") as progress:
                outcome = job.measure_once(
                    f"clients/{clients}", f"{name}: {clients} clients", "serving", trial, progress
                )
            self.outcomes[knobs] = (
                outcome
                if isinstance(outcome, Failure)
                else self._standings.add(name, self._judge.judge(trial, outcome, control=True))
            )

    def _recall(self, default: Knobs) -> None:
        if self._tiles == self._job.given.tiles:
            self._tell(default, self._standings.default)
        for key in self._ledger.keys():  # noqa: SIM118
            if key.startswith("trial/") and (tried := self._ledger.get(key, _TRIED)):
                self._score(f"trial {len(self.outcomes)}", tried.knobs, tried.outcome)

    def _candidates(self) -> Iterator[tuple[str, Knobs]]:
        study, job = self._study, self._job
        openings = self._space.openings(lambda: self._standings.leader().knobs)
        while len(study.tried) < job.config.search.trials and (not study.tried or job.budget_spent() < 1):
            detours = (self._detours.popleft() for _ in range(len(self._detours)))
            if not (knobs := study.ask(chain(detours, openings))):
                return
            yield f"trial {len(study.tried) - 1}", knobs

    def _try(self, backend: BuiltinBackend, name: str, knobs: Knobs, progress: Progress) -> None:
        def keep(outcome: Measurement | Failure) -> None:
            self._ledger.put(_key(knobs), _TRIED, _Tried(knobs, outcome))

        if stored := self._ledger.get(_key(knobs), _TRIED):  # its backend was lost before it was judged
            outcome = stored.outcome
        else:
            trial, label = self._trial(knobs), f"{name}: {knobs}"
            outcome = self._job.run_trial(
                label, "serving", trial, progress, backend, self._patience_s(), keep
            )
        scored = self._score(name, knobs, outcome, backend)
        if isinstance(scored, Failure):
            say(f"{name}: {knobs}: {scored}")
            return
        failed = [f"; {gate}" for gate in scored.gates if not gate.passed][:1]
        good = (
            f", {scored.metrics['goodput_req_s']:.2f} good requests/s"
            if "goodput_req_s" in scored.metrics
            else ""
        )
        say(f"{name}: {knobs}: {scored.metrics['output_tok_s']:.1f} tokens/s{good}{''.join(failed)}")

    def _score(
        self, name: str, knobs: Knobs, outcome: Measurement | Failure, backend: BuiltinBackend | None = None
    ) -> Scored | Failure:
        if isinstance(outcome, Failure):
            return self._tell(knobs, outcome)
        judged = self._judge.judge(self._trial(knobs), outcome, control=True, backend=backend)
        return self._tell(knobs, self._standings.add(name, judged))

    def _tell(self, knobs: Knobs, outcome: Scored | Failure) -> Scored | Failure:
        standings, self.outcomes[knobs] = self._standings, outcome
        if isinstance(outcome, Failure):
            self._study.tell(knobs, outcome)
            return outcome
        self._study.tell(knobs, standings.values(outcome), standings.violation(outcome))
        self._space.avoid(suspects := standings.suspect_sizes)
        if not suspects.isdisjoint(knobs.batch_sizes):
            self._detours.append(self._space.cheapest(knobs))
        return outcome

    def _trial(self, knobs: Knobs) -> Trial:
        return Trial(knobs.applied_to(self._job.config), self._tiles)

    def _patience_s(self) -> float:
        """Under the other objectives a slow trial may still be wanted."""
        search = self._job.config.search
        if search.prune and search.objective == "throughput":
            leader = self._standings.leader()
            if self._standings.feasible(leader):
                return _PATIENCE * leader.seconds
        return math.inf


def _key(knobs: Knobs) -> str:
    return f"trial/{digest(str(knobs))}"
