import random
from types import SimpleNamespace

import pytest
import torch

from servetune.kernels.gemm.routes import NativeGemm, TritonGemm, route_gemms
from servetune.kernels.gemm.rules import default_tile
from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.launch.timing import capture
from servetune.kernels.shapes.gemm import Shape
from servetune.runtime.drafts.ngram import NGram
from servetune.runtime.linear.layers import Linear
from servetune.runtime.models.source import ModelSource
from servetune.runtime.models.teacher_forcing import run_over
from servetune.runtime.parallel.layout import Layout
from servetune.runtime.parallel.ranks import Ranks
from servetune.runtime.scheduling.request import Request, Sampling
from servetune.runtime.tools.step_costs import HeldBatch, step_costs
from servetune.tuner.config.graph_lists import default_sizes
from some_gpus import GPUS
from tiny_models import SMOLLM2, generate, load, make_engine, random_prompts


def row_errors(actual, expected):
    return (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)


def worst_row_error(actual, expected):
    return row_errors(actual, expected).max().item()


def replay_errors(engine, prompts, over_rows=torch.max):
    """For each batch size that has a graph: its replay against the eager step, which has no padding."""
    held, errors = HeldBatch(engine, prompts), {}
    for batch in range(1, len(prompts) + 1):
        if size := engine.graphs.size_for(batch):
            replayed = engine.graphs.replay(held.rewound(batch), size).hidden[:batch].clone()
            held.rewound(batch)
            if replayed.is_cuda:
                assert torch.equal(engine.graphs.run_uncaptured(size).hidden[:batch], replayed)
            eager = engine.run_eagerly(held.rewound(batch), [1] * batch).hidden
            errors[batch] = over_rows(row_errors(replayed, eager)).item()
    return errors


@pytest.mark.parametrize(
    ("padding", "expected"), [(True, [2, 2, 4, 4, None]), (False, [None, 2, None, 4, None])]
)
def test_batches_go_to_the_smallest_graph_that_serves_them(padding, expected, checkpoints, device):
    engine = make_engine(load(checkpoints("llama"), device), graph_sizes=(4, 2), padding=padding)
    assert [engine.graphs.size_for(batch) for batch in range(1, 6)] == expected


@pytest.mark.parametrize("sizes", [(1, 2, 4, 8, 24), tuple(range(1, 21))], ids=["padded", "exact"])
@pytest.mark.parametrize(
    ("dtype", "quantized", "limit"),
    [(torch.float32, False, 1e-4), (torch.bfloat16, False, 5e-2), (torch.bfloat16, True, 5e-2)],
)
def test_replay_agrees_with_eager_at_every_size(sizes, dtype, quantized, limit, checkpoints, device):
    model = load(checkpoints("qwen3"), device, dtype, quantized)
    errors = replay_errors(make_engine(model, max_batch=20, graph_sizes=sizes), random_prompts(20))
    assert len(errors) == 20
    assert max(errors.values()) < limit


@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe"])
def test_in_fp8_most_rows_of_a_replay_agree_with_eager(name, checkpoints, device):
    """Another tile can round one input of a later layer the other way, by a whole step of FP8."""
    engine = make_engine(load(checkpoints(name), device, torch.bfloat16, "fp8"), graph_sizes=(1, 4, 8))
    errors = replay_errors(engine, random_prompts(8), torch.median)
    assert len(errors) == 8
    assert max(errors.values()) < 0.1


