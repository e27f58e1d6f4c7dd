"""The summaries of `bench gemm` and `bench engine`."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from servetune.dashboards.parts import figure, model_name, new_table
from servetune.tuner.trials.results.benchmarks import EngineBenchResult, GemmBenchResult


def bench_gemm(result: GemmBenchResult) -> Iterator[RenderableType]:
    if result.replay_ms:
        yield from _replay(result)
    if result.grouped:
        yield from _grouped(result)


def _grouped(result: GemmBenchResult) -> Iterator[RenderableType]:
    yield Text(f"Microseconds for one launch of the grouped GEMM on {result.environment.device}", "bold")
    table = new_table("weights", "M", "tuned", "default", "peer", "GB/s", "of a copy")
    for found in result.grouped:
        gb_s, copy = found.read_bytes / found.tuned_us / 1e3, result.copy_gb_s
        times = map(figure, (found.tuned_us, found.default_us, found.peer_us))
        table.add_row(
            found.matrix,
            str(found.shape.m),
            *times,
            f"{gb_s:,.0f}",
            f"{gb_s / copy:.0%}" if copy else "-",
        )
    yield table
    yield "The peer is torch._grouped_mm in bf16, or for a linear layer the native path."
    yield "GB/s counts the active experts' weights. Operands are random, and the routing is modelled."


def _replay(result: GemmBenchResult) -> Iterator[RenderableType]:
    replays, count = result.replay_ms, sum(count for _, _, count in result.shapes)
    yield Text(f"Milliseconds for {count} MXFP8 GEMMs in one graph, on random operands", "bold")
    yield f"{result.environment.device}; {result.config.gemm.activations} activations"
    table, contenders = new_table("M", *map(str, replays)), next(iter(replays.values()))
    for name in contenders:
        table.add_row(name, *(f"{times[name]:.3f}" for times in replays.values()))
    table.add_section()
    for peer in filter(contenders.__contains__, ("cublas_bf16", "cublas_fp8", "marlin")):
        table.add_row(
            f"tuned / {peer}", *(f"{times['tuned'] / times[peer]:.2f}" for times in replays.values())
        )
    yield table
    worst = max(errors["tuned"] for errors in result.relative_error.values())
    yield f"Tuned is within {worst:.1e} of the float64 product."
    yield "The floor is modelled: the weights' bytes at the measured copy bandwidth."


def bench_engine(result: EngineBenchResult) -> Iterator[RenderableType]:
    config, environment = result.config, result.environment
    bench, speeds = config.bench, result.decode_ms
    yield Text(f"{model_name(config.model)} ({environment.weights} weights) on {environment.device}", "bold")
    table = new_table("model.quantization", *speeds)
    for batch in bench.batches:
        table.add_row(
            f"ms per decode step, batch {batch}", *(figure(times[batch]) for times in speeds.values())
        )
    table.add_row("mixed, output tokens/s", *map(figure, result.mixed_tok_s.values()))
    table.add_row("weights, GB", *(figure(size and size / 1e9) for size in result.weight_bytes.values()))
    table.add_row("ready after, s", *map(figure, result.ready_s.values()))
    yield table
    short, long = bench.decode_outputs
    yield f"Decode: {long} tokens less {short}, after a prompt of {bench.decode_prompt}."
    yield (
        f"Mixed: {bench.mixed_requests} requests of {bench.mixed_prompt} tokens in and "
        f"{bench.mixed_output} out, {bench.mixed_concurrency} at a time."
    )
