"""The workloads that ship with servetune."""

import json
from importlib.resources import files
from typing import Any

from servetune.tuner.traffic.prompt import Prompt


def _rows(name: str) -> list[tuple[int, Any]]:
    lines = files("servetune.tuner.traffic").joinpath(f"data/{name}.jsonl").read_bytes().splitlines()
    return list(enumerate(map(json.loads, lines), 1))


def gsm8k_prompts() -> list[Prompt]:
    return [
        Prompt(row["question"], "GSM8K question", n, answer=row["answer"].rpartition("####")[2].strip())
        for n, row in _rows("gsm8k/test")
    ]


def gsm8k_training_prompts() -> list[Prompt]:
    return [
        Prompt(row["question"], "GSM8K training question", n) for n, row in _rows("gsm8k/train_questions")
    ]


def mt_bench_prompts() -> list[Prompt]:
    source = "MT-Bench conversation"
    return [
        Prompt(row["turns"][0], source, n, later=(Prompt(row["turns"][1], source, n),))
        for n, row in _rows("mt_bench/question")
    ]


def edit_prompts() -> list[Prompt]:
    return [
        Prompt(f"{row['instruction']}\n\n```python\n{row['code']}```", "Code edit", n)
        for n, row in _rows("edits/functions")
    ]


BUNDLED = {"gsm8k": gsm8k_prompts, "mt_bench": mt_bench_prompts, "edits": edit_prompts}