@pytest.mark.gpu
@pytest.mark.hub
@pytest.mark.parametrize("sizes", [default_sizes(64), range(1, 65)], ids=["padded", "exact"])
@pytest.mark.parametrize(
    ("path", "dtype", "limit"),
    [(SMOLLM2, torch.float32, 1e-4), (SMOLLM2, torch.bfloat16, 0.1), ("Qwen/Qwen3-8B", torch.bfloat16, 0.1)],
    ids=["smollm2-float32", "smollm2-mxfp8", "qwen3_8b-mxfp8"],
)
def test_replay_agrees_with_eager_on_whole_models(path, dtype, limit, sizes, device):
    model = load(path, device, dtype, dtype == torch.bfloat16, None if path == SMOLLM2 else 0)
    engine = make_engine(model, 800, max_batch=64, graph_sizes=sizes)
    errors = replay_errors(engine, random_prompts(64))
    print(f"worst row of {len(errors)} batch sizes: {max(errors.values()):.1e}")
    assert len(errors) == 64
    assert max(errors.values()) < limit


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", ["mxfp8", "nvfp4"])
def test_replay_agrees_with_eager_on_a_full_width_slice(quantization, device):
    """A rounding can change a row's experts or blocks, and so the whole row. Most rows must agree."""
    source = ModelSource("MiniMaxAI/MiniMax-M3", random_weights=True, layers=4)
    model = source.load(source.placement(torch.bfloat16, device, quantization))
    engine = make_engine(
        model, 400, 128, context=4096, max_batch=16, graph_sizes=(1, 4, 16), prefill_chunk=2048
    )
    prompts = [random.Random(seed).choices(range(200_000), k=2600 + 50 * seed) for seed in range(16)]
    errors = replay_errors(engine, prompts, torch.median)
    print(f"median row, at the worst of {len(errors)} batch sizes: {max(errors.values()):.1e}")
    assert len(errors) == 16
    assert max(errors.values()) < 0.1


@pytest.mark.gpu
def test_nccl_collectives_are_captured(tmp_path, device):
    """On one rank, which is all that one GPU allows."""
    ranks, x = Ranks.connect(Layout(), 0, str(tmp_path / "store"), device), torch.ones(4, 8, device=device)
    results = []
    graph = capture(lambda: results.append(ranks.sum_and_deal(ranks.gather(ranks.sum(2 * x)))))
    x.fill_(3)
    graph.replay()
    assert (results[-1] == 6).all()
    assert ranks.largest(1, 5) == [1, 5]


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize("pages", [200, 30], ids=["roomy", "preempting"])
def test_prefill_graphs_change_no_token(pages, temperature, checkpoints, device):
    model, prompts = load(checkpoints("qwen3"), device), random_prompts(12)
    settings, sampling = {"pages": pages, "prefill_chunk": 24}, Sampling(temperature)
    engine = make_engine(model, prefill_graphs=(8, 24), **settings)
    expected = generate(make_engine(model, **settings), prompts, 20, sampling=sampling)
    assert generate(engine, prompts, 20, sampling=sampling) == expected
    assert 0 < engine.counts.prefill_replays < engine.counts.prefill  # decoding rows push some past 24
    held = sum(steps for tokens, steps in engine.counts.prefill_by_tokens.items() if tokens <= 24)
    assert (held, engine.counts.prefill_by_tokens.total()) == (
        engine.counts.prefill_replays,
        engine.counts.prefill,
    )
    assert (engine.counts.preemptions > 0) == (pages == 30)


def test_a_step_takes_the_prefill_graph_with_the_fewest_tokens_and_rows(checkpoints):
    model = load(checkpoints("llama"), torch.device("cpu"))
    graphs = make_engine(model, max_batch=300, prefill_graphs=(80, 512)).prefill_graphs
    shapes = {
        (64, 64): (80, 64, 0),
        (65, 65): (80, 80, 0),
        (1, 81): (512, 64, 0),
        (65, 81): (512, 256, 0),
        (257, 300): (512, 300, 0),
        (2, 513): None,
    }
    assert {step: graphs.shape_for(*step, 0) for step in shapes} == shapes


@pytest.mark.parametrize("draft", [None, "ngram"])
def test_prefill_graphs_of_few_and_of_many_rows_take_turns(draft, checkpoints, device):
    model, prompts = load(checkpoints("qwen3"), device), [p[:3] * 2 for p in random_prompts(180)]
    settings = {"pages": 1200, "max_batch": 90, "prefill_chunk": 90}
    expected = generate(make_engine(model, **settings), prompts, 12)
    drafting = {"drafter": NGram(1, 3), "draft_length": 2} if draft else {}
    engine = make_engine(model, prefill_graphs=(128, 384), **settings, **drafting)
    shapes, replay = [], engine.prefill_graphs.replay
    engine.prefill_graphs.replay = lambda *step: shapes.append(step[-1]) or replay(*step)
    assert generate(engine, prompts, 12) == expected
    assert len(shapes) == engine.counts.prefill
    assert {shape.rows for shape in shapes} == {64, 90}


