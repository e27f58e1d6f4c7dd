"""`train-draft` on a user's prompts."""

import json
import signal
import time
from pathlib import Path

import pytest

import forking_command
from servetune.tuner.traffic.training import MOST_HELD_OUT, with_some_held_out
from tiny_models import REPETITIVE, random_prompts

SMALL = ["train.samples=1", "train.max_tokens=24", "train.vocab_size=16", "train.batch_tokens=256"]


def test_no_copy_of_a_held_out_prompt_is_trained_on():
    prompts = [[number % 50] for number in range(120)]
    kept, held_out = with_some_held_out(prompts, 0.1, 0)
    assert (len(held_out), kept) == (5, [prompt for prompt in prompts if prompt not in held_out])
    assert len(with_some_held_out([[number] for number in range(5000)], 0.1, 0)[1]) == MOST_HELD_OUT


@pytest.fixture
def training(servetune, checkpoints):
    rows = (json.dumps({"prompt_token_ids": prompt}) + "\n" for prompt in random_prompts(60, longest=12))
    Path("mine.jsonl").write_text("".join(rows))
    return ["train-draft", f"model.path={checkpoints(REPETITIVE)}", "train.prompts=mine.jsonl", *SMALL]


@pytest.mark.thorough
def test_it_reports_the_acceptance_that_measure_finds_on_the_held_out_prompts(
    training, servetune, result, heads
):
    outcome = servetune(*training, f"draft.path={heads / 'gqa'}", "train.epochs=12", "out=run")
    assert outcome.code == 0, outcome.stderr
    assert "Saved step" in outcome.stderr
    found = result("run")
    before, lookup, trained = found["held_out"]
    assert (lookup["name"], trained["name"], found["metrics"]["answers"]) == ("ngram", "head-kv2", 54)
    lengths = [each["acceptance"]["length"] for each in (before, trained)]
    assert trained["change"]["mean"] == pytest.approx(lengths[1] / lengths[0] - 1)
    assert trained["change"]["mean"] > 0
    again = [
        training[1],
        "draft.path=run/head-kv2",
        "workload.path=run/held-out.jsonl",
        "workload.max_tokens=24",
    ]
    assert servetune("measure", *again, "out=again").code == 0
    assert result("again")["metrics"]["acceptance_length"] == pytest.approx(lengths[1])
    assert not any(Path("servetune-home/training").iterdir())


@pytest.mark.thorough
def test_a_killed_training_goes_on_from_its_checkpoint_to_the_same_head(training, servetune, result):
    arguments = [*training, "train.epochs=6", "train.holdout=0", "train.checkpoint_s=0.2"]
    with forking_command.start(*arguments, "out=run") as process:
        while not list(Path().glob("servetune-home/training/*/heads.pt")):
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(signal.SIGKILL)
    assert len(list(Path().glob("servetune-home/training/*/answers-*"))) == 2
    resumed = servetune(*arguments, "out=run")
    assert (resumed.code, "Resuming the training" in resumed.stderr) == (0, True), resumed.stderr
    assert servetune(*arguments, "out=whole").code == 0
    assert 0 < result("run")["resumed_at_step"] < result("run")["heads"][0]["steps"]
    assert "resumed_at_step" not in result("whole")
    ours, whole = (Path(out, "head-kv2/model.safetensors").read_bytes() for out in ("run", "whole"))
    assert ours == whole
