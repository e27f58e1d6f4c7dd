"""The reports of `bench gemm`, `bench engine` and `train-draft`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

from servetune.dashboards.base.chart import Axis, Chart, Colour, Plot, Point, Series
from servetune.dashboards.base.numbers import counted, figure, with_interval
from servetune.dashboards.base.page import Cell, Decision, Findings, Row, Section, Step, Table
from servetune.dashboards.sections.charts import tiles_chart
from servetune.dashboards.sections.commands import SavedConfig, command
from servetune.dashboards.sections.context import model_name
from servetune.tuner.trials.results.benchmarks import EngineBenchResult, GemmBenchResult, TrainingResult

_PEERS = ("cublas_bf16", "cublas_fp8", "marlin")


def bench_gemm(result: GemmBenchResult, folder: Path) -> Findings:
    sections = [*_replay(result), *_grouped(result)]
    charts = [*_replay_chart(result), *tiles_chart(result.tiles, result.copy_gb_s)]
    context = [f"{result.environment.device}; {result.config.gemm.activations} activations; random operands"]
    return Findings(context, _gemm_decision(result, folder), sections, charts, _sheet(sections))


def _gemm_decision(result: GemmBenchResult, folder: Path) -> Decision:
    if result.replay_ms:
        peer, ratios = "cuBLAS in bf16", [t["tuned"] / t["cublas_bf16"] for t in result.replay_ms.values()]
    else:
        peer, ratios = "its peer", [found.tuned_us / found.peer_us for found in result.grouped]
    span = " to ".join(dict.fromkeys(f"{ratio:.2f}" for ratio in (min(ratios), max(ratios))))
    grounds = [f"Tiles were tuned for {counted(len(result.tiles), 'shape')}, and tiles.json holds the table."]
    if result.replay_ms:
        worst = max(errors["tuned"] for errors in result.relative_error.values())
        grounds.append(f"The tuned kernel is within {worst:.1e} of the float64 product.")
    saved, bench = SavedConfig(folder, result.config_file, result.config), result.config.bench
    tiles = f"gemm.tiles={folder / 'tiles.json'}"
    shapes = bench.shapes if isinstance(bench.shapes, str) else _as_list(bench.shapes)
    same = f"bench.shapes={shapes}", f"bench.rows={_as_list(bench.rows)}"
    steps = saved.step("Time these tiles again", "bench gemm", *same, tiles, "search.tile_trials=0")
    if bench.shapes == "model":
        as_timed = ["model.quantization=mxfp8"] if result.config.model.quantization == "none" else []
        steps = saved.step("Serve the model on these tiles", "measure", tiles, *as_timed) + steps
    return Decision("plain", f"The tuned kernel takes {span} times as long as {peer}", grounds, steps)


def _as_list(values: Sequence[object]) -> str:
    return json.dumps(values, separators=(",", ":"))


def _replay(result: GemmBenchResult) -> Iterator[Section]:
    replays, count = result.replay_ms.values(), sum(count for _, _, count in result.shapes)
    if not replays:
        return
    contenders = next(iter(replays))
    rows = [Row(name, [f"{times[name]:.3f}" for times in replays]) for name in contenders]
    rows += [
        Row(f"tuned / {peer}", [f"{times['tuned'] / times[peer]:.2f}" for times in replays])
        for peer in _PEERS
        if peer in contenders
    ]
    table = Table("M", list(map(str, result.replay_ms)), rows)
    floor = "The floor is modelled: the weights' bytes at the measured copy bandwidth."
    yield Section(f"Milliseconds for {count} MXFP8 GEMMs in one graph, by M", [table, floor], leads=True)


def _grouped(result: GemmBenchResult) -> Iterator[Section]:
    rows, copy = [], result.copy_gb_s
    for found in result.grouped:
        gb_s = found.read_bytes / found.tuned_us / 1e3
        times = map(figure, (found.tuned_us, found.default_us, found.peer_us))
        of_a_copy = f"{gb_s / copy:.0%}" if copy else "-"
        rows.append(Row(found.matrix, [str(found.shape.m), *times, f"{gb_s:,.0f}", of_a_copy]))
    blocks: list[str | Table] = [
        Table("weights", ["M", "tuned", "default", "peer", "GB/s", "of a copy"], rows),
        "The peer is torch._grouped_mm in bf16, or for a linear layer the native path.",
        "GB/s counts the active experts' weights. The routing is modelled.",
    ]
    if rows:
        yield Section("Microseconds for one launch", blocks, leads=True)


def _replay_chart(result: GemmBenchResult) -> Iterator[Chart]:
    replays = result.replay_ms
    if not replays:
        return
    series = []
    for name, colour in zip(next(iter(replays.values())), get_args(Colour), strict=False):
        points = [Point(str(m), times[name], f"{name}: {times[name]:.3f} ms") for m, times in replays.items()]
        series.append(Series(name, "dot", colour, points, is_joined=True))
    plot = Plot(Axis("M", "category"), Axis("milliseconds", "log"), series)
    yield Chart("All GEMMs of a step", "The floor is modelled.", [plot])


def bench_engine(result: EngineBenchResult, folder: Path) -> Findings:
    config, environment = result.config, result.environment
    bench, speeds = config.bench, result.decode_ms
    rows = [
        *(
            Row(f"ms per decode step, batch {batch}", [figure(times[batch]) for times in speeds.values()])
            for batch in bench.batches
        ),
        Row("mixed, output tokens/s", list(map(figure, result.mixed_tok_s.values()))),
        Row("weights, GB", [figure(size and size / 1e9) for size in result.weight_bytes.values()]),
        Row("ready after, s", list(map(figure, result.ready_s.values()))),
    ]
    short, long = bench.decode_outputs
    decode = f"Decode: {long} tokens less {short}, after a prompt of {bench.decode_prompt}."
    sections = [Section("Speeds", [Table("model.quantization", list(speeds), rows), decode], leads=True)]
    sections = [*_by_case(result), *sections]
    fastest = max(result.mixed_tok_s, key=result.mixed_tok_s.__getitem__)
    grounds = [
        f"The mixed workload is {bench.mixed_requests} requests of {bench.mixed_prompt} tokens in and "
        f"{bench.mixed_output} out, {bench.mixed_concurrency} at a time.",
        "Each case ran once, so no gain is stated."
        if len(speeds) == 1
        else "That is the highest of the precisions. Each ran once, so no gain is stated.",
    ]
    grounds = [*_against_vllm(result), *grounds]
    saved, precision = SavedConfig(folder, result.config_file, config), f"model.quantization={fastest}"
    headline = f"{figure(result.mixed_tok_s[fastest])} output tokens/s with {precision}"
    decision = Decision(
        "plain", headline, grounds, saved.step("Serve a workload with it", "measure", precision)
    )
    context = [f"{model_name(config.model)}; {environment.weights} weights", environment.device]
    return Findings(context, decision, sections, [], _sheet(sections))


def _speed_ups(result: EngineBenchResult, quantization: str) -> dict[str, float]:
    """Of ours over vLLM, by case. Above 1 we are faster."""
    ours, theirs = (result.by_case or {})[quantization], (result.vllm_by_case or {})[quantization]
    return {
        name: theirs[name] / ours[name] if case.is_a_step else ours[name] / theirs[name]
        for name, case in result.config.bench_cases.items()
    }


def _by_case(result: EngineBenchResult) -> Iterator[Section]:
    if not (result.by_case and (result.vllm_by_case or result.config.bench.presets)):
        return
    columns: dict[str, dict[str, str]] = {}
    for quantization, ours in result.by_case.items():
        columns[quantization] = {name: figure(value) for name, value in ours.items()}
        if theirs := (result.vllm_by_case or {}).get(quantization):
            columns[f"vLLM, {quantization}"] = {name: figure(value) for name, value in theirs.items()}
            ratios = _speed_ups(result, quantization).items()
            columns[f"speed-up, {quantization}"] = {name: f"{ratio:.2f}" for name, ratio in ratios}
    cases = result.config.bench_cases.items()
    rows = [Row(case.title, [column[name] for column in columns.values()]) for name, case in cases]
    yield Section("Each case", [Table("case", list(columns), rows)], leads=True)


def _against_vllm(result: EngineBenchResult) -> Iterator[str]:
    for quantization in result.vllm_by_case or ():
        ratios = _speed_ups(result, quantization).values()
        yield (
            f"With model.quantization={quantization}, ours ran faster than vLLM {result.vllm_version} in "
            f"{sum(ratio > 1 for ratio in ratios)} of {counted(len(ratios), 'case')}, "
            f"at {min(ratios):.2f} to {max(ratios):.2f} times its speed."
        )


def train_draft(result: TrainingResult, folder: Path) -> Findings:
    config, metrics = result.config, result.metrics
    rows, steps = [], []
    for head in result.heads:
        shares = ", ".join(f"{share:.1%}" for share in head.training_top1_by_step)
        rows.append(Row(str(head.kv_heads), [figure(head.parameters), str(head.steps), shares]))
        label = f"Measure the head with {counted(head.kv_heads, 'KV head')}"
        path = Path(head.path)
        if path.is_relative_to(config.out):  # the folder may have moved since
            path = folder / path.relative_to(config.out)
        drafting = "draft=eagle3", f"draft.path={path}"
        steps += SavedConfig(folder, result.config_file, config).step(label, "measure", *drafting) or [
            Step(label, command("measure", f"model.path={config.model.path}", *drafting))
        ]
    table = Table("KV heads", ["parameters", "steps", "top-1 on the training data, by draft step"], rows)
    sections = [Section("Heads", [table], leads=True), *_held_out(result)]
    grounds = [
        *_gains_on_held_out(result),
        f"The training data is {metrics['answers']:,} answers of {metrics['answer_tokens']:,} tokens in all.",
    ]
    if not result.held_out:
        grounds.append(
            "Agreement on that data is not acceptance on your traffic, which is still to be measured."
        )
    if result.resumed_at_step:
        grounds.append(f"The training resumed from its checkpoint at step {result.resumed_at_step:,}.")
    decision = Decision("plain", f"Trained {counted(len(rows), 'EAGLE3 head')}", grounds, steps)
    return Findings(
        [model_name(config.model), result.environment.device], decision, sections, [], _sheet(sections)
    )


def _held_out(result: TrainingResult) -> list[Section]:
    rows = []
    for draft in result.held_out:
        found = draft.acceptance
        interval = " to ".join(map(figure, (found and found.length_interval) or [None]))
        cells = [figure(found.length if found else None), interval, figure(found.rounds if found else 0)]
        rows.append(Row(draft.name, [*cells, figure(draft.output_tok_s)]))
    table = Table("draft", ["acceptance length", "95% interval", "rounds", "output tokens/s"], rows)
    remark = "Each ran once on held-out.jsonl. A step in which n-gram lookup finds nothing is no round."
    return [Section("On the held-out prompts", [table, remark], leads=True)] if rows else []


def _gains_on_held_out(result: TrainingResult) -> list[str]:
    return [
        f"On the held-out prompts, {draft.name} has an acceptance length of {figure(draft.acceptance.length)}"
        + (f": {with_interval(draft.change)} against {result.held_out[0].name}." if draft.change else ".")
        for draft in result.held_out
        if draft.is_trained and draft.acceptance
    ]


def _sheet(sections: Sequence[Section]) -> list[list[Cell]]:
    table = next(block for block in sections[0].blocks if isinstance(block, Table))
    rows: list[list[Cell]] = [[row.name, *row.cells] for row in table.rows]
    return [[table.subject, *table.headers], *rows]
