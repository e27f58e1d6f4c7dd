"""Multiple-choice questions, in the layouts that people have."""

from math import nan

import pytest

from servetune.runtime.base.errors import BadInput
from servetune.tuner.traffic.questions import read_choice_questions
from traffic_files import FORMATS, codes, save

EXPECTED = [("Fruit?", ("Oak", "Pear"), 1), ("Leaves?", ("None", "Red", "Green"), 2)]
ROWS = {
    "MMLU": [{"question": q, "choices": list(choices), "answer": "ABC"[at]} for q, choices, at in EXPECTED],
    "null options": [
        {"question": "Fruit?", "choices": ["Oak", "Pear", None], "answer": "B"},
        {"question": "Leaves?", "choices": ["None", "Red", "Green", ""], "answer": "C"},
    ],
    "blank columns": [
        {"question": "Fruit?", "A": "Oak", "B": "Pear", "C": None, "answer": "B"},
        {"question": "Leaves?", "A": "None", "B": "Red", "C": "Green", "answer": "C"},
    ],
    "ARC": [
        {"id": "a", "question": "Fruit?", "choices": {"text": ["Oak", "Pear"], "label": list("AB")}}
        | {"answerKey": "B"},
        {"question": "Leaves?", "choices": {"text": ["None", "Red", "Green"], "label": list("123")}}
        | {"answerKey": "3"},
    ],
    "OpenBookQA": [
        {"question_stem": q, "choices": {"text": list(choices), "label": list("ABC")[: len(choices)]}}
        | {"answerKey": "ABC"[at]}
        for q, choices, at in EXPECTED
    ],
    "MMLU-Pro": [
        {"question": q, "options": list(choices), "answer": "ABC"[at], "answer_index": at}
        for q, choices, at in EXPECTED
    ],
}


def questions_in(file):
    read = read_choice_questions(file)
    assert codes(read.notices) == []
    return [(each.question, each.choices, each.answer) for each in read.questions]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("name", ROWS)
def test_every_layout_gives_the_same_questions(name, suffix, tmp_path):
    assert questions_in(save(tmp_path, suffix, ROWS[name])) == EXPECTED


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
def test_missing_cells_and_whole_numbers_as_pandas_holds_them(suffix, tmp_path):
    rows = [
        {"question": "Fruit?", "A": "Oak", "B": "Pear", "C": nan, "answer": "B", "hint": nan},
        {"question": "Leaves?", "choices": ["None", "Red", "Green", nan], "answer": 2.0},
    ]
    assert questions_in(save(tmp_path, suffix, rows)) == EXPECTED


@pytest.mark.parametrize(("answer", "cause"), [(nan, "lacks a question, choices or an"), (0.5, "names none")])
def test_a_number_that_is_no_place_is_refused(answer, cause, tmp_path):
    file = save(tmp_path, "jsonl", [{"question": "?", "choices": ["a", "b"], "answer": answer}])
    with pytest.raises(BadInput, match=cause):
        read_choice_questions(file)


def headerless(tmp_path, firsts):
    rows = ("Fruit?,Oak,Pear,,B", "Leaves?,None,Red,Green,C")
    (file := tmp_path / "q.csv").write_text("".join(f"{a}{b}\n" for a, b in zip(firsts, rows, strict=True)))
    return file


@pytest.mark.parametrize("firsts", [("", ""), ("0,", "1,"), ("1,", "2,")])
def test_a_count_of_rows_is_not_the_question(firsts, tmp_path):
    assert questions_in(headerless(tmp_path, firsts)) == EXPECTED


@pytest.mark.parametrize("firsts", [("17,", "4,"), ("q_1,", "q_2,"), ("botany,", "botany,")])
def test_another_first_column_is_refused(firsts, tmp_path):
    with pytest.raises(BadInput, match=r"q\.csv, line 1: its first column looks like an index"):
        read_choice_questions(headerless(tmp_path, firsts))


@pytest.mark.parametrize(
    ("choices", "answer", "cause"),
    [(["a", "", "c"], "A", "a blank choice before others"), (["a", "b", None], "C", "names none of its")],
)
def test_a_blank_choice_that_matters_is_refused(choices, answer, cause, tmp_path):
    with pytest.raises(BadInput, match=cause):
        read_choice_questions(
            save(tmp_path, "jsonl", [{"question": "?", "choices": choices, "answer": answer}])
        )
