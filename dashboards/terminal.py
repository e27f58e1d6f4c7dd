"""The closing summary of a run, from its result.json."""

import json
import shlex
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from servetune.dashboards.benchmarks import bench_engine, bench_gemm
from servetune.dashboards.parts import Result, figure, new_table

_METRICS = {
    "output_tok_s": "output tokens/s",
    "total_tok_s": "total tokens/s",
    "ttft_ms_p50": "TTFT p50, ms",
    "ttft_ms_p99": "TTFT p99, ms",
    "tpot_ms_p50": "TPOT p50, ms",
    "tpot_ms_p99": "TPOT p99, ms",
    "acceptance_length": "acceptance length",
    "acceptance_rate": "acceptance rate",
    "gsm8k_accuracy": "GSM8K exact match",
    "choice_accuracy": "multiple-choice accuracy",
    "logit_agreement": "top-1 logit agreement",
    "logit_kl": "logit KL, nats",
}


def summary(result: Result) -> Group:
    config, environment = result["config"], result["environment"]
    has_best = result["command"] == "tune" and result["verdict"] != "infeasible"
    fault = environment.get("fault")
    return Group(
        "",
        *_BODIES[result["command"]](result),
        *([Text(f"Injected fault: {fault}.", "bold red")] if fault else []),
        *filter(None, [environment.get("caveat")]),
        "",
        f"Files:   {config['out']}",
        *([f"Run it:  {_rerun_command(config)}"] if has_best else []),
        f"Browse:  servetune ui {shlex.quote('home=' + config['home'])}",
    )


def _rerun_command(config: Result) -> str:
    return f"servetune measure --config-dir {shlex.quote(config['out'])} --config-name best"


def _graphs(graphs: Result, draft_length: int = 0) -> str:
    drafts = f"; draft length {draft_length}" if draft_length else ""
    return f"{graphs['batch_sizes']}, {'padded' if graphs['padding'] else 'exact sizes only'}{drafts}"


def _heading(result: Result) -> Iterator[RenderableType]:
    environment, model, workload = (
        result["environment"],
        *(result["config"][k] for k in ("model", "workload")),
    )
    precision = "MXFP8" if model["quantization"] == "mxfp8" else model["dtype"]
    yield Text(f"{model['path']} ({precision}, {environment['weights']} weights)", "bold")
    draft = result["config"]["draft"]
    head = (
        "no draft"
        if draft["name"] == "none"
        else f"draft {draft['path'] or draft['name']} ({draft['kv']} KV)"
    )
    yield f"{result['config']['arm']['name']}; {head}; {result['config']['kv']['dtype']} KV cache"
    yield (
        f"{environment['device']}; {workload['name']}, {workload['requests']} requests of up to "
        f"{workload['max_tokens']} tokens, {workload['concurrency']} at a time"
    )


def _what_ran(result: Result) -> Iterator[RenderableType]:
    steps, gemm = result["steps"], result["gemm"]
    decode, replays = (sum(steps[key].values()) for key in ("decode_by_batch", "replays_by_size"))
    yield (
        f"Steps: {decode} decode ({decode - replays} without a graph), {steps['prefill']} with prefill "
        f"({steps['prefill'] - steps['prefill_replays']} without a graph); "
        f"{steps['preemptions']} preemptions."
    )
    kv, metrics = result["kv"], result["metrics"]
    if kv["draft_bytes_per_token"]:
        yield (
            f"KV per token: {kv['draft_bytes_per_token']:,} bytes for the draft and "
            f"{kv['target_bytes_per_token']:,} for the target, "
            f"which keeps {kv['target_share']:.1%} of the pool."
        )
    if "transfer_bytes" in metrics:
        yield f"Handoff: {metrics['transfer_bytes'] / 1e6:,.1f} MB in {metrics['transfer_ms']:,.1f} ms."
    if gemm["in_graphs"] == "none":
        yield f"GEMM: gemm.backend={result['config']['gemm']['backend']} has no effect without MXFP8 layers."
    else:
        yield from _gemm_use(gemm)


