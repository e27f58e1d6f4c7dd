"""The closing summary of `tune`."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from servetune.dashboards.parts import figure, new_table
from servetune.dashboards.serving import METRICS, gates_table, graph_list, heading, metrics_table, what_ran
from servetune.tuner.trials.findings import BindingLimit
from servetune.tuner.trials.results.tuning import Confirmation, StoredSettings, TuneResult


def tune(result: TuneResult) -> Iterator[RenderableType]:
    yield from heading(result)
    yield from gates_table(result)
    if result.pareto:
        yield _front(result)
    yield from (
        _contest(result, result.confirmation) if result.confirmation else [metrics_table(result.metrics)]
    )
    yield verdict_text(result)
    if result.binding:
        yield from _binding(result.binding)
    if suspects := result.graphs.suspect_sizes:
        yield f"Graph sizes that failed a gate, or ran too little to be trusted: {suspects}."
    yield from what_ran(result)


def verdict_text(result: TuneResult) -> Text:
    confirmation = result.confirmation
    if result.interrupted:
        kept = "best.yaml holds the best trial so far, and no gain is confirmed"
        state = "no trial has passed the gates yet" if result.verdict == "infeasible" else kept
        return Text(f"Interrupted: {state}. The same command resumes.", "bold yellow")
    if result.verdict == "infeasible":
        return Text("Infeasible: no trial passed the gates, so there is no best.yaml.", "bold red")
    if confirmation and result.verdict == "improved":
        reason = "" if confirmation.default.feasible else ", since the default does not pass the gates"
        return Text(f"Improved: best.yaml holds the tuned config{reason}.", "bold green")
    if not confirmation:
        reason = "no other config was measured and passed the gates"
    elif not confirmation.tuned.feasible:
        reason = f"on fresh runs the tuned config fails {', '.join(confirmation.tuned.failed_gates)}"
    else:
        reason = "no gain stands out from the noise"
    return Text(f"Keep the default: {reason}. best.yaml holds it.", "bold")


def settings_text(result: TuneResult, stored: StoredSettings) -> str:
    """The graph list, and the knobs that a deployment takes."""
    knobs = (
        f"{knob.title} {value}" for knob, value in result.settings_of(stored).in_effect() if not knob.is_load
    )
    return "; ".join([graph_list(stored.graphs), *knobs])


def _contest(result: TuneResult, confirmation: Confirmation) -> Iterator[RenderableType]:
    default, tuned, gain = confirmation.default, confirmation.tuned, confirmation.gain
    table = new_table("metric", "default", "tuned", "change")
    for key in filter(default.metrics.__contains__, METRICS):
        before, after = default.metrics[key], tuned.metrics[key]
        change = f"{after / before - 1:+.1%}" if before and after else "-"
        table.add_row(METRICS[key], figure(before), figure(after), change)
    if default.tuned_shapes or tuned.tuned_shapes:
        table.add_row("shapes with tuned tiles", str(default.tuned_shapes), str(tuned.tuned_shapes), "")
    yield table
    yield f"Default: graphs {settings_text(result, default)}."
    yield f"Tuned:   graphs {settings_text(result, tuned)}."
    yield (
        f"{'Goodput' if 'goodput_req_s' in result.objective else 'Throughput'} gain: {gain.mean:+.1%} "
        f"(95% interval {gain.low:+.1%} to {gain.high:+.1%}, {len(tuned.repeats)} interleaved pairs)."
    )


def _front(result: TuneResult) -> Table:
    knobs = result.searched_knobs
    table = new_table(
        "Pareto front", *(knob.title for knob in knobs), "tokens/s for each GPU", "for each user"
    )
    for point in result.pareto:
        settings = result.settings_of(point)
        speeds = (figure(point.metrics[key]) for key in ("output_tok_s_per_gpu", "user_tok_s"))
        table.add_row(f"{point.config}.yaml", *(str(settings[knob.name]) for knob in knobs), *speeds)
    return table


def _binding(binding: BindingLimit) -> Iterator[RenderableType]:
    table = new_table("limit", "is", "best value", "trials that fail it")
    for limit in binding.limits:
        table.add_row(
            limit.name,
            figure(limit.limit),
            figure(limit.value),
            f"{limit.failed} of {limit.trials}",
        )
    yield table
    yield f"{binding.name} binds: {binding.closest_trial} is closest, and {binding.miss:.1%} off."
