"""What a study leaves in its folder: best.yaml, the front's configs, their tile tables and the result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from servetune.tuner.analysis.objectives import OBJECTIVES, binding_limits, score_of
from servetune.tuner.base.files import write
from servetune.tuner.exports.native import best_yaml
from servetune.tuner.jobs import run_folder
from servetune.tuner.jobs.job import Job
from servetune.tuner.jobs.judge import Judge, Judged
from servetune.tuner.search.capacity.sizing import saving_over
from servetune.tuner.search.serving.contest import HeadToHead
from servetune.tuner.search.serving.standings import Scored
from servetune.tuner.search.serving.tuning import Tuning
from servetune.tuner.trials.failure import Failure
from servetune.tuner.trials.findings import BindingLimit
from servetune.tuner.trials.measurement import Measurement
from servetune.tuner.trials.results.benchmarks import TunedTile
from servetune.tuner.trials.results.capacity import Saving
from servetune.tuner.trials.results.tuning import (
    Confirmation,
    ConfirmedSide,
    FailedTrial,
    GraphFindings,
    JudgedPrecision,
    ParetoPoint,
    PrecisionFindings,
    ScheduleFindings,
    ScoredTrial,
    StoredSettings,
    StudyLabel,
    TuneResult,
    Verdict,
    missed_share,
)
from servetune.tuner.trials.settings import Settings

_UNCONFIRMED = "The search was interrupted. This is its best trial so far, and no gain has been confirmed."


@dataclass(frozen=True)
class WriteUp:
    job: Job[Any]
    judge: Judge
    tuning: Tuning

    def conclude(
        self, verdict: Verdict, final: HeadToHead[Scored, Measurement] | None, interrupted: bool = False
    ) -> TuneResult:
        job, tuning, standings = self.job, self.tuning, self.tuning.standings
        assert job.study
        winner, repeats = standings.default, final.default_runs if final else ()
        if final and verdict == "improved":
            winner, repeats = final.challenger, final.challenger_runs
        elif interrupted:
            winner = standings.leader()
            verdict = verdict if standings.feasible(winner) else "infeasible"
            if verdict != "infeasible":
                job.warn(
                    "unconfirmed",
                    f"The search was interrupted. best.yaml holds its leader so far ({winner.name}), which "
                    "no fresh runs have confirmed. Run the same command to go on.",
                )
        run = tuning.baseline if winner is standings.default else tuning.search.measurement_of(winner)
        if winner in tuning.engine_runs and not interrupted:
            run = tuning.engine_runs[winner][-1]
            job.relabel(backend=run.environment.backend, shortlist=job.environment.backend)
            job.tracked.tag("environment.backend", run.environment.backend)
        winner = winner if interrupted else tuning.fresh.get(winner, winner)
        confirmation = self._confirmation(final) if final else None

        run_folder.clear(job.config.out)
        front = {f"pareto-{index}": scored for index, scored in enumerate(tuning.front)}
        files = [file for name, scored in front.items() for file in self._write(name, scored)]
        if verdict != "infeasible":
            files += self._write("best", winner, _UNCONFIRMED if interrupted else None)
        if verdict != "infeasible" and (missed := missed_share(job.config, winner.metrics)):
            job.warn(
                "misses_limits",
                f"{missed:.0%} of the requests miss the goodput limits even under the best config. "
                "`servetune capacity` finds the rate at which it keeps them.",
            )
        fields, judged_files = self.judge.write_up(
            Judged(winner.trial, run, winner.gates), repeats, not interrupted
        )
        fields["metrics"] |= tuning.capacity.metrics if tuning.capacity else {}
        result = TuneResult(
            **fields,
            capacity=tuning.capacity,
            saving=self._saving(confirmation) if verdict == "improved" else None,
            verdict=verdict,
            interrupted=interrupted,
            study=StudyLabel(name=job.study.title, resumed=job.study.resumed),
            objective=OBJECTIVES[job.config.search.objective],
            best=None if verdict == "infeasible" else StoredSettings(**winner.settings.plain()),
            confirmation=confirmation,
            binding=self._binding() if verdict == "infeasible" else None,
            pareto=[ParetoPoint(**self._described(scored), config=name) for name, scored in front.items()],
            second_runs={
                name: ScoredTrial(**self._described(scored)) if scored else None
                for name, scored in tuning.second_runs.items()
            },
            knobs=list(winner.settings.knobs),
            space=tuning.choices,
            graphs=self._graph_findings(),
            tiles=[TunedTile.of(found, found in tuning.tile_plan.kept) for found in tuning.tile_plan.tuned],
            precision=self._precision(),
            schedule=self._schedule(),
            copy_gb_s=tuning.tile_plan.copy_gb_s,
            importance=tuning.search.importance(),
            trials=[*self._trials(), *self._stale_trials()],
            server_starts=job.study.starts(),
            changes=tuning.changes_to(winner) if verdict == "improved" or interrupted else None,
            refused=[
                _failed(settings, Failure(why), None) for settings, why in tuning.search.refused.items()
            ],
        )
        job.conclude(result, [*files, *judged_files])
        return result

    def _saving(self, confirmation: Confirmation | None) -> Saving | None:
        capacity = self.tuning.capacity
        if not (capacity and confirmation and confirmation.default.metrics["capacity_req_s"]):
            return None
        return saving_over(self.job.config, capacity, confirmation.gain)

    def _write(self, name: str, scored: Scored, caveat: str | None = None) -> list[Path]:
        """A config, and its tile table if it runs our kernels on a GPU."""
        job, table = (
            self.job,
            self.tuning.write_tiles(scored, "tiles.json" if name == "best" else f"{name}-tiles.json"),
        )
        config, changes = scored.trial.config, {*scored.settings.changes(), *self._decided_keys()}
        text = best_yaml(config, job.given, table.name if table else None, name, caveat, changes)
        return [write(job.config.out / f"{name}.yaml", text), *([table] if table else [])]

    def _decided_keys(self) -> Iterator[str]:
        """Left at auto, `serve` could choose the value that the user's space or the gates have ruled out."""
        standings = self.tuning.standings
        for knob in self.tuning.knobs:
            own = knob.in_study(self.job.config)
            others = [s for s in standings.scored if not own.is_default(s.settings[knob.name])]
            if knob.only_if_auto and others and (knob.is_given or not any(map(standings.feasible, others))):
                yield own.key

    def _precision(self) -> PrecisionFindings | None:
        setups, standings = self.tuning.search.setups, self.tuning.standings
        if not setups.varies_precision:
            return None
        every = list(map(setups.precision, setups.all))
        keys = dict.fromkeys(key for each in every for key in each)
        varied = [key for key in keys if len({each.get(key) for each in every}) > 1]
        judged = [
            JudgedPrecision(
                settings={key: precision.get(key) for key in varied},
                trial=scored.name,
                speed=standings.values(scored)[0],
                passed=scored.is_accurate,
                gates=[gate for gate in scored.gates if gate.is_of_accuracy],
            )
            for precision, scored in setups.first_of_each_precision(standings.scored).items()
        ]
        fastest, passing = max(each.speed for each in judged), [each.speed for each in judged if each.passed]
        return PrecisionFindings(
            judged=judged, gate_cost=1 - max(passing) / fastest if passing and fastest else None
        )

    def _schedule(self) -> ScheduleFindings | None:
        graphs = self.tuning.search.graphs
        if not (graphs and graphs.drafting):
            return None
        solved = graphs.scheduled(self.tuning.batches.default)
        config = solved and solved.applied_to(self.job.config)
        yields = graphs.drafting.yields
        return ScheduleFindings(
            draft=graphs.drafting.name,
            tokens_per_step=dict(yields),
            step_ms={n: {size: cost.step_ms for size, cost in graphs.costs[n].items()} for n in yields},
            host_ms=self.tuning.batches.host_ms(graphs.costs[0]),
            proposed=config.draft.steps if config else (),
        )

    def _binding(self) -> BindingLimit | None:
        contenders = (self.tuning.fresh.get(scored, scored) for scored in self.tuning.standings.comparable())
        return binding_limits([(scored.name, scored.gates) for scored in contenders])

    def _graph_findings(self) -> GraphFindings:
        search = self.tuning.search
        costs = search.graphs.default_costs if search.graphs else {}
        return GraphFindings(
            histogram=self.tuning.batches.histogram,
            step_ms={size: cost.step_ms for size, cost in costs.items()},
            own_bytes={size: cost.own_bytes for size, cost in costs.items()},
            pool_bytes={size: cost.pool_bytes for size, cost in costs.items()},
            capture_s={size: cost.capture_s for size, cost in costs.items()},
            proposed=search.proposed,
            suspect_sizes=sorted(self.tuning.standings.suspect_sizes),
        )

    def _trials(self) -> Iterator[ScoredTrial | FailedTrial]:
        for settings, outcome in self.tuning.search.outcomes.items():
            yield (
                _failed(settings, outcome, self.tuning.search.names_of_failed[settings])
                if isinstance(outcome, Failure)
                else ScoredTrial(**self._described(outcome))
            )

    def _stale_trials(self) -> Iterator[ScoredTrial | FailedTrial]:
        """They are not judged, and so count as neither feasible nor in the space."""
        for number, (settings, tuned_shapes, outcome) in enumerate(self.tuning.search.stale):
            if isinstance(outcome, Failure):
                yield _failed(settings, outcome, f"stale trial {number}", stale=True)
            else:
                yield ScoredTrial(
                    **settings.plain(),
                    name=f"stale trial {number}",
                    tuned_shapes=tuned_shapes,
                    metrics=outcome,
                    feasible=False,
                    in_space=False,
                    failed_gates=[],
                    stale=True,
                )

    def _confirmation(self, final: HeadToHead[Scored, Measurement]) -> Confirmation:
        def side(scored: Scored, runs: Sequence[Measurement]) -> ConfirmedSide:
            scores = [score_of(self.job.config.search.objective, run) for run in runs]
            described = self._described(self.tuning.on_fresh_runs(scored, runs))
            return ConfirmedSide(**described, repeats=scores, starts=self.tuning.confirming_starts)

        default = side(self.tuning.standings.default, final.default_runs)
        return Confirmation(
            gain=final.gain, default=default, tuned=side(final.challenger, final.challenger_runs)
        )

    def _described(self, scored: Scored) -> dict[str, Any]:
        """The fields of a `ScoredTrial`."""
        return scored.settings.plain() | {
            "name": scored.name,
            "tuned_shapes": len(scored.trial.tiles),
            "metrics": scored.metrics,
            "feasible": self.tuning.standings.feasible(scored),
            "in_space": self.tuning.standings.in_the_space(scored),
            "failed_gates": [gate.name for gate in scored.gates if not gate.passed],
            "live": scored.server and scored.server.is_live,
            "took_s": scored.server and scored.server.took_s,
        }


def _failed(settings: Settings, failure: Failure, name: str | None, stale: bool | None = None) -> FailedTrial:
    reason = {"pruned" if failure.pruned else "failure": failure.reason}
    return FailedTrial.model_validate(settings.plain() | reason | {"name": name, "stale": stale})
