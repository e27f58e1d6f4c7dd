"""The rows of a JSON Lines, JSON, CSV or Parquet file, each with its place in the file."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base import files as user_files

MAX_ROWS = 2_000_000
_HEADER_WITHIN = 50  # lines
_DELIMITERS = ",;\t|"
_SPACE = re.compile(r"[ \t\r\n]*")

Names = tuple[str, ...]
Row = tuple[int, Names, Sequence[Any]]  # its number, its columns' names and its cells


def row_word(path: Path) -> str:
    return "row" if path.suffix.lower() == ".parquet" else "line"


def read_rows(path: Path, key: str, is_known: Callable[[str], bool], forms: str) -> Iterator[Row]:
    """`is_known` tells the columns that matter, and so a header from a title. `forms` is the mend."""
    with user_files.reading(path, key):
        suffix = path.suffix.lower()
        if suffix == ".parquet":
            yield from _parquet(path, is_known, forms)
        elif suffix in (".csv", ".tsv"):
            yield from _csv(path, is_known, forms)
        else:
            yield from json_rows(path, forms)


def _check_count(path: Path, rows: int) -> None:
    if rows > MAX_ROWS:
        raise BadInput(f"{path} has over {MAX_ROWS:,} rows. Use a part of it.")


def _check_lines(path: Path) -> None:
    """Counting takes a hundredth of the time that parsing does. One line is the header's."""
    with path.open("rb") as file:
        _check_count(path, sum(block.count(b"\n") for block in iter(partial(file.read, 1 << 22), b"")) - 1)


def json_rows(path: Path, forms: str) -> Iterator[Row]:
    with path.open(encoding="utf-8-sig") as file:
        is_array = file.read(4096).lstrip().startswith("[")
    for number, value in _json_array(path, forms) if is_array else _json_lines(path, forms):
        if type(value) is not dict:
            raise BadInput(f"{path}, line {number} is not a JSON object. {forms}")
        yield number, tuple(value), tuple(value.values())


def _json_lines(path: Path, forms: str) -> Iterator[tuple[int, Any]]:
    _check_lines(path)
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            try:
                if not line.isspace():
                    yield number, from_json(line)
            except (ValueError, RecursionError) as error:
                raise _not_json(path, number, error, forms) from None


def _json_array(path: Path, forms: str) -> Iterator[tuple[int, Any]]:
    """Item by item, for their lines, and so that not all are in memory at once."""
    text, decode = path.read_text(encoding="utf-8-sig"), json.JSONDecoder().raw_decode

    def after_space(position: int) -> int:
        match = _SPACE.match(text, position)
        return match.end() if match else position

    start, counted, number, items = after_space(text.index("[") + 1), 0, 1, 0
    try:
        while not text.startswith("]", start):
            number, counted, items = number + text.count("\n", counted, start), start, items + 1
            _check_count(path, items)
            value, end = decode(text, start)
            yield number, value
            end = after_space(end)
            if not text.startswith((",", "]"), end):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, end)
            start = after_space(end + 1) if text[end] == "," else end
        end = after_space(start + 1)
        if end < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except (ValueError, RecursionError) as error:
        raise _not_json(path, getattr(error, "lineno", number), error, forms) from None


def _not_json(path: Path, number: int, error: Exception, forms: str) -> BadInput:
    cause = getattr(error, "msg", str(error).partition(" at line ")[0])  # its own count starts at this line
    cause = cause.replace("unexpected end of hex escape", "half of a surrogate pair")
    return BadInput(f"{path}, line {number} is not JSON ({cause}). {forms}")


def _csv(path: Path, is_known: Callable[[str], bool], forms: str) -> Iterator[Row]:
    _check_lines(path)
    csv.field_size_limit(user_files.MAX_FILE_BYTES)
    with path.open(encoding="utf-8-sig") as file:
        top = list(islice(file, _HEADER_WITHIN))
        candidates = [
            (sum(map(is_known, next(csv.reader([line], delimiter=mark, skipinitialspace=True)))), -at, mark)
            for at, line in enumerate(top)
            for mark in _DELIMITERS
        ]
        known, negated, delimiter = max(candidates, key=lambda found: found[:2], default=(0, 0, ","))
        if not known:
            raise BadInput(f"{path} has no header in its first {_HEADER_WITHIN} lines. {forms}")
        titles = -negated
        file.seek(0)
        # A prompt keeps its leading spaces, unless the header shows that the delimiter brings them.
        padded = f"{delimiter} " in top[titles]
        reader = csv.reader(
            islice(file, titles, None), delimiter=delimiter, skipinitialspace=padded, strict=True
        )
        ended = titles
        try:
            header = next(reader)
            names, width = tuple(header), max(index for index, name in enumerate(header, 1) if name.strip())
            ended += reader.line_num
            for cells in reader:
                number, ended = ended + 1, titles + reader.line_num
                if cells == header or not "".join(cells).strip():  # files that were joined repeat it
                    continue
                if len(cells) < width or (len(cells) > width and "".join(cells[width:]).strip()):
                    raise BadInput(
                        f"{path}, line {number} has {len(cells)} cells, and the header has {width}. "
                        f"Fill every column, and quote a cell that holds {delimiter!r}."
                    )
                yield number, names, cells
        except csv.Error as error:
            raise BadInput(f"{path}, line {ended + 1} is not CSV ({error}). Check its quotes.") from None


def _parquet(path: Path, is_known: Callable[[str], bool], forms: str) -> Iterator[Row]:
    import pyarrow as pa  # a fifth of a second, which other formats need not pay
    from pyarrow.parquet import ParquetFile

    def values(column: Any) -> list[Any]:
        if pa.types.is_timestamp(column.type):  # Python has no nanoseconds
            column = column.cast(pa.timestamp("us"), safe=False)
        return column.to_pylist()

    try:
        with ParquetFile(path) as file:
            _check_count(path, file.metadata.num_rows)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            limit = user_files.MAX_FILE_BYTES
            if sum(group.total_byte_size for group in groups) > limit:
                raise BadInput(f"{path} unpacks to over {limit >> 20} MiB. Use a part of it.")
            names = tuple(filter(is_known, file.schema_arrow.names))
            if not names:
                raise BadInput(f"{path} has only the columns {', '.join(file.schema_arrow.names)}. {forms}")
            batches = file.iter_batches(columns=names)
            rows = (cells for batch in batches for cells in zip(*map(values, batch.columns), strict=True))
            yield from ((number, names, cells) for number, cells in enumerate(rows, 1))
    except pa.ArrowException as error:
        raise BadInput(f"{path} cannot be read as Parquet ({error}). Save it again.") from None
