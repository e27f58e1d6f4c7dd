"""The rows of a JSON Lines, JSON, CSV or Parquet file, each with its place in the file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base import files as user_files
from servetune.tuner.traffic import delimited
from servetune.tuner.traffic.json_array import NotJson, array_items
from servetune.tuner.traffic.unused import TITLE, Unused, listed, quoted

MAX_ROWS = 2_000_000
_BLOCK = 1 << 22

Names = tuple[str, ...]
Row = tuple[int, Names, Sequence[Any]]  # its number, its columns' names and its cells


@dataclass(frozen=True)
class RowFormat:
    """What the rows of a kind of file hold."""

    is_read: Callable[[str], bool]  # whether a column's cells matter, or only that there are any
    weigh_header: Callable[[list[str]], int]  # 0 for a row that cannot be the header
    forms: str  # how to mend a file


def source_of(path: Path) -> str:
    """What a row's number follows in a message."""
    return f"{path}, {'row' if _is_parquet(path) else 'line'}"


def _is_parquet(path: Path) -> bool:
    return path.name.lower().endswith((".parquet", ".parquet.gzip", ".parq", ".pq"))


def read_rows(path: Path, row_format: RowFormat, unused: Unused) -> Iterator[Row]:
    if _is_parquet(path):
        return _parquet(path, row_format)
    if delimited.is_delimited(path):
        return _csv(path, row_format, unused)
    return _json_rows(path, row_format.forms)


def _check_count(path: Path, rows: int) -> None:
    if rows > MAX_ROWS:
        raise BadInput(f"{path} has over {MAX_ROWS:,} rows. Use a part of it.")


def check_lines(path: Path) -> None:
    """Counting takes a hundredth of the time that parsing does. One line is the header's."""
    with path.open("rb") as file:
        _check_count(path, sum(block.count(b"\n") for block in iter(partial(file.read, _BLOCK), b"")) - 1)


def _json_rows(path: Path, forms: str) -> Iterator[Row]:
    with path.open(encoding="utf-8-sig") as file:
        is_array = file.read(4096).lstrip().startswith("[")
    for number, value in _json_array(path, forms) if is_array else _json_lines(path, forms):
        if type(value) is not dict:
            raise BadInput(f"{path}, line {number} is not a JSON object. {forms}")
        yield number, tuple(value), tuple(value.values())


def _json_lines(path: Path, forms: str) -> Iterator[tuple[int, Any]]:
    check_lines(path)
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            try:
                if not line.isspace():
                    yield number, from_json(line)
            except (ValueError, RecursionError) as error:
                raise _not_json(path, number, error, forms) from None


def _json_array(path: Path, forms: str) -> Iterator[tuple[int, Any]]:
    with path.open(encoding="utf-8-sig") as file:
        try:
            for count, item in enumerate(array_items(file), 1):
                _check_count(path, count)
                yield item
        except NotJson as flaw:
            raise _not_json(path, flaw.line, flaw.error, forms) from None


def _not_json(path: Path, number: int, error: Exception, forms: str) -> BadInput:
    cause = getattr(error, "msg", str(error).partition(" at line ")[0])  # its own count starts at this line
    cause = cause.replace("unexpected end of hex escape", "half of a surrogate pair")
    return BadInput(f"{path}, line {number} is not JSON ({cause}). {forms}")


def name_title(lines: list[str], unused: Unused) -> None:
    """`lines` stand above a header."""
    for number, line in enumerate(lines, 1):
        if title := line.strip(f"{delimited.DELIMITERS} \n"):
            unused.add(TITLE, title, number)
            return


def _csv(path: Path, row_format: RowFormat, unused: Unused) -> Iterator[Row]:
    check_lines(path)
    with path.open(encoding="utf-8-sig") as file:
        sample = list(islice(file, delimited.SAMPLE_LINES))
        found = delimited.find_header(path, sample, row_format.weigh_header)
        if not found:
            first = next((line.strip() for line in sample if line.strip()), "")
            raise BadInput(
                f"{path} has no header with a column that servetune knows in its first "
                f"{delimited.HEADER_WITHIN} lines. It starts with {quoted(first)}. {row_format.forms}"
            )
        delimiter, above = found.delimiter, found.lines_above
        name_title(sample[:above], unused)
        # A prompt keeps its leading spaces, unless the header shows that the delimiter brings them.
        is_padded = f"{delimiter} " in sample[above]
        records = delimited.records(path, chain(sample, file), delimiter, above, is_padded)
        _, header = next(records)
        width = delimited.width_of(header)
        names = tuple(header[:width])
        for number, cells in records:
            if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
                raise BadInput(
                    f"{path}, line {number} has {len(cells)} cells, and the header has {width}. "
                    f"Fill every column, and quote a cell that holds {delimiter!r}."
                )
            if cells != header:  # files that were joined repeat it
                yield number, names, cells


def _parquet(path: Path, row_format: RowFormat) -> Iterator[Row]:
    from pyarrow import ArrowException  # a fifth of a second, which other formats need not pay
    from pyarrow.parquet import ParquetFile

    from servetune.tuner.traffic.parquet import ParquetTable

    try:
        with ParquetFile(path, buffer_size=_BLOCK, pre_buffer=False) as file:
            _check_count(path, file.metadata.num_rows)
            table, limit = ParquetTable(file), user_files.MAX_FILE_BYTES
            if table.unpacked_bytes > limit:
                raise BadInput(f"{path} unpacks to over {limit >> 20} MiB. Use a part of it.")
            if not row_format.weigh_header(list(table.names)):
                raise BadInput(f"{path} has only the columns {listed(list(table.names))}. {row_format.forms}")
            rows = enumerate(table.rows(row_format.is_read), 1)
            yield from ((number, table.names, cells) for number, cells in rows)
    except (ArrowException, KeyError) as error:  # a KeyError is a map's repeated key
        raise BadInput(f"{path} cannot be read as Parquet ({error}). Save it again.") from None
