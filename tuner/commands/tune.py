"""`servetune tune`: tiles, then serving knobs, then a fresh contest between the winner and the default."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.tuner.analysis.gates import is_fixed
from servetune.tuner.analysis.objectives import OBJECTIVES, binding_limits, pareto_front, score_of
from servetune.tuner.base.console import progress_bar
from servetune.tuner.config import auto
from servetune.tuner.exports.native import best_yaml
from servetune.tuner.jobs import run_folder
from servetune.tuner.jobs.job import Job, succeeded
from servetune.tuner.jobs.judge import Judge, Judged, open_judged_job
from servetune.tuner.search.serving.contest import Contest, Duel, Verdict
from servetune.tuner.search.serving.shortlist import distinct_there, moved_to_its_engine
from servetune.tuner.search.serving.space import Knobs, Traffic
from servetune.tuner.search.serving.standings import Scored, Standings
from servetune.tuner.search.serving.tile_plan import TilePlan, plan_tiles
from servetune.tuner.search.serving.trials import ServingSearch
from servetune.tuner.search.tiles.trials import as_tiles
from servetune.tuner.trials.trial import Failure, GateFailed, Measurement, Trial

_UNCONFIRMED = "The search was interrupted. This is its best trial so far, and no gain has been confirmed."


def run(given: Mapping[str, Any]) -> None:
    early = auto.settle(given)
    if early.backend.url and not early.search.concurrencies:
        raise BadInput(
            "backend.url: a running server keeps its settings, so `tune` can only trace its front over "
            "numbers of clients. Use search.objective=pareto and a closed loop, or let servetune start it."
        )
    with open_judged_job("tune", given) as (job, judge), ExitStack() as engine:
        tuning = _Tuning(job, judge, given)
        try:
            verdict, duel = tuning.search_and_decide(engine)
        except KeyboardInterrupt:
            tuning.conclude("keep_default", None, interrupted=True)
            raise
        failure = tuning.conclude(verdict, duel)
    if failure:
        raise GateFailed(failure)


class _Tuning:
    def __init__(self, job: Job, judge: Judge, given: Mapping[str, Any]) -> None:
        assert job.ledger
        self._job, self._judge, self._given, self._ledger = job, judge, given, job.ledger
        self._objective = job.config.search.objective
        with progress_bar("Default config") as progress:
            outcome = job.measure_once(
                "default", f"default: {Knobs.of(job.config)}", "default", job.default, progress
            )
            self._baseline = succeeded(outcome, "The default config")
            self._standings = Standings(
                job.config.search, judge.judge(job.default, self._baseline, control=True)
            )
        self._traffic = Traffic(job.config, self._baseline)
        self._search = ServingSearch(job, job.ledger, judge, self._standings)
        self._tile_plan = TilePlan()
        self._fresh: dict[Scored, Scored] = {}  # each as its latest fresh runs show it
        self._front: list[Scored] = []
        self._engine_runs: dict[Scored, Sequence[Measurement]] = {}

    def search_and_decide(self, engine: ExitStack) -> tuple[Verdict, Duel[Scored, Measurement] | None]:
        job, standings, search = self._job, self._standings, self._job.config.search
        self._tile_plan = plan_tiles(job, self._traffic, self._baseline)
        self._search.run(self._traffic, as_tiles(self._tile_plan.kept, job.given.tiles))
        default, challengers = standings.default, standings.challengers()
        if on_engine := job.config.backend.is_external and not job.config.backend.url:
            engine.enter_context(moved_to_its_engine(job))
            challengers = distinct_there(job, default, challengers, search.finalists)
        if self._objective == "pareto":
            self._front = self._measure_front()
        score = partial(score_of, self._objective)
        contest = Contest(self._in_turns, score, self._passes, search.finalists, search.confirm_repeats)
        verdict, duel = contest.decide(default, challengers)
        if on_engine and default not in self._engine_runs:
            runs = succeeded(self._in_turns([default], 1, "confirm")[0], "The default config")
            verdict = "keep_default" if self._passes(default, runs) else "infeasible"
        return verdict, duel

    def conclude(
        self, verdict: Verdict, duel: Duel[Scored, Measurement] | None, interrupted: bool = False
    ) -> str | None:
        """Writes the run's files. If nothing is feasible, returns why."""
        job, standings = self._job, self._standings
        winner, repeats = standings.default, duel.default_runs if duel else ()
        if duel and verdict == "improved":
            winner, repeats = duel.challenger, duel.challenger_runs
        elif interrupted:
            winner = standings.leader()
            verdict = verdict if standings.feasible(winner) else "infeasible"
        run = self._baseline if winner is standings.default else self._search.measurement_of(winner)
        if winner in self._engine_runs and not interrupted:
            run = self._engine_runs[winner][-1]
            job.labels |= {"backend": run.environment.backend, "shortlist": "builtin"}
            job.tracked.tag("environment.backend", run.environment.backend)
        winner = winner if interrupted else self._fresh.get(winner, winner)
        contenders = (self._fresh.get(scored, scored) for scored in standings.comparable())
        binding = binding_limits([(s.name, s.gates) for s in contenders]) if verdict == "infeasible" else None

        run_folder.clear(job.config.out)
        files = [file for i, s in enumerate(self._front) for file in self._write(f"pareto-{i}", s.trial)]
        if verdict != "infeasible":
            files += self._write("best", winner.trial, _UNCONFIRMED if interrupted else None)
        sections = {
            "verdict": verdict,
            "interrupted": interrupted,
            "study": {"name": self._ledger.title, "resumed": self._ledger.resumed},
            "objective": OBJECTIVES[self._objective],
            "best": None if verdict == "infeasible" else winner.knobs.settings(),
            "confirmation": duel and self._confirmation(duel),
            "binding": binding,
            "pareto": [self._described(s) | {"config": f"pareto-{i}"} for i, s in enumerate(self._front)],
            **self._search_record(),
        }
        job.tracked.tag("verdict", verdict)
        if duel:
            job.tracked.log(metrics={f"gain_{name}": value for name, value in asdict(duel.gain).items()})
        self._judge.conclude(
            Judged(winner.trial, run, winner.gates), sections, files, repeats, not interrupted
        )
        return _why_infeasible(binding, standings) if verdict == "infeasible" else None

    def _in_turns(
        self, sides: Sequence[Scored], repeats: int, stage: str
    ) -> list[list[Measurement] | Failure]:
        return self._job.measure_in_turns([(side.name, side.trial) for side in sides], repeats, stage)

    def _passes(self, side: Scored, runs: Sequence[Measurement]) -> bool:
        self._fresh[side] = self._on_fresh_runs(side, runs)
        if runs and runs[0].environment.backend != self._job.environment.backend:
            self._engine_runs[side] = runs
        return self._standings.feasible(self._fresh[side])

    def _on_fresh_runs(self, side: Scored, runs: Sequence[Measurement]) -> Scored:
        """An engine may have faults that our runtime has not, so its acceptance is tested anew."""
        gates = (
            self._judge.judge(side.trial, runs[0], control=True).gates
            if runs and runs[0].is_of_a_server
            else []
        )
        return self._standings.on_fresh_runs(side, runs, [gate for gate in gates if not is_fixed(gate)])

    def _measure_front(self) -> list[Scored]:
        """Luck helps a trial onto the front, so its points are reported as a second run finds them."""
        standings = self._standings
        allowed = [s for s in standings.scored if standings.in_the_space(s) and standings.feasible(s)]
        front = pareto_front(allowed, standings.values)
        again = [
            self._on_fresh_runs(scored, runs)
            for scored, runs in zip(front, self._in_turns(front, 1, "front"), strict=True)
            if not isinstance(runs, Failure)
        ]
        return pareto_front(list(filter(standings.feasible, again)), standings.values)

    def _write(self, name: str, trial: Trial, caveat: str | None = None) -> list[Path]:
        """A config, and on a GPU its tile table."""
        job = self._job
        table = ("tiles.json" if name == "best" else f"{name}-tiles.json") if job.environment.gpu else None
        table = None if job.config.backend.is_external else table
        text = best_yaml(trial.config, self._given, table, name, caveat)
        file = run_folder.write(job.config.out / f"{name}.yaml", text)
        tuned_here = dict(set(as_tiles(self._tile_plan.kept, ())) & set(trial.tiles))
        return [file, job.write_tiles(trial.tiles, tuned_here, table)] if table else [file]

    def _search_record(self) -> dict[str, Any]:
        search, kept = self._search, self._tile_plan.kept
        return {
            "space": self._traffic.choices,
            "graphs": {
                "histogram": self._traffic.histogram,
                **{
                    name: {size: getattr(cost, name) for size, cost in search.costs.items()}
                    for name in ("step_ms", "own_bytes", "pool_bytes", "capture_s")
                },
                "proposed": search.proposed,
                "suspect_sizes": sorted(self._standings.suspect_sizes),
            },
            "tiles": [found.described() | {"kept": found in kept} for found in self._tile_plan.tuned],
            "copy_gb_s": self._tile_plan.copy_gb_s,
            "importance": search.importance(),
            "trials": [
                knobs.settings() | {"pruned" if found.pruned else "failure": found.reason}
                if isinstance(found, Failure)
                else self._described(found)
                for knobs, found in search.outcomes.items()
            ],
        }

    def _confirmation(self, duel: Duel[Scored, Measurement]) -> dict[str, Any]:
        sides = {
            "default": (self._standings.default, duel.default_runs),
            "tuned": (duel.challenger, duel.challenger_runs),
        }
        return {"gain": asdict(duel.gain)} | {
            role: self._described(self._on_fresh_runs(scored, runs))
            | {"repeats": [score_of(self._objective, run) for run in runs]}
            for role, (scored, runs) in sides.items()
        }

    def _described(self, scored: Scored) -> dict[str, Any]:
        return scored.knobs.settings() | {
            "name": scored.name,
            "tuned_shapes": len(scored.trial.tiles),
            "metrics": scored.metrics,
            "feasible": self._standings.feasible(scored),
            "in_space": self._standings.in_the_space(scored),
            "failed_gates": [gate.name for gate in scored.gates if not gate.passed],
        }


def _why_infeasible(binding: Mapping[str, Any] | None, standings: Standings) -> str:
    if not binding:
        return f"every trial has a graph size that is not trusted: {sorted(standings.suspect_sizes)}."
    value = "no value" if binding["value"] is None else f"{binding['value']:.4g}"
    return (
        f"no trial keeps the limits. {binding['name']} binds: the closest, {binding['closest_trial']}, "
        f"has {value} against {binding['limit']:.4g}."
    )
