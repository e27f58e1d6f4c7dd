"""lm-eval and GuideLLM, unchanged, against a real model. `make test-clients` installs them."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from running_server import running_server
from tiny_models import SMOLLM2

pytestmark = [pytest.mark.clients, pytest.mark.hub]

QUESTIONS = [
    ("The capital of France is", ["Paris", "Berlin", "the city of Zürich"]),
    ("Two plus two makes", ["four", "five", "twenty-two"]),
    ("Water freezes at", ["zero degrees Celsius", "noon", "漢字"]),
    ("The opposite of hot is", ["cold", "warm", "a sandwich 🥪"]),
    ("def add(a, b):\n    return", ["a + b", "a - b", "None"]),
    ("Once upon a", ["time", "mattress", "midnight dreary, while I pondered, weak and weary"]),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    arguments = f"model.path={SMOLLM2}", "device=cpu", "model.dtype=float32", "serve.context=2048"
    with running_server(
        tmp_path_factory.mktemp("server"), *arguments, "engine.max_batch=8", key="k"
    ) as running:
        yield running


def run(program, *arguments, cwd):
    environment = os.environ | {"OPENAI_API_KEY": "k", "HF_DATASETS_CACHE": str(cwd / "datasets")}
    environment.pop("PYTHONPATH", None)
    command = [Path(os.environ["SERVETUNE_TEST_CLIENTS"], program), *arguments]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def test_lm_eval_scores_and_generates_as_its_transformers_backend_does(server, tmp_path):
    rows = (json.dumps({"question": question, "choices": choices}) for question, choices in QUESTIONS)
    (tmp_path / "questions.jsonl").write_text("\n".join(rows))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}}}
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "{{choices[0]}}",
            "generation_kwargs": {"until": ["."], "max_gen_toks": 12, "do_sample": False},
        },
    }
    for name, task in tasks.items():
        common = {"task": name, "test_split": "test", "doc_to_text": "question"}
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(common | data | task))

    def responses(backend, settings):
        options = "--tasks", "choose,write", "--include_path", ".", "--batch_size", "4", "--device", "cpu"
        logging = "--log_samples", "--output_path", backend
        run("lm_eval", "--model", backend, "--model_args", settings, *options, *logging, cwd=tmp_path)
        files = (next((tmp_path / backend).rglob(f"samples_{name}_*.jsonl")) for name in tasks)
        return [
            [
                answer
                for line in file.read_text().splitlines()
                for answer in json.loads(line)["filtered_resps"]
            ]
            for file in files
        ]

    scores, texts = responses("local-completions", f"model={SMOLLM2},base_url={server.url}/v1/completions")
    their_scores, their_texts = responses("hf", f"pretrained={SMOLLM2},dtype=float32")
    worst = max(abs(float(a[0]) - float(b[0])) for a, b in zip(scores, their_scores, strict=True))
    print(f"\n{len(scores)} log-likelihoods differ by at most {worst:.2g}")
    assert (len(scores), worst < 1e-3) == (18, True)
    assert [greedy for _, greedy in scores] == [greedy for _, greedy in their_scores]
    assert {greedy for _, greedy in scores} == {"True", "False"}
    assert texts == their_texts


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm_measures_it(server, tmp_path, route):
    tokens_before = server.metric("generation_tokens_total")
    run(
        *(
            "guidellm",
            "run",
            "--backend",
            f"kind=openai_http,target={server.url},api_key=k,request_format={route}",
        ),
        *("--profile", "kind=concurrent,streams=2", "--constraint", "kind=max_requests,count=6"),
        *("--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=8"),
        *("--output", "kind=json,path=report.json", "--disable-console-interactive"),
        cwd=tmp_path,
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"]
    assert server.metric("generation_tokens_total") - tokens_before == 8 * 6
    # GuideLLM 0.8 signals its shutdown before it queues the last result, which its report may then lack.
    assert [request["output_tokens"] for request in requests["successful"]] in ([8] * 6, [8] * 5)
    assert all(0 < r["time_to_first_token_ms"] < 1e3 * r["request_latency"] for r in requests["successful"])
