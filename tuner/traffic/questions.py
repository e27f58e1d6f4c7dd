"""Multiple-choice questions from the user's file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.runtime.base.notices import Notice
from servetune.runtime.chat import values
from servetune.runtime.chat.values import is_empty
from servetune.tuner.base.files import reading
from servetune.tuner.traffic.delimited import is_delimited
from servetune.tuner.traffic.layouts import QUESTION_MEANINGS, plain
from servetune.tuner.traffic.question_csv import CSV_FORM, csv_question_rows, is_letter, is_read, weigh_header
from servetune.tuner.traffic.rows import Names, RowFormat, read_rows, source_of
from servetune.tuner.traffic.unused import CONFLICTING, LABEL, UNKNOWN, Unused, listed, quoted

_KEY = "probes.multiple_choice"
_JSON_FORM = 'Write {"question": "...", "choices": ["...", "..."], "answer": 0 or "A"} on each line.'
_ROWS = RowFormat(is_read, weigh_header, _JSON_FORM)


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


@dataclass(frozen=True)
class QuestionFile:
    questions: list[ChoiceQuestion]
    notices: list[Notice]


def read_choice_questions(path: Path) -> QuestionFile:
    unused, is_csv = Unused(source_of(path)), is_delimited(path)
    questions = []
    with reading(path, _KEY):
        rows = csv_question_rows(path, unused) if is_csv else read_rows(path, _ROWS, unused)
        for number, names, row in rows:
            try:
                questions.append(_QuestionRow(number, names, row, unused).question())
            except ValueError as error:
                form = CSV_FORM if is_csv else _JSON_FORM
                raise BadInput(f"{unused.source} {number} {error}. {form}") from None
    if not questions:
        raise BadInput(f"{_KEY}: {path} holds no question. Add some, or set the key to null.")
    return QuestionFile(questions, unused.notices())


class _QuestionRow:
    """A ValueError says what is wrong with it."""

    def __init__(self, number: int, names: Names, row: Sequence[Any], unused: Unused) -> None:
        self._number, self._names, self._unused = number, names, unused
        self._cells: dict[str, Any] = {}  # by meaning
        self._lettered: dict[str, Any] = {}
        for column, (name, cell) in enumerate(zip(names, row, strict=False)):
            meaning = QUESTION_MEANINGS.get(plain(name))
            if is_letter(name):
                if name.strip().upper() in self._lettered:
                    raise ValueError(f"has two columns named {name.strip()}")
                self._lettered[name.strip().upper()] = cell
            elif is_empty(cell):
                continue
            elif meaning is None or meaning == "label":
                is_index = column == 0 and not plain(name)
                shown = name.strip() or f"column {column + 1}"
                unused.add(LABEL if meaning or is_index else UNKNOWN, shown, number)
            elif self._cells.setdefault(meaning, cell) != cell:
                raise ValueError(f"gives its {meaning} twice, the second time as {quoted(name)}")

    def question(self) -> ChoiceQuestion:
        question, answer = self._cells.get("question"), self._cells.get("answer")
        if type(question) is not str or answer is None or not ("choices" in self._cells or self._lettered):
            columns = listed([quoted(name) for name in self._names])
            raise ValueError(f"lacks a question, choices or an answer. Its columns are {columns or 'none'}")
        given, labels = self._choices()
        if any(isinstance(choice, dict | list | bytes) for choice in given):
            raise ValueError("has a choice that is not text")
        choices = ["" if is_empty(choice) else values.text(str(choice)) for choice in given]
        while choices and not choices[-1]:  # other questions of the table have more
            choices.pop()
        if "" in choices:
            raise ValueError(f"has a blank choice before others, in place {choices.index('') + 1}")
        if not 2 <= len(choices) <= len(ascii_uppercase):
            raise ValueError("needs a question and 2 to 26 choices")
        index = _index_of(answer, labels)
        if index is None or not 0 <= index < len(choices):
            raise ValueError(f"has the answer {answer!r}, which names none of its choices")
        origin = f"{self._unused.source} {self._number}"
        return ChoiceQuestion(values.text(question), tuple(choices), index, origin)

    def _choices(self) -> tuple[list[Any], list[Any] | None]:
        """With their labels, if the row gives any."""
        if "choices" not in self._cells:
            letters = list(ascii_uppercase[: len(self._lettered)])
            if sorted(self._lettered) != letters:
                raise ValueError(
                    "skips a letter. A file must name the columns question, A, B and so on, and answer"
                )
            return [self._lettered[letter] for letter in letters], letters
        for letter, cell in self._lettered.items():
            if not is_empty(cell):
                self._unused.add(CONFLICTING, letter, self._number)
        match values.decoded(self._cells["choices"]):
            case {"text": list(texts), "label": list(labels), **others} if len(texts) == len(labels):
                self._name_unknown(others)
                return texts, labels
            case [{"text": _, "label": _}, *_] as objects if all(type(each) is dict for each in objects):
                for each in objects:
                    self._name_unknown({name: each[name] for name in each if name not in ("text", "label")})
                return [each.get("text") for each in objects], [each.get("label") for each in objects]
            case list(texts):
                return texts, None
        raise ValueError("has choices that are not a list in JSON")

    def _name_unknown(self, fields: dict[Any, Any]) -> None:
        for name, value in fields.items():
            if not is_empty(value):
                self._unused.add(UNKNOWN, f"choices.{name}", self._number)


def _index_of(answer: Any, labels: list[Any] | None) -> int | None:
    """A number in text counts only as a label: as a place, it could count from 0 or from 1."""
    answer = _whole(answer)
    if labels is None and type(answer) is int:
        return answer
    names = [str(_whole(label)).strip().upper() for label in (ascii_uppercase if labels is None else labels)]
    name = str(answer).strip().upper()
    return names.index(name) if names.count(name) == 1 else None


def _whole(cell: Any) -> Any:
    """pandas turns a column of whole numbers into floats once one is missing."""
    return int(cell) if type(cell) is float and cell.is_integer() else cell