def _gemm_use(gemm: Result) -> Iterator[str]:
    fallback = f" (fallback: {gemm['fallback']})" if gemm["fallback"] else ""
    yield f"GEMM: {gemm['in_graphs']} in decode graphs, {gemm['eager']} in other steps{fallback}."
    if untuned := gemm["default_shapes"]:
        rows = ", ".join(map(str, sorted({shape["m"] for shape in untuned})))
        tuned = len(gemm["tuned_shapes"])
        yield f"Tiles: {tuned} shapes tuned, and {len(untuned)} on their default tile (M = {rows})."


def _metrics_table(result: Result) -> Table:
    table = new_table("metric", "value")
    for key, label in _METRICS.items():
        if key in result["metrics"]:
            table.add_row(label, figure(result["metrics"][key]))
    return table


def _acceptance(result: Result) -> Iterator[RenderableType]:
    acceptance = result.get("acceptance")
    if not (acceptance and acceptance["overall"]):
        return
    parts = {
        name.replace("_", " "): acceptance[name]
        for name in ("overall", "first_round", "steady_state", "first_step")
    }
    parts |= {
        name if name == "eager" else f"graph {name}": p for name, p in acceptance["by_graph_size"].items()
    }
    table = new_table("acceptance", "length", "95% interval", "rounds")
    for name, part in parts.items():
        if part:
            interval = " to ".join(map(figure, part["length_interval"] or [None]))
            table.add_row(name, figure(part["length"]), interval, str(part["rounds"]))
    yield table
    yield f"Accepted by draft position: {', '.join(f'{share:.1%}' for share in acceptance['by_position'])}."


def _gates(result: Result) -> Iterator[RenderableType]:
    if result["gates"]:
        table = new_table("gate", "value", "limit", "reference", "")
        for gate in result["gates"]:
            figures = (figure(gate[key]) for key in ("value", "limit", "reference"))
            passed = "passed" if gate["conclusive"] else "too few rounds to tell"
            table.add_row(gate["name"], *figures, passed if gate["passed"] else Text("FAILED", "bold red"))
        yield table
    if result["provisional"] and (result["gates"] or "acceptance" in result):
        yield "Provisional: not tested against a recorded reference (gates.reference)."


def _measure(result: Result) -> Iterator[RenderableType]:
    yield from _heading(result)
    yield _metrics_table(result)
    yield from _acceptance(result)
    yield from _gates(result)
    yield f"Graphs: {_graphs(result['config']['graphs'])}."
    yield from _what_ran(result)


def _contest(confirmation: Result) -> Iterator[RenderableType]:
    default, tuned, gain = (confirmation[key] for key in ("default", "tuned", "gain"))
    table = new_table("metric", "default", "tuned", "change")
    for key in filter(default["metrics"].__contains__, _METRICS):
        before, after = default["metrics"][key], tuned["metrics"][key]
        change = f"{after / before - 1:+.1%}" if before and after else "-"
        table.add_row(_METRICS[key], figure(before), figure(after), change)
    table.add_row("shapes with tuned tiles", str(default["tuned_shapes"]), str(tuned["tuned_shapes"]), "")
    yield table
    yield f"Default graphs: {_graphs(default['graphs'], default['draft_length'])}."
    yield f"Tuned graphs:   {_graphs(tuned['graphs'], tuned['draft_length'])}."
    yield (
        f"Throughput gain: {gain['mean']:+.1%} (95% interval {gain['low']:+.1%} to {gain['high']:+.1%}, "
        f"{len(tuned['repeats'])} interleaved pairs)."
    )


def _tune(result: Result) -> Iterator[RenderableType]:
    confirmation = result["confirmation"]
    yield from _heading(result)
    yield from _gates(result)
    yield from _contest(confirmation) if confirmation else [_metrics_table(result)]
    if result["verdict"] == "infeasible":
        yield Text("Infeasible: no trial passed the gates, so there is no best.yaml.", "bold red")
    elif not confirmation:
        yield Text("Keep the default: no other config was measured and passed the gates.", "bold")
    elif result["verdict"] == "keep_default":
        yield Text("Keep the default: no gain stands out from the noise. best.yaml holds it.", "bold")
    else:
        reason = "" if confirmation["default"]["feasible"] else ", since the default does not pass the gates"
        yield Text(f"Improved: best.yaml holds the tuned config{reason}.", "bold green")
    if suspects := result["graphs"]["suspect_sizes"]:
        yield f"Graph sizes that failed a gate, or ran too little to be trusted: {suspects}."
    yield from _what_ran(result)


