"""The closing summary of `tune`."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from servetune.dashboards.parts import Result, figure, new_table
from servetune.dashboards.serving import METRICS, gates_table, graph_list, heading, metrics_table, what_ran

_KNOBS = {"max_batch": "batch", "prefill_chunk": "prefill chunk"}


def tune(result: Result) -> Iterator[RenderableType]:
    yield from heading(result)
    yield from gates_table(result)
    if result["pareto"]:
        yield _front(result["pareto"])
    yield from _contest(result) if result["confirmation"] else [metrics_table(result)]
    yield verdict_text(result)
    if result["binding"]:
        yield from _binding(result["binding"])
    if suspects := result["graphs"]["suspect_sizes"]:
        yield f"Graph sizes that failed a gate, or ran too little to be trusted: {suspects}."
    yield from what_ran(result)


def verdict_text(result: Result) -> Text:
    confirmation = result["confirmation"]
    if result["interrupted"]:
        kept = "best.yaml holds the best trial so far, and no gain is confirmed"
        state = "no trial has passed the gates yet" if result["verdict"] == "infeasible" else kept
        return Text(f"Interrupted: {state}. The same command resumes.", "bold yellow")
    if result["verdict"] == "infeasible":
        return Text("Infeasible: no trial passed the gates, so there is no best.yaml.", "bold red")
    if result["verdict"] == "improved":
        reason = "" if confirmation["default"]["feasible"] else ", since the default does not pass the gates"
        return Text(f"Improved: best.yaml holds the tuned config{reason}.", "bold green")
    if not confirmation:
        reason = "no other config was measured and passed the gates"
    elif not confirmation["tuned"]["feasible"]:
        reason = f"on fresh runs the tuned config fails {', '.join(confirmation['tuned']['failed_gates'])}"
    else:
        reason = "no gain stands out from the noise"
    return Text(f"Keep the default: {reason}. best.yaml holds it.", "bold")


def _contest(result: Result) -> Iterator[RenderableType]:
    default, tuned, gain = (result["confirmation"][key] for key in ("default", "tuned", "gain"))
    table = new_table("metric", "default", "tuned", "change")
    for key in filter(default["metrics"].__contains__, METRICS):
        before, after = default["metrics"][key], tuned["metrics"][key]
        change = f"{after / before - 1:+.1%}" if before and after else "-"
        table.add_row(METRICS[key], figure(before), figure(after), change)
    if default["tuned_shapes"] or tuned["tuned_shapes"]:
        table.add_row("shapes with tuned tiles", str(default["tuned_shapes"]), str(tuned["tuned_shapes"]), "")
    yield table
    for label, side in (("Default:", default), ("Tuned:  ", tuned)):
        knobs = "".join(f"; {name} {side[key]}" for key, name in _KNOBS.items())
        yield f"{label} graphs {graph_list(side['graphs'], side['draft_length'])}{knobs}."
    yield (
        f"{'Goodput' if 'goodput_req_s' in result['objective'] else 'Throughput'} gain: {gain['mean']:+.1%} "
        f"(95% interval {gain['low']:+.1%} to {gain['high']:+.1%}, {len(tuned['repeats'])} "
        "interleaved pairs)."
    )


def _front(points: list[Result]) -> Table:
    table = new_table("Pareto front", "clients", "batch", "drafts", "tokens/s for each GPU", "for each user")
    for point in points:
        knobs = (str(point[key]) for key in ("concurrency", "max_batch", "draft_length"))
        speeds = (figure(point["metrics"][key]) for key in ("output_tok_s_per_gpu", "user_tok_s"))
        table.add_row(f"{point['config']}.yaml", *knobs, *speeds)
    return table


def _binding(binding: Result) -> Iterator[RenderableType]:
    table = new_table("limit", "is", "best value", "trials that fail it")
    for limit in binding["limits"]:
        table.add_row(
            limit["name"],
            figure(limit["limit"]),
            figure(limit["value"]),
            f"{limit['failed']} of {limit['trials']}",
        )
    yield table
    yield f"{binding['name']} binds: {binding['closest_trial']} is closest, and {binding['miss']:.1%} off."
