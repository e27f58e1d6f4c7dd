"""The rows of a CSV file of questions. MMLU's own files have no header, so one is made up for them."""

import re
from collections.abc import Iterator
from pathlib import Path
from string import ascii_uppercase

from servetune.runtime.base.errors import BadInput
from servetune.tuner.traffic import delimited
from servetune.tuner.traffic.layouts import QUESTION_MEANINGS, plain
from servetune.tuner.traffic.rows import Names, Row, check_lines, name_title
from servetune.tuner.traffic.unused import Unused

CSV_FORM = "Write the question, then its choices, then the answer's letter, on each row."
_ID = re.compile(r"[\w#/-]*\d[\w-]*(\.0?)?")  # such as 7, q7 or Mercury_7220990


def csv_question_rows(path: Path, unused: Unused) -> Iterator[Row]:
    check_lines(path)
    with path.open(encoding="utf-8-sig") as file:
        lines = file.readlines()
    sample = lines[: delimited.SAMPLE_LINES]
    header = delimited.find_header(path, sample, weigh_header)
    delimiter = header.delimiter if header else _delimiter_before_answers(sample)
    above = header.lines_above if header else 0
    records = delimited.records(path, lines, delimiter, above, strips_spaces=True)
    rows = [(number, [cell.strip() for cell in cells]) for number, cells in records]
    if not rows:
        return
    first = rows[0][1]
    width = delimited.width_of(first)
    if header:
        name_title(sample[:above], unused)
        names, rows = tuple(first[:width]), [row for row in rows if row[1] != first]
    else:
        names = _made_up_names(f"{path}, line {rows[0][0]}", [cells for _, cells in rows])
    needed = max(index for index, name in enumerate(names, 1) if is_read(name))
    for number, cells in rows:
        if any(cells[width:]) or len(cells) < needed:
            raise BadInput(
                f"{path}, line {number} has {len(cells)} cells, and the first row has {width}. {CSV_FORM}"
            )
        yield number, names, cells


def is_letter(name: str) -> bool:
    return re.fullmatch("[A-Za-z]", name.strip()) is not None


def is_read(name: str) -> bool:
    return is_letter(name) or QUESTION_MEANINGS.get(plain(name), "label") != "label"


def weigh_header(names: list[str]) -> int:
    return int({"question", "answer"} <= {QUESTION_MEANINGS.get(plain(name)) for name in names})


def _ends_in_a_letter(cells: list[str]) -> bool:
    width = delimited.width_of(cells)
    return width > 1 and is_letter(cells[width - 1])


def _delimiter_before_answers(sample: list[str]) -> str:
    def rows_with_answers(delimiter: str) -> int:
        return sum(map(_ends_in_a_letter, delimited.sample_records(sample, delimiter)))

    return max(delimited.DELIMITERS, key=rows_with_answers)


def _made_up_names(origin: str, rows: list[list[str]]) -> Names:
    if "answer" in map(plain, rows[0]) and not _ends_in_a_letter(rows[0]):
        raise BadInput(f"{origin} must name the columns question, A, B and so on, and answer.")
    firsts = [cells[0] for cells in rows]
    counts_rows = firsts in ([str(start + n) for n in range(len(rows))] for start in (0, 1))
    index = ("index",) if counts_rows else ()
    choices = delimited.width_of(rows[0]) - len(index) - 2
    if not 2 <= choices <= len(ascii_uppercase):
        raise BadInput(f"{origin} needs a question and 2 to 26 choices. {CSV_FORM}")
    if choices > 2 and _starts_with_labels([cells[len(index) :] for cells in rows]):
        raise BadInput(
            f"{origin}: its first column looks like an index or a label, and not like questions. Remove it, "
            "or add a header that names the columns question, A, B and so on, and answer."
        )
    return (*index, "question", *ascii_uppercase[:choices], "answer")


def _starts_with_labels(rows: list[list[str]]) -> bool:
    """Ids, or a column without questions before one that is full of them."""

    def share_of_questions(column: int) -> float:
        return sum("?" in "".join(cells[column : column + 1]) for cells in rows) / len(rows)

    are_ids = all(_ID.fullmatch("".join(cells[:1])) for cells in rows)
    choices_ask_too = share_of_questions(2) > 0.25
    return are_ids or (share_of_questions(0) == 0 and share_of_questions(1) > 0.25 and not choices_ask_too)