def _diagnose(result: Result) -> Iterator[RenderableType]:
    yield from _heading(result)
    table = new_table("variable", "change", "length", "control", "drop")
    for tried in result["experiments"]:
        lengths = (figure(tried.get(key)) for key in ("acceptance_length", "control_length"))
        outcome = "run failed" if "failure" in tried else "gone" if tried["drop_gone"] else "there"
        variable = "remedy, again" if tried["stage"] == "remedy" else tried["variable"]
        table.add_row(
            variable, Text(" ".join(tried["overrides"])), *lengths, outcome if result["dropped"] else "none"
        )
    yield table
    if not result["dropped"]:
        yield Text("No drop: the config accepts as many drafts as its control does.", "bold green")
    elif not result["cause"]:
        yield Text("Acceptance drops, and no single change brings it back.", "bold red")
    else:
        yield f"The drop depends on: {', '.join(result['conditions'])}."
        yield Text(f"Cause:   {result['cause']}", "bold")
        yield Text(f"Remedy:  {shlex.join(result['remedy'])}", "bold green")


def _train_draft(result: Result) -> Iterator[RenderableType]:
    metrics = result["metrics"]
    yield Text(
        f"EAGLE3 for {result['config']['model']['path']}, on {result['environment']['device']}", "bold"
    )
    yield f"Trained on {metrics['answers']:,} answers of {metrics['answer_tokens']:,} tokens in all."
    table = new_table("KV heads", "parameters", "steps", "top-1 on the training data, by draft step")
    for head in result["heads"]:
        shares = ", ".join(f"{share:.1%}" for share in head["training_top1_by_step"])
        table.add_row(str(head["kv_heads"]), f"{head['parameters']:,}", str(head["steps"]), shares)
    yield table
    for head in result["heads"]:
        paths = f"model.path={result['config']['model']['path']}", f"draft.path={head['path']}"
        yield f"Measure: servetune measure {shlex.join(paths)}"


def _compare(result: Result) -> Iterator[RenderableType]:
    first, *others = result["sides"]
    yield from _heading(result)
    for side in others:
        values = (s["name"].partition("=")[2] for s in (first, side))
        table = new_table(result["config"]["compare"]["key"], *values, "change", "95% interval")
        for key, label in _METRICS.items():
            if key in first["metrics"] or key in side["metrics"]:
                change = side["change"].get(key)
                shown = (
                    [f"{change['mean']:+.1%}", f"{change['low']:+.1%} to {change['high']:+.1%}"]
                    if change
                    else []
                )
                table.add_row(label, *(figure(s["metrics"].get(key)) for s in (first, side)), *shown)
        yield table
        for key, (before, after) in side["config_difference"].items():
            yield Text(f"{key}: {json.dumps(before)} -> {json.dumps(after)}")
        gain = side["change"]["output_tok_s"]
        pace = (
            "faster"
            if gain["low"] > 0
            else "slower"
            if gain["high"] < 0
            else "not shown to be faster or slower"
        )
        repeats = len(side["repeats"])
        yield Text(
            f"Against {first['name']}, {side['name']} is {pace} ({repeats} interleaved repeats).", "bold"
        )
    yield from _gates(result)
    for side in result["sides"]:
        if (gemm := side["gemm"])["in_graphs"] != "none":
            yield Text(f"{side['name']}: {' '.join(_gemm_use(gemm))}")


_BODIES = {
    "measure": _measure,
    "tune": _tune,
    "diagnose": _diagnose,
    "train-draft": _train_draft,
    "compare": _compare,
    "bench gemm": bench_gemm,
    "bench engine": bench_engine,
}
