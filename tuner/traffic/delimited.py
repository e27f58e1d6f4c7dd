"""CSV and TSV: where the header is, what separates the cells, and the records themselves."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from pathlib import Path

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base import files as user_files

HEADER_WITHIN = 50  # lines
SAMPLE_LINES = 2 * HEADER_WITHIN
DELIMITERS = ",;\t|"
_RECORDS_TO_FIT = 5


@dataclass(frozen=True)
class Header:
    lines_above: int
    delimiter: str
    cells: list[str]
    weight: int
    is_in_quotes: bool  # by the number of quotes above it, which a title with a lone one upsets


def is_delimited(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def width_of(cells: Sequence[str]) -> int:
    """Spreadsheets pad rows with empty cells."""
    return max((index for index, cell in enumerate(cells, 1) if cell.strip()), default=0)


def sample_records(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    """Read leniently, since the delimiter may be the wrong one."""
    csv.field_size_limit(user_files.MAX_FILE_BYTES)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def find_header(path: Path, sample: list[str], weigh: Callable[[list[str]], int]) -> Header | None:
    """`weigh` says how much a row looks like a header. Titles may stand above it, and prompts hold one."""
    top = sample[:HEADER_WITHIN]
    quotes_above = [0, *accumulate(line.count('"') for line in top)]
    usual = "\t" if path.suffix.lower() == ".tsv" else ","

    def candidates(delimiter: str) -> Iterator[Header]:
        for at in range(len(top)):
            cells = next(sample_records(sample[at:], delimiter))
            if (len(cells) > 1 or delimiter == usual) and (weight := weigh(cells)):
                yield Header(at, delimiter, cells, weight, quotes_above[at] % 2 == 1)

    def likeness(header: Header) -> tuple[int, ...]:
        return not header.is_in_quotes, header.weight, -header.lines_above, len(header.cells)

    def fit_and_likeness(header: Header) -> tuple[int, ...]:
        return not header.is_in_quotes, _fits_its_rows(header, sample), *likeness(header)

    best_of_each = (max(candidates(delimiter), key=likeness, default=None) for delimiter in DELIMITERS)
    return max(filter(None, best_of_each), key=fit_and_likeness, default=None)


def _fits_its_rows(header: Header, sample: list[str]) -> bool:
    below = islice(sample_records(sample[header.lines_above :], header.delimiter), 1, None)
    rows = list(islice(filter(width_of, below), _RECORDS_TO_FIT))
    return bool(rows) and all(width_of(row) <= width_of(header.cells) <= len(row) for row in rows)


def records(
    path: Path, lines: Iterable[str], delimiter: str, lines_above: int, strips_spaces: bool
) -> Iterator[tuple[int, list[str]]]:
    """Those that hold anything, each with the line that it starts on."""
    reader = csv.reader(
        islice(lines, lines_above, None), delimiter=delimiter, skipinitialspace=strips_spaces, strict=True
    )
    number = first = lines_above + 1
    try:
        for cells in reader:
            if cells and (cells[0].strip() or "".join(cells).strip()):
                yield number, cells
            number = first + reader.line_num
    except csv.Error as error:
        raise BadInput(f"{path}, line {number} is not CSV ({error}). Check its quotes.") from None
