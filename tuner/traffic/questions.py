"""Multiple-choice questions from the user's file."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.files import reading
from servetune.tuner.traffic.rows import json_rows

_KEY = "probes.multiple_choice"
_JSON_FORM = 'Write {"question": "...", "choices": ["...", "..."], "answer": 0 or "A"} on each line.'
_CSV_FORM = "Write the question, then its choices, then the answer's letter, on each row."


@dataclass(frozen=True)
class ChoiceQuestion:
    question: str
    choices: tuple[str, ...]
    answer: int
    origin: str

    @property
    def letters(self) -> str:
        return ascii_uppercase[: len(self.choices)]

    @property
    def prompt(self) -> str:
        options = (f"{letter}. {choice}" for letter, choice in zip(self.letters, self.choices, strict=True))
        return "\n".join([self.question, *options, "Answer:"])


def read_choice_questions(path: Path) -> list[ChoiceQuestion]:
    """MMLU's own CSV layout, with or without a header, or the JSON Lines of its hub copy."""
    with reading(path, _KEY):
        if path.suffix.lower() in (".csv", ".tsv"):
            questions = list(_csv_questions(path.read_text(encoding="utf-8-sig"), path))
        else:
            questions = [
                _json_question(dict(zip(names, cells, strict=True)), f"{path}, line {number}")
                for number, names, cells in json_rows(path, _JSON_FORM)
            ]
    if not questions:
        raise BadInput(f"{_KEY}: {path} holds no question. Add some, or set the key to null.")
    return questions


def _json_question(row: Any, origin: str) -> ChoiceQuestion:
    match row:
        case {"question": str(question), "choices": list(choices), "answer": int() | str() as answer}:
            return _question(question, [str(choice) for choice in choices], answer, origin, _JSON_FORM)
    raise BadInput(f"{origin} lacks a question, choices or an answer. {_JSON_FORM}")


def _csv_questions(text: str, path: Path) -> Iterator[ChoiceQuestion]:
    # A cell that is a lone letter or a column's name shows the delimiter; commas inside text do not.
    ending = re.search(
        r'([,;\t]) *"?(?:[A-Z]|answer|question)"? *(?:[,;\t]|$)', text, re.MULTILINE | re.IGNORECASE
    )
    reader = csv.reader(
        io.StringIO(text), delimiter=ending[1] if ending else ",", skipinitialspace=True, strict=True
    )
    try:
        rows = [(f"{path}, line {reader.line_num}", [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise BadInput(f"{path}, line {reader.line_num} is not CSV ({error}). Check its quotes.") from None
    rows = [(origin, cells) for origin, cells in rows if any(cells)]
    header = [cell.upper() for cell in rows[0][1]] if rows else []
    columns = None
    if "ANSWER" in header:
        names = ["QUESTION", *takewhile(header.__contains__, ascii_uppercase), "ANSWER"]
        skips_a_letter = any(len(name) == 1 and name in ascii_uppercase for name in set(header) - set(names))
        if "QUESTION" not in header or len(names) < 4 or skips_a_letter:
            raise BadInput(f"{rows[0][0]} must name the columns question, A, B and so on, and answer.")
        columns, rows = [header.index(name) for name in names], rows[1:]
    width = max((index + 1 for index, cell in enumerate(header) if cell), default=0)
    for origin, cells in rows:
        if any(cells[width:]) or len(cells) <= max(columns or [width - 1]):
            raise BadInput(f"{origin} has {len(cells)} cells, and the first row has {width}. {_CSV_FORM}")
        question, *rest = [cells[index] for index in columns or range(width)]
        yield _question(question, rest[:-1], rest[-1] if rest else "", origin, _CSV_FORM)


def _question(question: str, choices: list[str], answer: int | str, origin: str, form: str) -> ChoiceQuestion:
    if not (question and 2 <= len(choices) <= len(ascii_uppercase)):
        raise BadInput(f"{origin} needs a question and 2 to 26 choices. {form}")
    # A number in text is refused: it could count from 0 or from 1.
    indices = {letter: index for index, letter in enumerate(ascii_uppercase)}
    index = indices.get(answer.strip().upper(), -1) if isinstance(answer, str) else answer
    if isinstance(answer, bool) or not 0 <= index < len(choices):
        raise BadInput(f"{origin} has the answer {answer!r}, which names none of its choices. {form}")
    return ChoiceQuestion(question, tuple(choices), index, origin)
