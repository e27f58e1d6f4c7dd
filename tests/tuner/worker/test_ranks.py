"""Tensor, expert and attention-data parallelism, on gloo ranks."""

import json
import os
import shutil
import signal
import threading
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.processes.worker import Worker
from servetune.tuner.trials.trial import Trial
from tiny_heads import PROMPTS, TOKENS
from tiny_models import edit_json, reference_model, transformers_greedy

pytestmark = pytest.mark.thorough

M3 = "minimax_m3_vl_text"
_single = {}


def layout(tp, ep=1, dp=False, section="parallel"):
    return [f"{section}.tp={tp}", f"{section}.ep={ep}", f"{section}.attention_dp={dp}"]


def handing_over(context, generation, *more):
    paging = ["context.page_size=8", "context.max_batch=2", "context.prefill_chunk=20"]
    return ["arm=disaggregated", *layout(*context, section="context"), *layout(*generation), *paging, *more]


@pytest.fixture
def tiny(servetune, checkpoints, moe_heads):
    Path("p.jsonl").write_text("".join(json.dumps({"prompt_token_ids": p}) + "\n" for p in PROMPTS[:5]))
    workload = ["workload.path=p.jsonl", f"workload.max_tokens={TOKENS}", "workload.ignore_eos=true"]
    # Three clients leave a rank idle at first, and others later.
    engine = [
        "workload.concurrency=3",
        "engine.prefill_chunk=16",
        "graphs.batch_sizes=[1,2]",
        "kv.page_size=4",
    ]

    def arguments(name):
        draft = [f"draft.path={moe_heads(name)}"] if name in (M3, "qwen3_moe") else []
        return [f"model.path={checkpoints(name)}", *draft, *workload, *engine]

    return arguments


@pytest.fixture
def served(configs):
    def serve(*arguments):
        (config,) = configs(*arguments)
        with closing(Worker(config.kernel_cache)) as worker:
            backend = BuiltinBackend(worker, config.worker.timeout_s)
            backend.claim_device("cpu")
            backend.load(config)
            return backend.measure(Trial(config), lambda _: None)

    return serve


def tokens_and_accepted(run):
    return [(r.output_token_ids, [one.accepted for one in r.rounds]) for r in run.requests]


