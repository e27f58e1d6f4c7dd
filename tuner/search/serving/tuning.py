"""A whole study: tiles, then serving knobs, then a fresh contest between the winner and the default."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from servetune.tuner.analysis.gain import gain_over_starts, paired_gain
from servetune.tuner.analysis.gates import is_of_all_repeats
from servetune.tuner.analysis.objectives import pareto_front, score_of
from servetune.tuner.base.console import progress_bar
from servetune.tuner.jobs.job import Job
from servetune.tuner.jobs.judge import Judge, Judged
from servetune.tuner.search.capacity.runs import search_capacity
from servetune.tuner.search.serving.batch_model import BatchModel
from servetune.tuner.search.serving.contest import Contest, HeadToHead
from servetune.tuner.search.serving.knobs import Knob, default_settings, knob_choices
from servetune.tuner.search.serving.shortlist import distinct_there, moved_to_its_engine, with_its_tiles
from servetune.tuner.search.serving.standings import Scored, Standings, search_gates
from servetune.tuner.search.serving.tile_plan import TilePlan, plan_tiles
from servetune.tuner.search.serving.trials import ServingSearch
from servetune.tuner.search.tiles.trials import as_tiles
from servetune.tuner.stores.steps import StudyStep
from servetune.tuner.trials.failure import Failure, succeeded
from servetune.tuner.trials.findings import EngineChanges, Gate
from servetune.tuner.trials.measurement import Measurement
from servetune.tuner.trials.results.capacity import Capacity
from servetune.tuner.trials.results.tuning import Verdict
from servetune.tuner.trials.trial import Trial

_LOADS_OF_EACH_SIDE = 2  # in a contest between two setups


class Tuning:
    """Its attributes are whole at any moment, so an interrupted study can be reported."""

    confirming_starts: int | None = None  # of each side's server or weights, if its repeats share them
    _measures_controls = True

    def __init__(self, job: Job[Any], judge: Judge, knobs: Sequence[Knob]) -> None:
        assert job.study
        config, self._job, self._judge = job.config, job, judge
        # A resumed study keeps the knobs that it began with.
        self.knobs = [knob for knob in knobs if knob.name in job.study.began.knobs]
        default = default_settings(config, self.knobs)

        def judged(run: Measurement) -> Judged:
            return judge.judge(job.default, run, control=self._measures_controls)

        def gates_of(_: Trial, run: Measurement) -> list[Gate]:
            return [*judged(run).gates, *search_gates(config.search, default)]

        with progress_bar("Default config") as progress:
            step, name = StudyStep("default"), f"default: {default}"
            outcome = job.measure_once(step, name, self._baseline_trial(), progress, gates_of=gates_of)
            self.baseline = succeeded(outcome, "The default config")
            self.standings = Standings(config.search, default, judged(self.baseline))
        self.choices = knob_choices(config, self.knobs, self.baseline, job.backend.capabilities)
        self.batches = BatchModel(config, default, self.choices, self.baseline.steps)
        self.search = self._open_search()
        self.tile_plan = TilePlan()
        self.front: list[Scored] = []
        self.second_runs: dict[str, Scored | None] = {}  # for the front, by name; None if one failed
        self.fresh: dict[Scored, Scored] = {}  # each as its latest fresh runs show it
        self.engine_runs: dict[Scored, Sequence[Measurement]] = {}  # of a shortlist
        self.capacity: Capacity | None = None  # of the winner

    def search_and_decide(self, engine: ExitStack) -> tuple[Verdict, HeadToHead[Scored, Measurement] | None]:
        """If another engine confirms the shortlist, `engine` keeps it open."""
        job, standings, search = self._job, self.standings, self._job.config.search
        best = self.search.try_setups()
        tuned_job, gain_of = self.search.job_of(best.settings), paired_gain
        if best is not standings.default:
            steps = self.search.measurement_of(best).steps
            self.batches = BatchModel(tuned_job.config, best.settings, self.choices, steps)
            self.confirming_starts = _LOADS_OF_EACH_SIDE
            gain_of = partial(gain_over_starts, starts=_LOADS_OF_EACH_SIDE)
        if best.is_accurate or not self.search.setups.varies_precision:
            self.tile_plan = plan_tiles(tuned_job, self.batches)
            self.search.run(self.batches, as_tiles(self.tile_plan.kept, tuned_job.given_tiles.tiles))
        default, challengers = standings.default, standings.challengers()
        is_shortlist = bool(job.given.shortlisted_on)
        if is_shortlist:
            engine.enter_context(moved_to_its_engine(job))
            challengers = distinct_there(job, default, challengers, search.finalists)
        if search.objective == "pareto":
            self.front = self._measure_front(is_shortlist)
        score = partial(score_of, search.objective)
        contest = Contest(
            self._in_turns, score, self._passes, search.finalists, search.confirm_repeats, gain_of
        )
        verdict, final = contest.decide(default, challengers)
        if is_shortlist and default not in self.engine_runs:
            runs = succeeded(self._in_turns([default], 1, "confirm")[0], "The default config")
            verdict = "keep_default" if self._passes(default, runs) else "infeasible"
        return verdict, final

    def size(self, winner: Scored) -> None:
        """The trials' rates only rank them, so the winner gets a full search."""
        start = self.fresh.get(winner, winner).metrics["capacity_req_s"]
        self.capacity, _ = search_capacity(self._job, self._as_deployed(winner), start)
        self._job.backend.stop_server()

    def write_tiles(self, scored: Scored, name: str) -> Path | None:
        """Its tile table, if it runs our kernels on a GPU."""
        job, tiles = self.search.job_of(scored.settings), scored.trial.tiles
        if not (job.environment.gpu and job.given.capabilities.takes_our_config):
            return None
        return job.write_tiles(tiles, dict(set(as_tiles(self.tile_plan.kept, ())) & set(tiles)), name)

    def changes_to(self, winner: Scored) -> EngineChanges | None:
        return None

    def _baseline_trial(self) -> Trial:
        return self._job.default

    def _open_search(self) -> ServingSearch:
        job = self._job
        assert job.study
        return ServingSearch(job, job.study, self._judge, self.standings, self.choices, self.knobs)

    def on_fresh_runs(self, side: Scored, runs: Sequence[Measurement]) -> Scored:
        """An engine may have faults that our runtime has not, so its acceptance is tested anew."""
        is_on_a_server = runs and runs[0].is_of_a_server
        gates = self._judge.judge(side.trial, runs[0], control=True).gates if is_on_a_server else []
        paired = [gate for gate in gates if not is_of_all_repeats(gate)]
        return self.standings.on_fresh_runs(side, runs, paired, self._judge.speed_gates(side.trial, runs))

    def _as_deployed(self, side: Scored) -> Trial:
        return with_its_tiles(self._job, side.trial, self.search.job_of(side.settings))

    def _in_turns(
        self, sides: Sequence[Scored], repeats: int, stage: str
    ) -> list[list[Measurement] | Failure]:
        named = [(side.name, self._as_deployed(side)) for side in sides]
        starts = self.confirming_starts if stage == "confirm" else None
        return self._job.measure_in_turns(named, repeats, stage, starts)

    def _passes(self, side: Scored, runs: Sequence[Measurement]) -> bool:
        self.fresh[side] = self.on_fresh_runs(side, runs)
        if runs and runs[0].environment.backend != self._job.environment.backend:
            self.engine_runs[side] = runs
        return self.standings.feasible(self.fresh[side])

    def _measure_front(self, is_shortlist: bool) -> list[Scored]:
        """Luck helps a trial onto the front, so each point is reported as a second run finds it.

        That may put other trials ahead, and they run again too. A shortlist's first runs were on another
        backend, so they cannot be held against the second.
        """
        standings, again = self.standings, self.second_runs
        allowed = [s for s in standings.scored if standings.in_the_space(s) and standings.feasible(s)]
        if is_shortlist:
            allowed = pareto_front(allowed, standings.values)
        while True:
            latest = (again.get(scored.name, scored) for scored in allowed)
            front = pareto_front([s for s in latest if s and standings.feasible(s)], standings.values)
            due = [scored for scored in front if scored.name not in again]
            if not due:
                return front
            for scored, runs in zip(due, self._in_turns(due, 1, "front"), strict=True):
                again[scored.name] = None if isinstance(runs, Failure) else self.on_fresh_runs(scored, runs)
