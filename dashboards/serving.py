"""The parts of a summary that describe a serving run."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from servetune.dashboards.parts import Result, figure, model_name, new_table

METRICS = {
    "output_tok_s": "output tokens/s",
    "total_tok_s": "total tokens/s",
    "user_tok_s": "tokens/s for each user",
    "goodput_req_s": "goodput, requests/s",
    "good_share": "share of good requests",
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
    "failed_requests": "failed requests",
    "memory_gb": "memory in use, GB",
}


def graph_list(graphs: Result, draft_length: int = 0) -> str:
    drafts = f"; draft length {draft_length}" if draft_length else ""
    return f"{graphs['batch_sizes']}, {'padded' if graphs['padding'] else 'exact sizes only'}{drafts}"


def _layout(ranks: Result) -> str:
    replicated = " with attention DP" * ranks["attention_dp"]
    return f"TP{ranks['tp']}/EP{ranks['ep']}{replicated}" if ranks["tp"] > 1 else ""


def heading(result: Result) -> Iterator[RenderableType]:
    environment, model, workload = (
        result["environment"],
        *(result["config"][k] for k in ("model", "workload")),
    )
    backend, config = environment["backend"], result["config"]
    precision = model["dtype"] if model["quantization"] == "none" else model["quantization"].upper()
    is_running = config["backend"]["url"]  # the config then says nothing of how it serves
    facts = "" if is_running else f" ({precision}, {environment['weights']} weights)"
    yield Text(f"{model_name(model)}{facts}", "bold")
    if backend != "builtin":
        shortlist = ", from the built-in runtime's shortlist" * ("shortlist" in environment)
        yield f"Served by {backend} {environment['versions'].get(backend, '(release unknown)')}{shortlist}"
    if not is_running:
        draft = config["draft"]
        place = f" ({draft['kv']} KV)" * (backend == "builtin")
        head = "no draft" if draft["name"] == "none" else f"draft {draft['path'] or draft['name']}{place}"
        arm, ranks, context = config["arm"]["name"], _layout(config["parallel"]), _layout(config["context"])
        if arm == "disaggregated" and (ranks or context):
            ranks = f"{context or 'one rank'} to {ranks or 'one rank'}"
        yield f"{arm}{f', {ranks}' * bool(ranks)}; {head}; {config['kv']['dtype']} KV cache"
    yield (
        f"{environment['device']}; {workload['path'] or workload['name']}, {workload['requests']} requests "
        f"of up to {workload['max_tokens']} tokens, {_arrivals(workload)}"
    )


def _arrivals(workload: Result) -> str:
    rate = workload["rate"]
    if workload["replay"]:
        return "arriving as in the file" + (f", scaled to {rate:g} a second" if rate else "")
    if rate is None:
        return f"{workload['concurrency']} at a time"
    kind = "Poisson" if workload["burstiness"] == 1 else f"burstiness {workload['burstiness']:g}"
    return f"arriving at {rate:g} a second ({kind})"


def what_ran(result: Result) -> Iterator[RenderableType]:
    if "steps" not in result:  # a server
        return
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
        backend = result["config"]["gemm"]["backend"]
        yield f"GEMM: gemm.backend={backend} has no effect without quantised layers."
    else:
        yield from gemm_use(gemm)


def gemm_use(gemm: Result) -> Iterator[str]:
    fallback = f" (fallback: {gemm['fallback']})" if gemm["fallback"] else ""
    yield f"GEMM: {gemm['in_graphs']} in decode graphs, {gemm['eager']} in other steps{fallback}."
    tuned, untuned = gemm["tuned_shapes"], gemm["default_shapes"]
    if tuned or untuned:
        rows = f" (M = {', '.join(map(str, sorted({shape['m'] for shape in untuned})))})" * bool(untuned)
        yield f"Tiles: {len(tuned)} shapes from a tile table, and {len(untuned)} on their default tile{rows}."


def metrics_table(result: Result) -> Table:
    table = new_table("metric", "value")
    for key, label in METRICS.items():
        if key in result["metrics"]:
            table.add_row(label, figure(result["metrics"][key]))
    return table


def acceptance_table(result: Result) -> Iterator[RenderableType]:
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
    if shares := acceptance["by_position"]:
        yield f"Accepted by draft position: {', '.join(f'{share:.1%}' for share in shares)}."


def gates_table(result: Result) -> Iterator[RenderableType]:
    if result["gates"]:
        table = new_table("gate", "value", "limit", "reference", "")
        for gate in result["gates"]:
            figures = (figure(gate[key]) for key in ("value", "limit", "reference"))
            passed = "passed" if gate["conclusive"] else "too few rounds to tell"
            table.add_row(gate["name"], *figures, passed if gate["passed"] else Text("FAILED", "bold red"))
        yield table
    if result["provisional"] and (result["gates"] or "acceptance" in result):
        yield "Provisional: not tested against a recorded reference (gates.reference)."
