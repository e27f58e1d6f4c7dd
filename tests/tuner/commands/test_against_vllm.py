"""`bench engine` beside a stand-in for vLLM's Python interface. test_real_vllm.py has the real one."""

import json
import sys
from pathlib import Path

import pytest

from servetune.tuner.config.bench_cases import PRESETS, Case, Pass

SMALL = [
    *("bench.batches=[3]", "bench.decode_prompt=8", "bench.decode_outputs=[2,150]", "bench.mixed_requests=4"),
    *("bench.mixed_concurrency=2", "bench.mixed_prompt=20", "bench.mixed_output=3", "engine.max_batch=4"),
]
# Its clock moves by 2 ms in a step, and by 1 ms for each token of a prompt.
STAND_IN = """
import json, time
from types import SimpleNamespace as Plain

__version__, SamplingParams, clock = "9.9", Plain, [0.0]
sampling_params = Plain(RequestOutputKind=Plain(FINAL_ONLY=2))
time.perf_counter = lambda: clock[0]

class LLM:
    def __init__(self, **settings):
        print("settings", json.dumps(settings))
        if settings["quantization"] == "mxfp8":
            raise ValueError("no such method here")
        self.llm_engine, self.running, self.model_config = self, [], Plain(get_vocab_size=lambda: 50)

    def add_request(self, name, prompt, sampling):
        clock[0] += 1e-3 * len(prompt["prompt_token_ids"])
        self.running.append(Plain(outputs=[Plain(token_ids=[])], wanted=sampling.max_tokens))

    def step(self):
        clock[0] += 2e-3
        for request in (stepped := self.running):
            request.outputs[0].token_ids.append(0)
            request.finished = len(request.outputs[0].token_ids) == request.wanted
        self.running = [request for request in stepped if not request.finished]
        return stepped
"""


@pytest.mark.thorough
def test_both_run_the_same_cases(servetune, checkpoints, result, mlflow_runs, tmp_path):
    (tmp_path / "peer").mkdir()
    (tmp_path / "peer/vllm.py").write_text(STAND_IN)
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\nPYTHONPATH={tmp_path}/peer exec {sys.executable} "$@"'
    )
    python.chmod(0o755)
    given = f"model.path={checkpoints('llama')}", "bench.quantizations=[fp8,mxfp8,nvfp4]", "out=run"
    outcome = servetune("bench", "engine", *SMALL, *given, f"bench.vllm_python={python}")
    assert outcome.code == 0, outcome.stderr
    stored, (run,) = result("run"), mlflow_runs()
    theirs = {"batch_3": 2.0, "mixed": 12 / (4 * 20e-3 + 6 * 2e-3)}
    assert stored["vllm_by_case"] == {"fp8": pytest.approx(theirs)}
    assert run.data.metrics["vllm_by_case/fp8/batch_3"] == pytest.approx(2)
    ours = stored["by_case"]["fp8"]
    assert ours == {"batch_3": stored["decode_ms"]["fp8"]["3"], "mixed": stored["mixed_tok_s"]["fp8"]}
    speed_ups = sorted([2 / ours["batch_3"], ours["mixed"] / theirs["mixed"]])
    printed = " ".join(outcome.stdout.split())
    assert f"vLLM 9.9 in {sum(ratio > 1 for ratio in speed_ups)} of 2 cases" in printed
    assert "at {:.2f} to {:.2f} times its speed".format(*speed_ups) in printed
    failed, unlike = (warning["text"] for warning in stored["warnings"] if "vLLM" in warning["text"])
    assert "ValueError: no such method here" in failed
    assert "cannot turn this checkpoint into model.quantization=nvfp4" in unlike
    settings = json.loads(Path("run/vllm-fp8.log").read_text().partition("settings")[2])
    assert (settings["quantization"], settings["max_num_batched_tokens"]) == ("fp8", 8192)
    assert (settings["max_num_seqs"], settings["enable_prefix_caching"]) == (4, False)


def test_the_experiment_has_the_ten_presets_and_runs_none_twice(configs):
    (config,) = configs("experiment=against_vllm", device="cuda")
    assert config.bench_cases == PRESETS
    assert len(PRESETS) == len({case.title for case in PRESETS.values()}) == 10


def test_a_preset_goes_beside_the_cases_that_the_keys_describe(configs):
    (config,) = configs("bench.batches=[1,8]", "bench.presets=[decode_1,prefill]")
    assert list(config.bench_cases) == ["batch_8", "mixed", "decode_1", "prefill"]


def test_a_step_that_is_lost_in_noise_gives_no_figure():
    with pytest.raises(RuntimeError, match="lost in noise"):
        Case(Pass(1, 8, 20, 1), fewer_outputs=2).figure(lambda _: 1.0)