@pytest.mark.parametrize("backend", ["native", "triton"])
def test_rounding_activations_inside_the_ops_changes_no_value(backend, checkpoints, monkeypatch, device):
    model = load(checkpoints("qwen3"), device, torch.bfloat16, quantized=True)
    tokens = torch.tensor([random_prompts(1)[0]], dtype=torch.int32, device=device)

    def hidden(activations):
        gemm = route_gemms(backend, activations, {}, model.dtype, device).eager
        return run_over(model, tokens, gemm, model.dtype)[0]

    fused = hidden("mxfp8")
    assert not torch.equal(fused, hidden("bf16"))
    monkeypatch.setattr(Linear, "takes_mxfp8", lambda *_: False)
    assert torch.equal(fused, hidden("mxfp8"))


def test_step_costs_cover_sizes_that_the_pool_cannot_fill(checkpoints, device):
    engine = make_engine(load(checkpoints("llama"), device), pages=20, graph_sizes=(1, 5, 12))
    costs = step_costs(engine, random_prompts(8))
    assert list(costs) == [1, 5, 12]
    assert min(costs.values()) > 0


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_without_a_gpu_the_backend_falls_back_and_says_why(backend):
    routes = route_gemms(backend, "mxfp8", {}, torch.bfloat16, torch.device("cpu"))
    assert routes.in_graphs == routes.eager == NativeGemm("mxfp8")
    assert routes.fallback == "the Triton GEMM needs a GPU"


@pytest.mark.parametrize("fault", [None, "it failed"])
def test_another_gpu_falls_back_only_if_its_default_tiles_fail(fault, monkeypatch):
    monkeypatch.setattr("servetune.kernels.gemm.routes.describe_gpu", lambda _: GPUS["A100"])
    monkeypatch.setattr("servetune.kernels.gemm.routes.default_tiles_fault", lambda *_: fault)
    routes = route_gemms("auto", "bf16", {}, torch.bfloat16, torch.device("cuda"))
    assert (type(routes.in_graphs), routes.fallback) == (NativeGemm if fault else TritonGemm, fault)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "in_graphs", "eager"),
    [
        ("auto", TritonGemm, NativeGemm),
        ("triton", TritonGemm, TritonGemm),
        ("native", NativeGemm, NativeGemm),
    ],
)
def test_auto_uses_the_triton_gemm_in_graphs_only(backend, in_graphs, eager, device):
    routes = route_gemms(backend, "bf16", {}, torch.bfloat16, device)
    assert (type(routes.in_graphs), type(routes.eager), routes.fallback) == (in_graphs, eager, None)


@pytest.mark.gpu
def test_graphs_launch_the_tables_tiles_and_defaults_elsewhere(checkpoints, device):
    model = load(checkpoints("llama"), device, torch.bfloat16, quantized=True)
    shape, tile = Shape(8, 256, 96), Tile("diagonal", 8, 64, 1, 3, 4, 2)
    engine = make_engine(model, graph_sizes=(4,), activations="mxfp8", tiles={shape: tile})
    assert all(len(tokens) == 8 for tokens in generate(engine, random_prompts(4), 8))
    launched = engine.gemms.in_graphs.launched
    assert launched.pop(shape) == tile
    assert len(launched) == 3
    assert all(used == default_tile(other, engine.gemms.in_graphs.gpu) for other, used in launched.items())


@pytest.mark.gpu
def test_a_graph_that_differs_from_eager_execution_is_not_timed(checkpoints, monkeypatch, device):
    model = load(checkpoints("llama"), device)
    engine, forward = make_engine(model, graph_sizes=(2,)), model.forward
    monkeypatch.setattr(model, "forward", lambda *arguments: (forward(*arguments)[0].flip(1), []))
    with pytest.raises(RuntimeError, match="size 2 differs from eager"):
        step_costs(engine, random_prompts(2))


def test_the_hosts_time_for_a_step_counts_its_caller_but_not_its_wait_for_the_device(
    checkpoints, monkeypatch
):
    engine = make_engine(load(checkpoints("llama"), torch.device("cpu")), graph_sizes=(4,))
    engine.overlap, clock = True, [0.0]

    def spend(seconds):
        clock[0] += seconds

    monkeypatch.setattr("servetune.runtime.engine.loop.time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr("servetune.runtime.engine.loop._Launched.wait", lambda _: spend(1))
    for prompt, tokens in zip(random_prompts(3), (4, 8, 12), strict=True):
        engine.submit(Request(prompt, tokens))
    while not engine.idle:
        engine.step()
        spend(0.002)
    assert engine.counts.host_ms_by_batch == pytest.approx({1: 2, 2: 2, 3: 2})
