"""A Parquet table's cells as plain values, whichever of its types the writer chose."""

from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
from pyarrow import compute
from pyarrow.parquet import ParquetFile

_BATCH_ROWS = 8192


class ParquetTable:
    def __init__(self, file: ParquetFile) -> None:
        self._file = file
        self._ranges = _range_indexes(file)
        self.names = (*file.schema_arrow.names, *self._ranges)

    @property
    def unpacked_bytes(self) -> int:
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        return sum(group.total_byte_size for group in groups)

    def rows(self, is_read: Callable[[str], bool]) -> Iterator[tuple[Any, ...]]:
        """Of a column that is not read, a cell may tell only whether it is set."""
        ranges = list(map(iter, self._ranges.values()))
        for batch in self._file.iter_batches(_BATCH_ROWS):
            columns = map(_cells, batch.columns, map(is_read, self.names))
            yield from zip(*columns, *ranges, strict=False)


def _range_indexes(file: ParquetFile) -> dict[str, range]:
    """pandas keeps an evenly spaced index in the metadata. A tool that drops rows leaves that stale."""
    indexes = (file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
    ranges = {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in indexes
        if isinstance(index, dict) and index["name"]
    }
    return {name: values for name, values in ranges.items() if len(values) == file.metadata.num_rows}


def _cells(column: Any, is_read: bool) -> list[Any]:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_floating(column.type):  # NumPy and Polars write NaN for a missing number
        column = compute.if_else(compute.is_nan(column), None, column)
    is_text = column.type in (pa.string(), pa.large_string(), pa.string_view())
    if not (is_read or is_text):  # it may hold images, or what Python cannot
        return [is_set or None for is_set in column.is_valid().to_pylist()]
    if column.type in (pa.binary(), pa.large_binary()):  # Impala and older Spark do not mark their text
        column = column.cast(pa.large_string())
    if pa.types.is_timestamp(column.type):  # Python has no nanoseconds
        column = column.cast(pa.timestamp("us"), safe=False)
    if not pa.types.is_nested(column.type):
        return column.to_pylist()
    return [_without_padding(cell) for cell in column.to_pylist(maps_as_pydicts="strict")]


def _without_padding(value: Any) -> Any:
    """Arrow gives all objects in a column the same keys, and fills those that one lacks with nulls."""
    if type(value) is dict:
        return {str(key): _without_padding(item) for key, item in value.items() if item is not None}
    return [_without_padding(item) for item in value] if type(value) is list else value
