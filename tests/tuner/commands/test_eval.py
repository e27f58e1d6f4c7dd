"""probes.eval and logit agreement, on our runtime and through our server."""

import json
import re
from functools import cache
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from running_server import running_server
from tiny_models import reference_model, transformers_greedy

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("eval")]

PROMPTS = [f"What is {n} and {n * n}?" for n in range(40)]
CAP = 24
PLAIN_SCORERS = {
    "exact": lambda reply, answer: reply.strip() == answer,
    "contains": lambda reply, answer: answer in reply,
    "number": lambda reply, answer: (
        [float(n) for n in re.findall(r"\d+", reply, re.ASCII)[-1:]] == [float(answer)]
    ),
    "regex": lambda reply, answer: bool(re.search(answer, reply.strip())),
}


@cache
def plain_replies(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompts = [tokenizer(f"[{prompt}]>")["input_ids"] for prompt in PROMPTS]
    outputs = transformers_greedy(reference_model(folder), prompts, CAP, [256])
    return tokenizer.batch_decode(outputs, skip_special_tokens=True)


def answers_for(scorer, replies):
    """Some are right, and the others are those of the next row."""
    numbers = [(re.findall(r"\d+", reply, re.ASCII) or ["77"])[-1] for reply in replies]
    right = {
        "exact": [reply.strip() or "x" for reply in replies],
        "contains": [reply.strip()[3:9].strip() or "x" for reply in replies],
        "number": numbers,
        "regex": [f"^{re.escape(reply.strip()[:2])}.*" for reply in replies],
    }[scorer]
    return [right[(row + (row % 3 == 0)) % len(right)] for row in range(len(right))]


@pytest.fixture
def tiny(servetune, checkpoints):
    def with_eval(scorer):
        replies = plain_replies(checkpoints("llama"))
        answers = answers_for(scorer, replies)
        rows = ({"prompt": prompt, "answer": answer} for prompt, answer in zip(PROMPTS, answers, strict=True))
        Path("eval.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        workload = [
            "workload=synthetic",
            "workload.requests=2",
            "workload.max_tokens=8",
            "workload.prompt_tokens=8",
        ]
        probes = ["probes.eval=eval.jsonl", f"probes.scorer={scorer}", f"probes.eval_max_tokens={CAP}"]
        marks = list(map(PLAIN_SCORERS[scorer], replies, answers))
        return [f"model.path={checkpoints('llama')}", *workload, *probes], marks

    return with_eval


@pytest.fixture(scope="module")
def at_our_server(checkpoints, tmp_path_factory):
    model = f"model.path={checkpoints('llama')}"
    with running_server(tmp_path_factory.mktemp("served"), model, forks=True) as server:
        yield f"backend.url={server.url}"


@pytest.mark.parametrize("scorer", PLAIN_SCORERS)
def test_both_backends_give_a_plain_scripts_score(scorer, tiny, servetune, result, at_our_server):
    arguments, marks = tiny(scorer)
    assert 0.1 < sum(marks) / len(marks) < 0.9
    for backend, where in (("builtin", []), ("servetune", [at_our_server])):
        outcome = servetune("measure", *arguments, *where, f"backend={backend}", f"out={backend}")
        assert outcome.code == 0, outcome.stderr
        replies = map(json.loads, Path(backend, "eval-replies.jsonl").read_text().splitlines())
        assert [reply["correct"] for reply in replies] == marks
        metrics = result(backend)["metrics"]
        assert (
            metrics["eval_accuracy_low"]
            < metrics["eval_accuracy"]
            == sum(marks) / 40
            < metrics["eval_accuracy_high"]
        )


def test_a_floor_and_a_reference_catch_a_precision_that_changes_the_answers(tiny, servetune, result):
    arguments, _ = tiny("exact")
    assert servetune("measure", *arguments, "gates.min_eval_accuracy=0.3", "out=first").code == 0
    same = servetune(
        "measure", *arguments, "gates.reference=first", "arm=disaggregated", "draft=none", "out=same"
    )
    assert (same.code, "cannot show a drop of 1.0%" in same.stderr) == (0, True)
    for gate, name in (("reference=first", "eval_accuracy"), ("min_eval_accuracy=0.3", "min_eval_accuracy")):
        assert (
            servetune("measure", *arguments, f"gates.{gate}", "model.quantization=nvfp4", f"out={name}").code
            == 3
        )
        assert [each["name"] for each in result(name)["gates"] if not each["passed"]] == [name]
    other = servetune("measure", *arguments, "probes.scorer=contains", "gates.reference=first")
    other.assert_refused("other rows, answers or scorer")
    servetune("measure", "gates.min_eval_accuracy=0.5").assert_refused("needs a file at probes.eval")


def test_logprobs_give_a_servers_agreement(tiny, servetune, result, at_our_server, tmp_path):
    arguments = [
        *tiny("exact")[0][:5],
        "workload.requests=8",
        "backend=servetune",
        "gates.min_logit_agreement=0.99",
    ]
    assert servetune("measure", *arguments, at_our_server, "out=plain").code == 0
    with running_server(tmp_path, arguments[0], "model.quantization=nvfp4", forks=True) as rounding:
        assert servetune("measure", *arguments, f"backend.url={rounding.url}", "out=rounded").code == 3
    assert result("plain")["metrics"]["logit_agreement"] == 1
    assert 0.1 < result("rounded")["metrics"]["logit_agreement"] < 0.95


def test_a_server_that_fails_an_eval_row_or_has_no_logprobs_says_so(tiny, servetune, engine, checkpoints):
    arguments, _ = tiny("exact")
    arguments.insert(0, "backend.model=model")
    first_token = AutoTokenizer.from_pretrained(checkpoints("llama"))("[")["input_ids"][0]
    failed = servetune("measure", *arguments, *engine(faults={str(first_token): "refuse"}).at)
    assert (failed.code, "in the eval, 32 requests failed" in failed.stderr) == (1, True)
    Path("eval.jsonl").write_text('{"prompt": "a", "answer": "b"}')
    failed = servetune("measure", *arguments, *engine(faults={str(first_token): "refuse"}).at)
    assert (failed.code, "eval.jsonl, line 1 failed" in failed.stderr) == (1, True)
    without = servetune("measure", *arguments[:6], *engine().at, "probes.logit_requests=2")
    assert (without.code, "gives no logprobs" in without.stderr) == (1, True)
