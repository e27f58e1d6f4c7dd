from pathlib import Path

import pytest

from servetune.tuner.commands.bench_gemm import minimax_m3
from servetune.tuner.trials.measurement import RequestRecord
from servetune.tuner.trials.trial import Trial
from servetune.tuner.worker import engine_bench
from tiny_models import outline

SMALL_ENGINE_BENCH = [
    *(
        "bench.batches=[1,3]",
        "bench.decode_prompt=8",
        "bench.decode_outputs=[2,150]",
        "bench.mixed_requests=4",
    ),
    *("bench.mixed_concurrency=2", "bench.mixed_prompt=20", "bench.mixed_output=3", "engine.max_batch=4"),
]


@pytest.mark.parametrize(("tp", "gigabytes"), [(1, 10.65), (4, 10.65 / 4)])
def test_minimax_m3_has_240_gemms(tp, gigabytes):
    assert sum(count for _, _, count in minimax_m3(tp)) == 240
    assert sum(n * k * count * 33 / 32e9 for n, k, count in minimax_m3(tp)) == pytest.approx(
        gigabytes, abs=0.01
    )


def test_a_models_shapes_need_none_of_its_weights():
    shapes = {(shape.n, shape.k): count for shape, count in outline("Qwen/Qwen3-8B")[0].gemms().items()}
    assert shapes == {(6144, 4096): 36, (4096, 4096): 36, (24576, 4096): 36, (4096, 12288): 36}


def test_the_named_model_and_quantization_choose_what_is_benchmarked(configs):
    (plain,), (named,) = configs(), configs("model=qwen3_8b", "model.quantization=mxfp8")
    assert (plain.bench.shapes, plain.bench.quantizations) == ("minimax_m3_tp1", ("none", "mxfp8"))
    assert (named.bench.shapes, named.bench.quantizations) == ("model", ("mxfp8",))


def test_bench_gemm_needs_a_gpu(servetune):
    servetune("bench", "gemm").assert_refused("needs a CUDA GPU")


@pytest.mark.gpu
def test_bench_gemm_times_every_contender(servetune, checkpoints, result, device):
    model = f"model.path={checkpoints('llama')}"
    outcome = servetune("bench", "gemm", model, "bench.rows=[1,40]", "search.tile_trials=2", "out=run")
    assert outcome.code == 0, outcome.stderr
    stored = result("run")
    assert stored["shapes"] == [[160, 96, 3], [96, 96, 3], [256, 96, 3], [96, 128, 3]]
    contenders = {"tuned", "default", "mxfp8_activations", "native", "cublas_bf16", "cublas_fp8", "floor"}
    assert {m: set(times) - {"marlin"} for m, times in stored["replay_ms"].items()} == {
        "1": contenders,
        "40": contenders,
    }


@pytest.mark.thorough
def test_bench_engine_reports_each_quantization(servetune, checkpoints, result, mlflow_runs, device):
    outcome = servetune(
        "bench", "engine", f"model.path={checkpoints('llama')}", *SMALL_ENGINE_BENCH, "out=run"
    )
    assert outcome.code == 0, outcome.stderr
    stored, (run,) = result("run"), mlflow_runs()
    assert {name: list(times) for name, times in stored["decode_ms"].items()} == {
        "none": ["1", "3"],
        "mxfp8": ["1", "3"],
    }
    assert run.data.metrics["decode_ms/mxfp8/3"] == stored["decode_ms"]["mxfp8"]["3"] > 0
    assert run.data.metrics["mixed_tok_s/none"] == stored["mixed_tok_s"]["none"] > 0
    if device.type == "cuda":
        assert stored["weight_bytes"]["mxfp8"] < 0.8 * stored["weight_bytes"]["none"]
    assert ("do not carry over" in outcome.stdout) == (device.type == "cpu")


def test_the_prompts_time_cancels_out_of_a_decode_step(configs, checkpoints, monkeypatch):
    def modelled_clients(engine, conversations, concurrency, report):
        opening = conversations[0].opening
        seconds = 0.5 * len(opening.prompt) + 1e-3 * (5 + concurrency) * opening.max_tokens
        return [RequestRecord([], [], 0, 0, seconds * len(conversations) / concurrency)]

    monkeypatch.setattr(engine_bench, "run_clients", modelled_clients)
    monkeypatch.setattr("gc.freeze", lambda: None)
    (config,) = configs(f"model.path={checkpoints('llama')}", *SMALL_ENGINE_BENCH)
    speed = engine_bench.EngineBench(print).run(Trial(config))
    assert speed.decode_ms == pytest.approx({1: 6, 3: 8})
    assert speed.mixed_tok_s == pytest.approx(4 * 3 / (2 * 10.021))


@pytest.mark.parametrize("caches", [False, True])
def test_bench_engine_times_the_prefix_cache_and_never_hits_it(caches, configs, checkpoints, monkeypatch):
    real_clients, hits = engine_bench.run_clients, []

    def watched_clients(engine, conversations, concurrency, report):
        records = real_clients(engine, conversations, concurrency, report)
        hits.extend(record.cached_tokens for record in records)
        if conversations[0].opening.max_tokens == 3:  # the last pass, whose last prompt is sent again
            hits.append(real_clients(engine, conversations[-1:], 1, report)[0].cached_tokens)
        return records

    monkeypatch.setattr(engine_bench, "run_clients", watched_clients)
    monkeypatch.setattr("gc.freeze", lambda: None)
    model, cache = f"model.path={checkpoints('llama')}", f"kv.prefix_cache={caches}"
    (config,) = configs(model, *SMALL_ENGINE_BENCH, "bench.decode_prompt=20", "kv.page_size=16", cache)
    engine_bench.EngineBench(lambda _: None).run(Trial(config))
    assert not any(hits[:-1])
    assert (hits[-1] or 0) == (16 if caches else 0)


@pytest.mark.parametrize(
    ("arguments", "fragments"),
    [
        (["draft=gqa"], ["draft=none"]),
        (["arm=disaggregated"], ["arm=aggregated"]),
        (["bench.batches=[1,128]"], ["engine.max_batch", "128"]),
        (["bench.decode_outputs=[9,9]"], ["bench.decode_outputs"]),
        (["bench.quantizations=[int4]"], ["bench.quantizations:", "none, fp8, mxfp8 and nvfp4"]),
        (["bench.presets=[prefil]"], ["bench.presets:", "prefill"]),
        (["bench.presets=all"], ["engine.max_batch", "256"]),
        (["bench.vllm=true"], ["not installed", "bench.vllm_python"]),
        (["bench.vllm_python=nowhere/python"], ["nowhere/python is no program"]),
        (["bench.vllm_python=python3", "bench.vllm=false"], ["no effect"]),
        (["bench.shapes=minimax"], ["bench.shapes:", "minimax_m3_tp4"]),
        (["bench.shapes=[[8,40,1]]"], ["bench.shapes:", "divisible by 32"]),
    ],
)
def test_bad_benchmark_settings(arguments, fragments, servetune):
    servetune("bench", "engine", *arguments).assert_refused(*fragments)
    assert not any(Path().iterdir())


def test_bench_engine_refuses_requests_that_the_model_cannot_hold(servetune, checkpoints):
    model = f"model.path={checkpoints('llama')}"
    servetune("bench", "engine", model).assert_refused("1280 tokens", "limit of 1024")
    assert not any(Path().iterdir())
