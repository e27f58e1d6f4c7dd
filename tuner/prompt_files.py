"""Prompts from JSON Lines: the user's file, or the bundled GSM8K test set."""

import json
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from servetune.runtime.errors import BadInput

MAX_FILE_BYTES = 256 << 20
_ROW_FORMS = 'Write one {"prompt": "..."} or {"prompt_token_ids": [1, 2]} on each line.'


@dataclass(frozen=True)
class Prompt:
    content: str | list[int]
    origin: str  # how a message names it


def gsm8k_prompts() -> list[Prompt]:
    lines = files("servetune.tuner").joinpath("data/gsm8k/test.jsonl").read_bytes().splitlines()
    return [Prompt(json.loads(line)["question"], f"GSM8K question {n}") for n, line in enumerate(lines, 1)]


def read_prompts(path: Path) -> list[Prompt]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadInput(f"workload.path: {path} is over {MAX_FILE_BYTES >> 20} MiB. Use a sample of it.")
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise BadInput(f"workload.path: {path} cannot be read ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError:
        raise BadInput(f"workload.path: {path} is not UTF-8. Save it as UTF-8.") from None
    prompts = [_parse(line, f"{path}, line {n}") for n, line in enumerate(lines, 1) if line.strip()]
    if not prompts:
        raise BadInput(f"workload.path: {path} is empty. {_ROW_FORMS}")
    return prompts


def _parse(line: str, origin: str) -> Prompt:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{origin} is not JSON ({getattr(error, 'msg', error)}). {_ROW_FORMS}") from None
    # Token ids come first, so that an outputs.jsonl replays exactly.
    match row:
        case {"prompt_token_ids": [_, *_] as ids} if all(type(token) is int for token in ids):
            return Prompt(list(ids), origin)
        case {"prompt": str(text)} if text and row.get("prompt_token_ids") is None:
            return Prompt(text, origin)
    raise BadInput(f"{origin} holds no prompt, or an empty or malformed one. {_ROW_FORMS}")
