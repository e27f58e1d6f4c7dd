"""The files of probes.eval, and its scorers."""

import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from servetune.runtime.base.errors import BadInput
from servetune.runtime.weights.text import ModelText
from servetune.tuner.traffic import evals
from servetune.tuner.traffic.scorers import check_for

ROWS = [{"prompt": "One, two?", "answer": "3"}, {"prompt": 'Say "é"', "answer": "None"}]


@pytest.fixture
def load(configs, checkpoints, tmp_path):
    (config,), model = (
        configs("workload.temperature=1", "workload.ignore_eos=true"),
        ModelText(str(checkpoints("llama"))),
    )

    def loaded(name, content, scorer="exact"):
        file = tmp_path / name
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        if content is not None:
            file.write_bytes(content.encode())
        return evals.load_eval(file, scorer, 8, config.workload, model)

    return loaded


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'prompt,answer\n"One, two?",3\n"Say ""é""",None\n'),
        (
            "a.csv",
            '\ufeffMy eval;\r\n\r\nAnswer;Question;id\r\n 3 ;One, two?;1\r\n;;\r\nNone;"Say ""é""";2\r\n',
        ),
        ("a.tsv", 'prompt\tanswer\nOne, two?\t3\n"Say ""é"""\tNone'),
        ("a.json", json.dumps(ROWS)),
        ("a.jsonl", [{"question": "One, two?", "answer": 3.0}, ROWS[1]]),
        ("a.jsonl", [{"messages": [{"role": "user", "content": "One, two?"}], "answer": 3}, ROWS[1]]),
        ("a.parquet", None),
    ],
)
def test_every_form_gives_the_same_eval(name, content, load, tmp_path):
    pa.parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    clean, found = load("clean.jsonl", ROWS), load(name, content)
    assert (found.digest, found.answers) == (clean.digest, ["3", "None"])
    assert all(isinstance(notice, str) for notice in found.notices)
    request = found.conversations[0].opening
    assert (request.sampling.is_argmax, request.max_tokens, bool(request.stop_tokens)) == (True, 8, True)


@pytest.mark.parametrize(
    ("row", "scorer", "message"),
    [
        ({"prompt": "a"}, "exact", "line 3 has no answer"),
        ({"prompt": "a", "answer": " "}, "contains", "line 3 has no answer"),
        ({"prompt": "a", "answer": None}, "regex", "line 3 has no answer"),
        ({"prompt": "a", "answer": "(1"}, "regex", r"line 3: answer '\(1' is not a regular expression"),
        ({"prompt": "a", "answer": "many"}, "number", "line 3: answer 'many' is not a number"),
        ({"prompt": "a", "answer": "1,000"}, "number", "line 3: .* thousands separator or a decimal comma"),
        ({"prompt": "a", "answer": "-1,000"}, "number", "line 3: .* thousands separator or a decimal comma"),
        ({"prompt": "a", "answer": ["1", "2"]}, "exact", "line 3: .* is not one answer"),
        ({"prompt": "a", "answer": "1", "Answer": "2"}, "exact", "line 3 has both"),
        ({"answer": "1"}, "exact", "line 3 holds no prompt"),
        (
            {"prompt_tokens": 5, "output_tokens": 5, "answer": "1"},
            "exact",
            "line 3 asks the model for no text",
        ),
        ({"prompt": "a" * 1020, "answer": "1"}, "exact", "line 3: .* probes.eval_max_tokens"),
    ],
)
def test_a_bad_row_is_refused_by_its_line(row, scorer, message, load):
    with pytest.raises(BadInput, match=message):
        load("a.jsonl", [ROWS[0], ROWS[0], row], scorer)


def test_a_point_beside_decimal_commas_is_ambiguous(load):
    assert load("a.csv", "prompt;answer\na;1.234\nb;2.5\n", "number").answers == ["1.234", "2.5"]
    with pytest.raises(BadInput, match=r"line 2: .* '1\.234' may group thousands"):
        load("a.csv", "prompt;answer\na;1.234\nb;2,5\n", "number")


def test_an_empty_or_oversized_file_is_refused(load, monkeypatch):
    with pytest.raises(BadInput, match="holds no row"):
        load("a.csv", "prompt,answer\n")
    monkeypatch.setattr(evals, "MAX_EVAL_ROWS", 3)
    with pytest.raises(BadInput, match="over 3 rows"):
        load("a.jsonl", ROWS * 2)


def test_a_column_that_is_not_used_is_named_and_a_rows_settings_are_kept(load):
    found = load("a.jsonl", [{**ROWS[0], "context": "x", "max_tokens": 3, "stop": "\n"}])
    assert "'context'" in found.notices[0].text
    (turn,) = found.conversations[0].turns
    assert (turn.request.max_tokens, list(turn.settings["stop"])) == (3, ["\n"])


@pytest.mark.parametrize(
    ("scorer", "answer", "right", "wrong"),
    [
        ("exact", " Paris", ["Paris\n"], ["paris", "Paris.", ""]),
        ("contains", "a.c", ["xa.cx"], ["abc", "A.C"]),
        ("number", "1234.50", ["It costs $1,234.5.", "3 or 1234.5"], ["1234.5 or 3", "-1234.5", "none"]),
        ("number", "6 * 200 = 1200\n#### 1,200", ["1200"], ["200"]),
        ("number", "-3", ["x = -3"], ["5-3"]),
        ("number", "2,5", ["2.5"], ["25"]),
        ("regex", "(?i)^(yes|true)$", [" YES\n"], ["yes sir"]),
    ],
)
def test_scorers(scorer, answer, right, wrong):
    check = check_for(scorer, answer)
    assert list(map(check, right + wrong)) == [True] * len(right) + [False] * len(wrong)
