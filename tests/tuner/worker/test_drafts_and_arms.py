"""Whole commands with a draft, on both arms and under both faults, with tiny trained heads."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.processes.worker import Worker
from servetune.tuner.trials.trial import Trial
from tiny_heads import PROMPTS, TOKENS

pytestmark = pytest.mark.thorough

COLLAPSE = ["fault=small_graph_draft_kv", "arm=disaggregated", "workload.concurrency=2"]


@pytest.fixture
def tiny(servetune, checkpoints, heads):
    Path("p.jsonl").write_text("".join(json.dumps({"prompt_token_ids": prompt}) + "\n" for prompt in PROMPTS))
    workload = ["workload.path=p.jsonl", f"workload.max_tokens={TOKENS}", "workload.ignore_eos=true"]
    return [
        f"model.path={checkpoints('llama')}",
        "model.dtype=float32",
        f"draft.path={heads / 'gqa'}",
        *workload,
    ]


def test_every_arm_kv_path_head_and_graph_size_gives_the_same_counts(tiny, configs, heads, device):
    (config,) = configs(*tiny, "context.page_size=8", "context.max_batch=2", "context.prefill_chunk=20")
    config = config.changed({"device": device.type})
    with closing(Worker(config.kernel_cache)) as worker:
        backend = BuiltinBackend(worker, config.worker.timeout_s)
        backend.claim_device(device.type)
        backend.load(config)

        def served(changes):
            measurement = backend.measure(Trial(config.changed(changes), base=config), lambda _: None)
            outputs = [request.output_token_ids for request in measurement.requests]
            return measurement, outputs, [[one[:2] for one in r.rounds] for r in measurement.requests]

        # A run that is given up leaves both roles fit for the next.
        one_by_one = Trial(
            config.changed({"arm.name": "disaggregated", "workload.concurrency": 1}), base=config
        )
        assert backend.measure(one_by_one, lambda _: None, give_up_after_s=0.002).pruned
        _, plain, _ = served({"draft.name": "none"})
        for head, kv_heads in (("gqa", 2), ("mha", 6)):
            counts = []
            for arm in ("aggregated", "disaggregated"):
                for kv in ("separate", "unified"):
                    for size, concurrency in ((1, 1), (2, 2), (4, 3)):
                        paths = {"draft.path": str(heads / head), "arm.name": arm, "draft.kv": kv}
                        graphs = {"graphs.batch_sizes": [size], "workload.concurrency": concurrency}
                        measurement, outputs, rounds = served(paths | graphs)
                        assert outputs == plain
                        assert list(measurement.steps.replays_by_size) == [size]
                        counts.append(rounds)
            assert counts == counts[:1] * 12
            per_token = 2 * (3 * 2 + kv_heads) * 16 * 4
            assert measurement.figures["transfer_bytes"] == per_token * sum(map(len, PROMPTS))
            assert measurement.figures["transfer_ms"] > 0
            assert measurement.kv.draft_bytes_per_token == 2 * kv_heads * 16 * 4

        # A small pool makes the generation role preempt, and prefill again by itself.
        for extra in ({"workload.temperature": 0.5}, {"kv.dtype": "fp8", "workload.concurrency": 1}, {}):
            changes = extra | {"kv.pages": 8, "kv.page_size": 12, "workload.warm_up": 0}
            measurement, outputs, _ = served(changes | {"arm.name": "disaggregated"})
            assert outputs == served(changes)[1]
        assert measurement.steps.preemptions


def test_a_reference_passes_a_healthy_run_and_fails_the_collapse(tiny, servetune, result):
    probes = ["probes.logit_requests=4", "gates.min_logit_agreement=1"]
    assert servetune("measure", *tiny, *probes, "gates.record=healthy", "out=first").code == 0
    first = result("first")
    assert (first["provisional"], first["metrics"]["logit_kl"]) == (True, pytest.approx(0, abs=1e-6))
    assert first["metrics"]["acceptance_length"] == pytest.approx(1 + sum(first["acceptance"]["by_position"]))

    sweep = ["-m", "graphs.batch_sizes=[1,2,4],[4]", "gates.reference=healthy", "out=sweep"]
    outcome = servetune("measure", *tiny, *COLLAPSE, *sweep)
    assert (outcome.code, "Injected fault" in outcome.stdout) == (3, True)
    broken, padded = result("sweep/0"), result("sweep/1")
    failed = {gate["name"] for gate in broken["gates"] if not gate["passed"]}
    assert failed >= {"acceptance_length", "acceptance_length/2"}
    junit = ElementTree.parse("sweep/0/junit.xml")
    assert {case.get("name") for case in junit.iter("testcase") if len(case)} == failed
    assert {gate["graph_size"] for gate in padded["gates"] if gate["passed"]} >= {None, 4}
    assert all(gate["passed"] for gate in padded["gates"])
    assert not padded["provisional"]
    assert Path("sweep/0/outputs.jsonl").read_text() == Path("first/outputs.jsonl").read_text()
    servetune("measure", *tiny, "gates.reference=sweep/1").assert_refused("fault=small_graph_draft_kv")
    servetune("measure", *tiny, "gates.reference=first", "draft.length=2").assert_refused("draft.length=3")


@pytest.mark.parametrize(
    ("fault", "conditions", "remedy"),
    [
        (
            "small_graph_draft_kv",
            ["graphs.batch_sizes", "arm", "draft"],
            ["graphs.batch_sizes=[4,8]", "graphs.padding=true"],
        ),
        ("drop_draft_kv", ["arm"], ["arm=aggregated"]),
        ("none", [], []),
    ],
)
def test_diagnose_names_the_cause(fault, conditions, remedy, tiny, servetune, result, heads):
    other_head = f"diagnose.other_head={heads / 'mha'}"
    outcome = servetune(
        "diagnose", *tiny, *COLLAPSE[1:], f"fault={fault}", "engine.max_batch=8", other_head, "out=o"
    )
    assert outcome.code == 0, outcome.stderr
    found = result("o")
    assert (found["conditions"], found["remedy"]) == (conditions, remedy), outcome.stdout
    assert found["cause"] == (conditions[0] if conditions else None)


def test_a_gate_and_diagnose_see_drafts_that_resume_on_blank_kv(tiny, servetune, result):
    rows = ({"prompt_token_ids": p, "max_tokens": TOKENS if n else 12} for n, p in enumerate(PROMPTS))
    Path("p.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    paused = [*tiny, "draft.schedule=[[9,3],[64,0]]", "workload.concurrency=10"]  # until the short one ends
    assert servetune("measure", *paused, "out=first").code == 0
    assert servetune("measure", *paused, "gates.reference=first", "kv.page_size=8", "out=same").code == 0
    assert "acceptance_length/resumed" in {gate["name"] for gate in result("same")["gates"]}
    broken = [*paused, "fault=paused_draft_kv"]
    assert servetune("measure", *broken, "gates.reference=first", "out=broken").code == 3
    assert "acceptance_length/resumed" in {g["name"] for g in result("broken")["gates"] if not g["passed"]}
    assert servetune("diagnose", *broken, "out=found").code == 0
    assert result("found")["cause"] == "draft.schedule"


def test_tune_steers_clear_of_a_fault_that_it_is_not_told_of(tiny, servetune, result):
    outcome = servetune("tune", *tiny, *COLLAPSE, "search.confirm_repeats=2", "out=o")
    assert outcome.code == 0, outcome.stderr
    tuned, best = result("o"), yaml.safe_load(Path("o/best.yaml").read_text())
    assert (tuned["verdict"], tuned["trials"][0]["feasible"]) == ("improved", False)
    assert min(best["graphs"]["batch_sizes"]) > 2
    assert "fault" not in best
    assert len({trial["draft_length"] for trial in tuned["trials"]}) > 1


def test_tune_writes_no_best_config_when_no_trial_passes(tiny, servetune, result):
    floor = ["gates.min_acceptance_rate=1", "search.trials=2", "search.draft_lengths=[]"]
    assert servetune("tune", *tiny, *floor, "out=o").code == 3
    assert result("o")["verdict"] == "infeasible"
    assert (Path("o/best.yaml").exists(), Path("o/junit.xml").exists()) == (False, True)


def test_train_draft_saves_heads_that_serve_conversations(servetune, checkpoints, result, device):
    model = f"model.path={checkpoints('qwen3')}"
    budget = ["train.max_prompts=6", "train.max_tokens=12", "train.samples=2", "train.epochs=3"]
    servetune("train-draft", model, "train.kv_heads=[4]").assert_refused("1, 2, 3, 6")
    outcome = servetune("train-draft", model, *budget, "out=o")
    assert outcome.code == 0, outcome.stderr
    (head,) = result("o")["heads"]
    assert (head["kv_heads"], result("o")["metrics"]["answers"]) == (2, 12)
    assert servetune("export-draft", model, f"draft.path={head['compact_path']}", "out=full").code == 0

    Path("q.csv").write_text("Two?,1,2,3,4,B\nOne?,1,2,3,4,A\n")
    workload = [
        "workload=mt_bench",
        "workload.requests=2",
        "workload.max_tokens=5",
        "workload.ignore_eos=true",
    ]
    probes = ["model.quantization=mxfp8", "probes.logit_requests=4", "probes.multiple_choice=q.csv"]
    outcome = servetune("measure", model, "draft.path=full/head", *workload, *probes, "out=m")
    assert outcome.code == 0, outcome.stderr
    first, second, _, _ = map(json.loads, Path("m/outputs.jsonl").read_text().splitlines())
    history = first["prompt_token_ids"][:-1], first["output_token_ids"]  # the template ends a prompt with ">"
    assert second["prompt_token_ids"][: len(history[0])] == history[0]
    assert second["prompt_token_ids"][len(history[0]) + 1 :][:5] == history[1]
    assert result("m")["metrics"]["logit_kl"] > 1e-3
    assert result("m")["metrics"]["choice_accuracy"] in (0, 0.5, 1)


def test_a_head_for_another_target_exits_with_2(servetune, checkpoints):
    servetune("measure", f"model.path={checkpoints('llama')}", "draft=gqa").assert_refused(
        "draft=gqa", "576", "96"
    )


def children(pid):
    return [int(n) for file in Path(f"/proc/{pid}/task").glob("*/children") for n in file.read_text().split()]


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


@pytest.mark.parametrize("victim", ["context role", "worker"])
@pytest.mark.exhaustive("worker")
def test_a_role_that_dies_ends_the_run_and_leaves_no_process(victim, checkpoints, tmp_path, device):
    endless = [
        "workload=synthetic",
        "workload.requests=100000",
        "workload.prompt_tokens=8",
        "arm=disaggregated",
    ]
    command = [sys.executable, "-m", "servetune", "measure", f"model.path={checkpoints('llama')}", *endless]
    command += [f"home={tmp_path}", f"out={tmp_path / 'o'}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tuner:
        try:
            while not (tmp_path / "mlflow.db").exists():
                assert tuner.poll() is None, tuner.stderr.read()
                time.sleep(0.1)
            time.sleep(2)  # any moment will do; this aims at the middle of serving
            (generation,) = children(tuner.pid)
            context = min(children(generation))  # any later one is a compiler
            os.kill(context if victim == "context role" else generation, signal.SIGKILL)
            stderr = tuner.communicate(timeout=120)[1]  # every role holds this pipe open while it lives
        finally:
            tuner.kill()
    assert (tuner.returncode, f"the {victim} died (Killed)" in stderr) == (1, True), stderr
    assert "Traceback" not in stderr
    time.sleep(0.5)
    assert is_gone(generation)
    assert is_gone(context)
