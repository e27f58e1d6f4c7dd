"""Whatever is added to a valid file is used, refused or named."""

import copy
import random
import string

import pytest

from servetune.runtime.base.errors import BadInput
from servetune.tuner.traffic.files import read_traffic
from servetune.tuner.traffic.questions import read_choice_questions
from traffic_files import FORMATS, byte_model, codes, save, sent, text_of

_CALL = {"type": "function", "function": {"name": "f", "arguments": "{}"}}
_CHAT = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "7"},
    {"role": "assistant", "content": "Seven"},
]
VALID_ROWS = {
    "prompt": {"prompt": "Hi", "max_tokens": 4, "chat_template_kwargs": {"tone": "!"}},
    "ids": {"prompt_token_ids": [1, 2]},
    "chat": {"messages": _CHAT[:3], "tools": [{"type": "function", "function": {"name": "f"}}]},
    "answered chat": {"messages": [_CHAT[0], _CHAT[3]]},
    "parts": {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]},
    "ShareGPT": {"conversations": [{"from": "human", "value": "Hi"}], "system": "Be brief."},
    "batch": {"body": {"messages": _CHAT[:1], "extra_body": {"top_p": 1}}},
    "trace": {"arrival_s": 1, "prompt_tokens": 3, "output_tokens": 2},
    "turns": {"turns": [{"text": "Hi"}, {"text": "And?", "delay": 5, "output_length": 2}]},
    "question": {"question": "?", "choices": ["a", "b"], "answer": "A"},
    "ARC's question": {
        "question": "?",
        "choices": {"text": ["a", "b"], "label": ["A", "B"]},
        "answerKey": "A",
    },
}


def objects_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from objects_in(inner)


def add_something(row, word, rng):
    """A column, a field at any depth, or a turn by an unknown role."""
    turns = row.get("messages") or row.get("conversations")
    if turns and rng.random() < 0.2:
        turn = copy.deepcopy(turns[0])
        turn["role" if "role" in turn else "from"] = word
        turns.insert(rng.randint(0, len(turns)), turn)
    else:
        rng.choice(list(objects_in(row)))[word] = rng.choice(["text", 7, 0, False, ["x"], {"x": 1}])


def all_that_shows(kind, file, model):
    """The prompts and the warnings. A plain note does not count, since a script would miss it."""
    if "question" in kind:
        texts, notices = [], read_choice_questions(file).notices
    elif kind == "trace":
        texts, notices = [], read_traffic(file).notices
    else:
        texts, notices = sent(file, model)
    return " ".join(texts) + text_of(notice for notice in notices if codes([notice])), codes(notices)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("kind", VALID_ROWS)
def test_an_unknown_column_field_or_role_is_never_dropped_in_silence(kind, suffix, tmp_path):
    model, rng = byte_model(), random.Random(f"{kind} {suffix}")
    assert all_that_shows(kind, save(tmp_path, suffix, [VALID_ROWS[kind]]), model)[1] == []
    for attempt in range(25):
        rows = [copy.deepcopy(VALID_ROWS[kind]) for _ in range(3)]
        word = "".join(rng.choices(string.ascii_lowercase, k=9))
        add_something(rng.choice(rows), word, rng)
        (folder := tmp_path / str(attempt)).mkdir()
        try:
            shown, _ = all_that_shows(kind, save(folder, suffix, rows), model)
        except BadInput as refusal:
            shown = str(refusal)
        assert word in shown, rows
