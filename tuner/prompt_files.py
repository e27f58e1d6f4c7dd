"""Prompts from JSON Lines: the user's file, or the bundled GSM8K and MT-Bench."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from servetune.runtime.errors import BadInput

MAX_FILE_BYTES = 256 << 20
_ROW_FORMS = 'Write one {"prompt": "..."} or {"prompt_token_ids": [1, 2]} on each line.'


@dataclass(frozen=True)
class Prompt:
    content: str | list[int]
    origin: str  # how a message names it
    follow_up: str | None = None  # the user's second turn
    answer: str | None = None


def _bundled(name: str) -> list[tuple[int, Any]]:
    lines = files("servetune.tuner").joinpath(f"data/{name}.jsonl").read_bytes().splitlines()
    return list(enumerate(map(json.loads, lines), 1))


def gsm8k_prompts() -> list[Prompt]:
    return [
        Prompt(row["question"], f"GSM8K question {n}", answer=row["answer"].rpartition("####")[2].strip())
        for n, row in _bundled("gsm8k/test")
    ]


def gsm8k_training_prompts() -> list[Prompt]:
    return [
        Prompt(row["question"], f"GSM8K training question {n}")
        for n, row in _bundled("gsm8k/train_questions")
    ]


def mt_bench_prompts() -> list[Prompt]:
    rows = _bundled("mt_bench/question")
    return [Prompt(row["turns"][0], f"MT-Bench conversation {n}", row["turns"][1]) for n, row in rows]


def read_text(path: Path, key: str) -> str:
    """A user's file, which the config names at `key`."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadInput(f"{key}: {path} is over {MAX_FILE_BYTES >> 20} MiB. Use a smaller file.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BadInput(f"{key}: {path} cannot be read ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError:
        raise BadInput(f"{key}: {path} is not UTF-8. Save it as UTF-8.") from None


def json_lines(text: str, path: Path, forms: str) -> Iterator[tuple[str, Any]]:
    """Each row, with the words that name its line. `forms` says what a row should look like."""
    for number, line in enumerate(text.split("\n"), 1):
        origin = f"{path}, line {number}"
        try:
            if line.strip():
                yield origin, json.loads(line)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{origin} is not JSON ({getattr(error, 'msg', error)}). {forms}") from None


def read_prompts(path: Path, key: str = "workload.path") -> list[Prompt]:
    prompts = [_parse(row, origin) for origin, row in json_lines(read_text(path, key), path, _ROW_FORMS)]
    if not prompts:
        raise BadInput(f"{key}: {path} is empty. {_ROW_FORMS}")
    return prompts


def _parse(row: Any, origin: str) -> Prompt:
    # Token ids come first, so that an outputs.jsonl replays exactly.
    match row:
        case {"prompt_token_ids": [_, *_] as ids} if all(type(token) is int for token in ids):
            return Prompt(list(ids), origin)
        case {"prompt": str(text)} if text and row.get("prompt_token_ids") is None:
            return Prompt(text, origin)
    raise BadInput(f"{origin} holds no prompt, or an empty or malformed one. {_ROW_FORMS}")
