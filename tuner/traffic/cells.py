"""One cell's value, from CSV's text or from JSON's and Parquet's types. A ValueError says what is wrong."""

import math
import re
import reprlib
from datetime import UTC, datetime
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.runtime.chat.values import decoded, items
from servetune.tuner.traffic.settings import MAX_THINK_S

MAX_LENGTH = 1 << 24
_SHARED_LENGTHS = 1 << 16
_LENGTHS = tuple(range(_SHARED_LENGTHS))  # an object for each cell would take 32 bytes
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")
_EPOCH = datetime(1970, 1, 1)


def bad_cell(origin: str, column: str, cell: Any, error: ValueError) -> BadInput:
    return BadInput(f"{origin}: {column.strip()} {reprlib.repr(cell)} {error}.")


def length(cell: Any) -> int:
    # A trace has millions, and nearly all are plain.
    if type(cell) is str and len(cell) < 8 and cell.isdecimal():
        cell = int(cell)
    if type(cell) is int and 0 <= cell <= MAX_LENGTH:
        return _LENGTHS[cell] if cell < _SHARED_LENGTHS else cell
    if type(cell) is str and not cell.isdecimal() and _GROUPED.fullmatch(cell.strip()):
        raise ValueError("may hold a thousands separator or a decimal mark. Write plain digits")
    try:
        number = float(cell) if type(cell) is not bool else -1.0
    except (ValueError, TypeError, OverflowError):
        number = -1.0
    if not (0 <= number <= MAX_LENGTH and number.is_integer()):
        raise ValueError(f"is not a count of tokens. Write a whole number from 0 to {MAX_LENGTH}")
    return int(number)


def number(cell: Any) -> float | None:
    """None if it is no finite one."""
    if type(cell) is str and "," in cell:
        if _GROUPED.fullmatch(cell.strip().removeprefix("-")):
            raise ValueError("may hold a thousands separator or a decimal comma. Write 1234 or 1.234")
        cell = cell.replace(",", ".")
    try:
        value = float(cell)
    except (ValueError, TypeError, OverflowError):
        return None
    return value if type(cell) is not bool and math.isfinite(value) else None


def seconds(cell: Any) -> float:
    if (value := number(cell)) is None:
        raise ValueError("is not a time. Write a number such as 12.5")
    return value


def milliseconds(cell: Any) -> float:
    return seconds(cell) / 1e3


def think_time(cell: Any, unit_s: float) -> float:
    if unit_s < 1 and type(cell) is str and _GROUPED.fullmatch(cell.strip()):
        raise ValueError("may hold a thousands separator or a decimal mark. Write plain digits")
    value = number(cell)
    if value is None or not 0 <= value * unit_s <= MAX_THINK_S:
        raise ValueError(f"is not a think time. Write a number from 0 to {MAX_THINK_S / unit_s:.0f}")
    return value * unit_s


def date(cell: Any) -> float:
    """Seconds since 1970. A time without a zone is taken as UTC."""
    if not isinstance(cell, datetime):
        try:
            # Without the colon, a day alone or eight digits of a count would pass.
            cell = datetime.fromisoformat(cell.strip() if ":" in cell else "")
        except (ValueError, TypeError):
            raise ValueError(
                "is not a date and time such as 2023-11-16 18:15:46.68. Write it so; or name a column of "
                "numbers arrival_s or arrival_ms; or use workload.replay=false"
            ) from None
    return (
        cell.astimezone(UTC).replace(tzinfo=None) - _EPOCH if cell.tzinfo else cell - _EPOCH
    ).total_seconds()


def token_ids(cell: Any) -> list[int]:
    ids = items(cell)
    if not (ids and all(type(token) is int for token in ids)):
        raise ValueError("is not a list of token ids. Write one such as [1, 2]")
    return ids


def flag(cell: Any) -> bool:
    word = str(cell).strip().lower()
    if word not in ("true", "false"):
        raise ValueError("is neither true nor false. Write one of them")
    return word == "true"


def fields(cell: Any) -> dict[str, Any]:
    value = decoded(cell)
    if type(value) is not dict:
        raise ValueError("is not an object. Write it as JSON")
    return value
