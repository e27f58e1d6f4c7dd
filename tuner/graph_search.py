"""The search over graph lists and draft lengths, started from the list that step costs say is cheapest."""

from dataclasses import dataclass, field

from servetune.tuner.config import Config, GraphsConfig
from servetune.tuner.console import progress_bar, say
from servetune.tuner.job import Job, succeeded
from servetune.tuner.judge import Judge, Judged
from servetune.tuner.metrics import objective
from servetune.tuner.spaces.graphs import GraphSpace, Knobs, candidate_sizes, cheapest_sizes, sizes_above
from servetune.tuner.studies import Study
from servetune.tuner.trial import Failure, Tiles, Trial


def knobs_of(config: Config) -> Knobs:
    return Knobs(config.graphs, config.draft.tokens)


def _trial(config: Config, knobs: Knobs, tiles: Tiles) -> Trial:
    changes = {"graphs.batch_sizes": knobs.graphs.batch_sizes, "graphs.padding": knobs.graphs.padding}
    return Trial(config.changed(changes | {"draft.length": knobs.draft_length or config.draft.length}), tiles)


def draft_lengths(config: Config) -> list[int]:
    """A reference speaks for its own draft length only, so it pins the length."""
    searched = config.search.draft_lengths if config.draft.tokens and not config.gates.reference else ()
    return sorted({config.draft.tokens, *searched})


@dataclass(frozen=True)
class GraphSearch:
    baseline: Judged
    step_ms: dict[int, float] = field(default_factory=dict)
    proposed: list[int] = field(default_factory=list)
    outcomes: dict[Trial, Judged | Failure] = field(default_factory=dict)  # in the order tried

    @property
    def histogram(self) -> dict[int, int]:
        return self.baseline.measurement.steps.decode_by_batch

    @property
    def judged(self) -> list[Judged]:
        return [self.baseline, *(o for o in self.outcomes.values() if isinstance(o, Judged))]

    @property
    def suspect_sizes(self) -> set[int]:
        """Once one graph size is known to be broken, a size that ran too little to tell is not trusted."""
        broken = set().union(*(judged.broken_sizes for judged in self.judged))
        proven = set().union(*(judged.proven_sizes for judged in self.judged))
        return broken and broken | set().union(*(judged.unproven_sizes for judged in self.judged)) - proven

    def feasible(self, judged: Judged) -> bool:
        return not judged.failed and self.suspect_sizes.isdisjoint(judged.trial.config.graphs.batch_sizes)

    def cheapest_trusted(self, limit: int) -> GraphsConfig | None:
        trusted = {size: ms for size, ms in self.step_ms.items() if size not in self.suspect_sizes}
        if max(trusted, default=0) < max(self.histogram):
            return None
        return GraphsConfig(batch_sizes=tuple(cheapest_sizes(self.histogram, trusted, limit)), padding=True)


def search_graphs(job: Job, judge: Judge, tiles: Tiles, baseline: Judged) -> GraphSearch:
    config, budget, histogram = job.config, job.config.search, baseline.measurement.steps.decode_by_batch
    if not histogram:
        job.note("Skipping graph lists: this workload has no decode step. Raise workload.max_tokens.")
        return GraphSearch(baseline, outcomes={job.default: baseline})
    # Padding beyond the largest batch is never faster, but it is a way around a size that breaks acceptance.
    largest, drafts = max(histogram), config.draft.tokens
    candidates = candidate_sizes(largest) + sizes_above(largest, 2 if drafts else 0)
    with progress_bar(f"Step cost at {len(candidates)} sizes") as progress:
        every_size = _trial(
            config, Knobs(GraphsConfig(batch_sizes=tuple(candidates), padding=True), drafts), tiles
        )
        step_ms = succeeded(job.backend.step_ms(every_size, progress), "Timing the graph sizes")
    search = GraphSearch(baseline, step_ms, cheapest_sizes(histogram, step_ms, budget.max_graphs))

    space = GraphSpace(candidates, largest, budget.max_graphs, draft_lengths(config))
    cheapest = search.cheapest_trusted(budget.max_graphs) or GraphsConfig(batch_sizes=(), padding=True)
    nearest_first = sorted(space.draft_lengths, key=lambda length: abs(length - drafts - 0.1))
    first = [knobs_of(config), *(Knobs(cheapest, length) for length in nearest_first[:3])]
    study = Study(
        job.studies, f"{job.tracked.id}/graphs", space, "maximize", first, budget.trials, config.seed
    )
    with progress_bar("Graph lists") as progress:

        def report(fraction: float) -> None:
            progress((len(search.outcomes) + fraction) / budget.trials)

        while (not search.outcomes or job.budget_spent() < 1) and (knobs := study.ask()):
            trial, label = _trial(config, knobs, tiles), f"trial {len(search.outcomes)}: {knobs}"
            measured = (
                baseline.measurement
                if trial == job.default
                else job.run_trial(label, "graphs", trial, report)
            )
            if isinstance(measured, Failure):
                search.outcomes[trial] = measured
                study.tell(knobs, measured)
                say(f"{label}: failed: {measured.reason}")
                continue
            search.outcomes[trial] = judged = judge.judge(trial, measured, control=True)
            study.tell(knobs, objective(measured), len(judged.failed) or int(not search.feasible(judged)))
            say(f"{label}: {objective(measured):.1f} tokens/s" + "".join(f"; {g}" for g in judged.failed[:1]))
            if not search.feasible(judged) and (detour := search.cheapest_trusted(budget.max_graphs)):
                study.ask_next(Knobs(detour, knobs.draft_length))
    if len(search.outcomes) < budget.trials:
        cause = "search.timeout_s has passed" if job.budget_spent() >= 1 else "there is nothing more to try"
        job.note(f"The search ended after {len(search.outcomes)} of {budget.trials} trials: {cause}.")
    return search