@pytest.mark.parametrize(
    ("name", "shared", "ranks"),
    [
        (M3, [], layout(2)),
        (M3, [], layout(4, 2)),
        (M3, [], [*layout(4, 4, True), "graphs.padding=false"]),
        (M3, [], [*layout(2, 1, True), "engine.prefill_graphs=[8,16]", "graphs.batch_sizes=[]"]),
        (M3, [], handing_over((1,), (1,))),
        (M3, [], handing_over((4, 4), (2, 2, True), "draft.kv=unified")),
        (M3, [], handing_over((2, 2, True), (4, 1), "engine.max_batch=2")),
        (M3, ["model.quantization=nvfp4", "probes.logit_requests=2"], layout(4, 2)),
        (M3, ["model.random_weights=true", "workload.temperature=0.7"], layout(2, 2)),
        ("qwen3_moe", [], handing_over((2, 2), (4, 4, True))),
        ("llama_biased_tied", [], layout(2)),
        ("llama_biased_tied", [], layout(2, 1, True)),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(v.split(".")[-1] for v in value[:7]),
)
def test_ranks_give_the_single_ranks_tokens_and_acceptance(name, shared, ranks, tiny, served, checkpoints):
    if (key := (name, *shared)) not in _single:
        _single[key] = served(*tiny(name), *shared)
        if not shared:
            expected = transformers_greedy(reference_model(checkpoints(name)), PROMPTS[:5], TOKENS)
            assert [request.output_token_ids for request in _single[key].requests] == expected
    single, run = _single[key], served(*tiny(name), *shared, *ranks)
    assert tokens_and_accepted(run) == tokens_and_accepted(single)
    assert run.figures.get("logit_kl", 0) == pytest.approx(single.figures.get("logit_kl", 0), rel=1e-3)
    if name == M3 and not shared:
        assert sum(sum(accepted) for _, accepted in tokens_and_accepted(run)) > 20
    if ranks == layout(4, 2):  # one of the two KV heads, and the one index key; one of the head's four
        assert (run.kv.target_bytes_per_token, run.kv.draft_bytes_per_token) == (
            4 * (3 * 64 + 2 * 16),
            4 * 64,
        )


def test_tune_and_bench_engine_run_on_ranks(tiny, servetune, result, checkpoints):
    search = [
        "search.trials=2",
        "search.confirm_repeats=2",
        "search.draft_lengths=[3]",
        "workload.max_tokens=6",
    ]
    assert (
        servetune("tune", *tiny(M3), *search, "parallel.ep=2", "parallel.attention_dp=true", "out=t").code
        == 0
    )
    stored = result("t")
    assert stored["config"]["parallel"] == {"tp": 2, "ep": 2, "attention_dp": True}
    assert set(stored["graphs"]["histogram"]) <= {"1", "2"}  # of the busier rank, which has two of three
    assert stored["metrics"]["output_tok_s"] == 2 * stored["metrics"]["output_tok_s_per_gpu"]
    sizes = [
        "bench.batches=[2]",
        "bench.decode_prompt=4",
        "bench.decode_outputs=[1,24]",
        "bench.mixed_requests=2",
    ]
    sizes += ["bench.mixed_prompt=4", "bench.mixed_output=2", f"model.path={checkpoints('llama')}"]
    assert servetune("bench", "engine", *sizes, "parallel.tp=2", "model.quantization=none", "out=b").code == 0


def listening_workers():
    """Those that hold a gloo connection, oldest first."""
    found = []
    for process in psutil.process_iter():
        try:
            if (
                process.cwd() == str(Path.cwd())
                and process.pid != os.getpid()
                and process.net_connections("tcp")
            ):
                found.append(process)
        except psutil.Error:
            pass
    return sorted(found, key=lambda process: process.pid)


@pytest.mark.parametrize(
    ("ranks", "count", "victim", "named"),
    [
        (layout(4, 4, True), 4, 2, "rank 2 of 4 died"),
        (layout(2), 2, 0, "worker died"),
        (handing_over((2,), (2,)), 4, 3, "rank 1 of 2 died"),
    ],
)
def test_a_rank_that_dies_ends_the_run_and_leaves_no_process(ranks, count, victim, named, tiny, servetune):
    workers = []

    def kill_while_serving():
        while len(workers) < count or not Path("run").exists():
            workers[:] = listening_workers()
            time.sleep(0.2)
        time.sleep(0.5)
        workers[victim].send_signal(signal.SIGKILL)

    arguments = [*tiny(M3), *ranks, "workload.max_tokens=900", "out=run"]
    threading.Thread(target=kill_while_serving, daemon=True).start()
    outcome = servetune("measure", *arguments)
    assert (outcome.code, named in outcome.stderr, "Traceback" in outcome.stderr) == (1, True, False), (
        outcome.stderr
    )
    _, alive = psutil.wait_procs(workers, timeout=10)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_a_death_that_no_collective_reports_is_found_and_the_ranks_are_replaced(tiny, configs):
    """Under NCCL every death is of this kind."""
    (config,) = configs(*tiny("llama"), *layout(2))
    with closing(Worker(config.kernel_cache)) as worker:
        backend = BuiltinBackend(worker, config.worker.timeout_s)
        backend.claim_device("cpu")
        backend.load(config)
        leader, follower = listening_workers()
        follower.kill()
        assert psutil.wait_procs([leader], timeout=60)[1] == []
        assert backend.measure(Trial(config), lambda _: None).reason == "the rank 1 of 2 died"
        assert len(backend.measure(Trial(config), lambda _: None).requests) == 5


@pytest.mark.parametrize(
    ("arguments", "fragments"),
    [
        (["parallel.tp=3"], ["parallel.tp=3", "64 attention heads", "Choose from 1, 2, 4, 8, 16, 32, 64."]),
        (["parallel.ep=3", "parallel.tp=4"], ["parallel.ep", "Choose from 1, 2, 4."]),
        (
            ["parallel.ep=6", "parallel.attention_dp=true"],
            ["parallel.ep=6", "128 experts", "Choose from 1, 2."],
        ),
        (["arm=disaggregated", "context.tp=5"], ["context.tp=5", "Choose from 1, 2, 4, 8"]),
        (["parallel.tp=64", "model.quantization=mxfp8"], ["blocks of 32", "Choose from 1, 2, 4, 8, 16, 32."]),
        (["model.dtype=bfloat16"], ["needs at least 852."]),
        (["model.quantization=nvfp4", "model.dtype=bfloat16"], ["needs at least 24", "248.9 for weights"]),
        (["model.layers=61"], ["model.layers", "has 60"]),
    ],
)
def test_what_cannot_be_divided_or_held_is_refused_before_loading(arguments, fragments, servetune):
    outcome = servetune("measure", "model=minimax_m3", "model.random_weights=true", *arguments, "out=run")
    outcome.assert_refused(*fragments)
    assert not Path("run").exists()


def test_a_head_must_divide_too(tiny, servetune, heads):
    edit_json(shutil.copytree(heads / "gqa", Path("head")) / "config.json", num_key_value_heads=3)
    outcome = servetune("measure", *tiny("llama"), "draft.path=head", "parallel.tp=2")
    outcome.assert_refused("with this head", "3 KV heads", "Choose from 1.")


def test_the_presets_are_the_two_arms(configs):
    (one,), (two,) = (
        configs(f"experiment=m3_{arm}", device="cuda") for arm in ("aggregated", "disaggregated")
    )
    assert [
        (s.layout.tp, s.layout.ep, s.layout.attention_dp) for s in (*one.placements, *two.placements)
    ] == [
        (4, 4, False),
        (4, 4, True),
        (4, 4, False),
    ]
    assert (one.draft.kv, one.kv.dtype, one.gpus) == ("separate", "bfloat16", set(range(4)))
    assert (two.draft.kv, two.kv.dtype, two.gpus) == ("unified", "fp8", set(range(8)))
    (other,) = configs("experiment=m3_disaggregated", "model=minimax_m3_mxfp8")
    assert (two.model.path, other.model.path) == ("nvidia/MiniMax-M3-NVFP4", "MiniMaxAI/MiniMax-M3-MXFP8")
