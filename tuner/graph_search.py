"""The search over graph lists, started from the list that the measured step costs say is cheapest."""

from dataclasses import dataclass, field

from servetune.tuner.config import GraphsConfig
from servetune.tuner.console import progress_bar, say
from servetune.tuner.job import Job, succeeded
from servetune.tuner.metrics import objective
from servetune.tuner.spaces.graphs import GraphSpace, candidate_sizes, cheapest_sizes
from servetune.tuner.studies import Study
from servetune.tuner.trial import Failure, Measurement, Tiles, Trial


@dataclass(frozen=True)
class GraphSearch:
    histogram: dict[int, int]
    step_ms: dict[int, float] = field(default_factory=dict)
    proposed: list[int] = field(default_factory=list)
    outcomes: dict[Trial, Measurement | Failure] = field(default_factory=dict)  # in the order tried


def search_graphs(job: Job, tiles: Tiles, baseline: Measurement) -> GraphSearch:
    budget, histogram = job.config.search, baseline.steps.decode_by_batch
    if not histogram:
        job.note("Skipping graph lists: this workload has no decode step. Raise workload.max_tokens.")
        return GraphSearch(histogram, outcomes={job.default: baseline})
    space = GraphSpace(candidate_sizes(max(histogram)), budget.max_graphs)
    with progress_bar(f"Step cost at {len(space.candidates)} sizes") as progress:
        every_size = Trial(GraphsConfig(batch_sizes=tuple(space.candidates), padding=True), tiles)
        step_ms = succeeded(job.backend.step_ms(every_size, progress), "Timing the graph sizes")
    proposed = cheapest_sizes(histogram, step_ms, budget.max_graphs)
    first = [job.config.graphs, GraphsConfig(batch_sizes=tuple(proposed), padding=True)]
    name = f"{job.tracked.id}/graphs"
    study = Study(job.studies, name, space, "maximize", first, budget.trials, job.config.seed)

    outcomes: dict[Trial, Measurement | Failure] = {}
    with progress_bar("Graph lists") as progress:

        def report(fraction: float) -> None:
            progress((len(outcomes) + fraction) / budget.trials)

        while (not outcomes or job.budget_spent() < 1) and (graphs := study.ask()):
            trial, label = Trial(graphs, tiles), f"trial {len(outcomes)}: {graphs}"
            outcome = baseline if trial == job.default else job.run_trial(label, "graphs", trial, report)
            outcomes[trial] = outcome
            value = outcome if isinstance(outcome, Failure) else objective(outcome)
            study.tell(graphs, value)
            say(
                f"{label}: "
                + (f"failed: {value.reason}" if isinstance(value, Failure) else f"{value:.1f} tokens/s")
            )
    if len(outcomes) < budget.trials:
        cause = "search.timeout_s has passed" if job.budget_spent() >= 1 else "there are no more lists to try"
        job.note(f"The search ended after {len(outcomes)} of {budget.trials} trials: {cause}.")
    return GraphSearch(histogram, step_ms, proposed, outcomes)
