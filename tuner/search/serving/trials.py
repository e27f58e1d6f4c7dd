"""The joint search over serving knobs, each trial of which serves the whole workload."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from servetune.kernels.gemm.tiles import Tiles
from servetune.runtime.base.errors import BadInput
from servetune.tuner.analysis.metrics import derive
from servetune.tuner.analysis.objectives import OBJECTIVES
from servetune.tuner.backends.base import Backend
from servetune.tuner.base.console import progress_bar, say
from servetune.tuner.base.identity import identity
from servetune.tuner.jobs.job import Job
from servetune.tuner.jobs.judge import Judge
from servetune.tuner.search.sampling.study import Direction, Study
from servetune.tuner.search.serving.batch_model import BatchModel
from servetune.tuner.search.serving.drafting import measured_drafting
from servetune.tuner.search.serving.graph_planner import GraphPlanner
from servetune.tuner.search.serving.knobs import Knob
from servetune.tuner.search.serving.setup_jobs import job_under
from servetune.tuner.search.serving.setups import Setups
from servetune.tuner.search.serving.size_costs import costs_by_draft_length
from servetune.tuner.search.serving.space import ServingSpace
from servetune.tuner.search.serving.standings import Scored, Standings, search_gates
from servetune.tuner.stores import format_1
from servetune.tuner.stores.steps import StoredTrial
from servetune.tuner.stores.studies import StudyRecord
from servetune.tuner.trials.failure import Failure, RunFailed, succeeded
from servetune.tuner.trials.findings import Gate, Metrics
from servetune.tuner.trials.measurement import Measurement
from servetune.tuner.trials.settings import Settings
from servetune.tuner.trials.trial import Progress, Trial

# A trial that has taken this many times as long as the leader, and still has requests to send, cannot win.
_PATIENCE = 1.2


class ServingSearch:
    """Its attributes are whole at any moment, so an interrupted search can be reported."""

    def __init__(
        self,
        job: Job[Any],
        record: StudyRecord,
        judge: Judge,
        standings: Standings,
        choices: Mapping[str, Sequence[Any]],
        knobs: Sequence[Knob],
    ) -> None:
        self._ranges = {knob.name for knob in knobs if knob.is_a_range}
        self._given = {knob.name for knob in knobs if knob.is_given}
        self._job, self._record, self._judge, self._standings = job, record, judge, standings
        self._choices, self._default = choices, standings.default.settings
        self._without_suspects: deque[Settings | None] = deque()  # trials to try again on other graph sizes
        self._tiles: Tiles = ()
        self.setups = Setups(job, self._default, choices)
        self._tuned_setup = self._default  # on which the other knobs are searched
        self._setup_jobs: dict[Settings, Job[Any]] = {}
        self._study: Study[Settings] | None = None
        self.graphs: GraphPlanner | None = None
        self.proposed: list[int] = []
        self.importance: Callable[[], dict[str, float]] = dict
        self.outcomes: dict[Settings, Scored | Failure] = {}  # in the order that they ended
        self.names_of_failed: dict[Settings, str] = {}
        self.refused: dict[Settings, str] = {}  # before any start, each with the reason
        self.stale: list[tuple[Settings, int | None, Metrics | Failure]] = []  # with their tuned shapes

    def try_setups(self) -> Scored:
        """Each with the default's other settings. Returns the best, whose weights are then loaded."""
        job = self._job
        if not self.setups.all:
            return self._standings.default
        self._setup_jobs[self._default] = job
        self._tell(self._default, self._standings.default)
        with progress_bar("Precisions and layouts") as progress:
            for done, settings in enumerate(self.setups.all[1:]):
                if self.setups.has_failed_precision(settings, self._standings.scored):
                    continue
                if len(self.outcomes) >= job.config.search.trials or job.budget_spent() >= 1:
                    left = len(self.setups.all) - 1 - done
                    job.warn(
                        "setups_untried",
                        f"The search ended with {left} combinations of precision and layout untried. Raise "
                        "search.trials or search.timeout_s.",
                    )
                    break
                if refusal := self.setups.refusal(settings) or self._why_not_loaded(settings):
                    self._leave_out(settings, refusal)
                else:
                    self._try(job.backend, f"trial {len(self.outcomes)}", settings, lambda _: None)
                progress((done + 1) / len(self.setups.all))
        best = self._standings.leader()
        self._tuned_setup = best.settings
        job.backend.load_alone(best.trial.loaded_config)
        return best

    def job_of(self, settings: Settings) -> Job[Any]:
        """As it would be with their precision and layout."""
        return self._setup_jobs.get(self.setups.of(settings), self._job)

    def run(self, batches: BatchModel, tiles: Tiles) -> None:
        job, search = self._job, self._job.config.search
        self._tiles = tiles
        if job.backend.capabilities.times_graphs and not (search.only_space or "graphs" in search.space):
            if not batches.histogram:
                job.warn(
                    "no_search",
                    "Skipping the search: this workload has no decode step. Raise workload.max_tokens.",
                )
                self.outcomes[self._default] = self._standings.default
                return
            tuned_job = self.job_of(self._tuned_setup)
            drafting = measured_drafting(self._trial(self._tuned_setup), self._choices, self._judge)
            costs = costs_by_draft_length(tuned_job, batches, tiles, drafting.yields if drafting else ())
            self.graphs = GraphPlanner(tuned_job.config, batches, costs, drafting)
            self.proposed = self.graphs.proposed()
            if not self.proposed:
                job.warn(
                    "no_graph_list",
                    "No list that holds the largest batch keeps the limits on graphs and their sizes.",
                )
        self._open_study()
        self._recall()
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
        stored = self._record.get_trial(scored.trial)
        assert stored
        return succeeded(stored.outcome, scored.name)

    @property
    def _opened_study(self) -> Study[Settings]:
        assert self._study
        return self._study

    def _why_not_loaded(self, settings: Settings) -> str | None:
        """A layout that does not divide the model, or does not fit, is refused before any weight is read."""
        try:
            self._setup_jobs[settings] = job_under(self._job, settings)
            if not self._record.get_trial(trial := self._trial(settings)):
                self._job.backend.load_alone(trial.loaded_config)
        except (BadInput, RunFailed) as refusal:
            return str(refusal).rstrip(".")
        return None

    def _leave_out(self, settings: Settings, refusal: str) -> None:
        self.refused[settings] = refusal
        say(f"Left out {settings}: {refusal}.")

    def _open_study(self) -> None:
        config, record = self._job.config, self._record
        held = self.setups.values(self._tuned_setup) if self._setup_jobs else {}
        self._space = ServingSpace(
            self._tuned_setup,
            self._choices,
            self.graphs,
            config.seed,
            self._ranges,
            held,
            self.setups.resolved,
        )
        directions: list[Direction] = ["maximize" for _ in OBJECTIVES[config.search.objective]]
        self._study = Study(self._space, directions, config.search.sampler, config.seed)
        # Stale trials must not be ranked with the others in Optuna's own tables either.
        code = "" if record.runs_its_first_code else f"/{identity(record.measured_with)}"
        self._study.keep_in(
            self._job.database.optuna,
            f"{record.title}/serving{code}",
            lambda settings: format_1.settings_text(settings.applied_to(config)),
        )
        self.importance = self._study.importance
        for settings, outcome in list(self.outcomes.items()):
            self._tell(settings, outcome)

    def _recall(self) -> None:
        if self._tiles == self._job.given_tiles.tiles and not self.outcomes:
            self._tell(self._default, self._standings.default)
        all_changes: dict[str, None] = {}
        for stored, changes in self._record.trials():
            settings, outcome = self._default.with_stored(stored.settings), stored.outcome
            if changes:
                self.stale.append(
                    (
                        settings,
                        stored.tuned_shapes,
                        outcome if isinstance(outcome, Failure) else derive(outcome),
                    )
                )
                all_changes |= dict.fromkeys(changes)
            elif settings not in self.outcomes:
                self._score(f"trial {len(self.outcomes)}", settings, outcome)
        if self.stale:
            self._job.note(
                f"{len(self.stale)} earlier trials are stale, since {' and '.join(all_changes)} changed "
                "after they ran. They are listed, but have no part in the verdict or in search.trials."
            )

    def _candidates(self) -> Iterator[tuple[str, Settings]]:
        study, job, retries = self._opened_study, self._job, self._without_suspects
        first = self._space.first_candidates(lambda: self._standings.leader().settings)
        while len(study.tried) < job.config.search.trials and (not study.tried or job.budget_spent() < 1):
            settings = study.ask(chain((retries.popleft() for _ in range(len(retries))), first))
            if not settings:
                return
            yield f"trial {len(study.tried) - 1}", settings

    def _try(self, backend: Backend, name: str, settings: Settings, progress: Progress) -> None:
        trial = self._trial(settings)

        def keep(outcome: Measurement | Failure) -> None:
            self._record.put_trial(trial, StoredTrial(settings.plain(), outcome, len(trial.tiles)))

        def gates_of(trial: Trial, run: Measurement) -> list[Gate]:
            judged = self._judge.judge(trial, run, control=True, backend=backend)
            return [*judged.gates, *search_gates(trial.config.search, settings)]

        label = f"{name}: {settings}"
        if stored := self._record.get_trial(trial):  # its backend was lost before it was judged
            outcome = stored.outcome
        else:
            outcome = self._job.run_trial(
                label,
                "serving",
                replace(self._to_run(settings), rate_to_beat=self._rate_to_beat(settings)),
                progress,
                backend,
                self._patience_s(settings),
                keep,
                gates_of,
            )
        say(f"{label}: {_in_brief(self._score(name, settings, outcome, backend))}")

    def _score(
        self, name: str, settings: Settings, outcome: Measurement | Failure, backend: Backend | None = None
    ) -> Scored | Failure:
        if isinstance(outcome, Failure):
            self.names_of_failed[settings] = name
            return self._tell(settings, outcome)
        judged = self._judge.judge(self._trial(settings), outcome, control=True, backend=backend)
        return self._tell(settings, self._standings.add(name, settings, judged))

    def _tell(self, settings: Settings, outcome: Scored | Failure) -> Scored | Failure:
        standings, self.outcomes[settings] = self._standings, outcome
        if not self._study:
            return outcome
        if isinstance(outcome, Failure):
            self._study.tell(settings, outcome)
            return outcome
        self._study.tell(settings, standings.values(outcome), standings.violation(outcome))
        if self.graphs:
            suspects = standings.suspect_sizes
            self.graphs.avoid(suspects)
            if not suspects.isdisjoint(settings.batch_sizes):
                self._without_suspects.append(self.graphs.cheapest(settings))
        return outcome

    def _trial(self, settings: Settings) -> Trial:
        untuned = self._setup_jobs.get(settings)
        return settings.trial(self._job.config, untuned.given_tiles.tiles if untuned else self._tiles)

    def _to_run(self, settings: Settings) -> Trial:
        return self._trial(settings)

    def _patience_s(self, settings: Settings) -> float:
        config, leader = self._job.config, self._leader_that_prunes(settings, "throughput")
        if not leader:
            return math.inf
        return (
            _PATIENCE * leader.seconds * len(leader.trial.config.gpus) / len(settings.applied_to(config).gpus)
        )

    def _rate_to_beat(self, settings: Settings) -> float | None:
        leader = self._leader_that_prunes(settings, "capacity")
        if not leader:
            return None
        return self._standings.values(leader)[0] * settings.applied_to(self._job.config).replica_gpus

    def _leader_that_prunes(self, settings: Settings, objective: str) -> Scored | None:
        """Under the other objectives a slow trial may still be wanted, and a setup's is reported in full."""
        search = self._job.config.search
        if not search.prune or search.objective != objective or settings in self.setups.all:
            return None
        leader = self._standings.leader()
        return leader if self._standings.feasible(leader) else None


def _in_brief(outcome: Scored | Failure) -> str:
    if isinstance(outcome, Failure):
        return str(outcome)
    text = f"{outcome.metrics['output_tok_s']:.1f} tokens/s"
    if "capacity_req_s" in outcome.metrics:
        text = f"holds {outcome.metrics['capacity_req_s']:.4g} requests/s"
    elif "goodput_req_s" in outcome.metrics:
        text += f", {outcome.metrics['goodput_req_s']:.2f} good requests/s"
    failed = [gate for gate in outcome.gates if not gate.passed]
    return f"{text}; {failed[0]}" if failed else text
