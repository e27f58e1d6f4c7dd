"""Values as users write them in JSON. A ValueError says what is wrong."""

import json
import math
from typing import Any


def text(cell: Any) -> str:
    if type(cell) is not str:
        raise ValueError("is not text. Put it in quotes")
    try:
        cell.encode()
    except UnicodeEncodeError:
        raise ValueError("holds half of a surrogate pair. Mend that character") from None
    return cell


def decoded(cell: Any) -> Any:
    """A CSV cell holds a list or an object as JSON. None for text that is not JSON."""
    try:
        return json.loads(cell) if type(cell) is str else cell
    except (ValueError, RecursionError):
        return None


def items(cell: Any) -> list[Any]:
    value = decoded(cell)
    if type(value) is not list:
        raise ValueError("is not a list. Write it as JSON")
    return value


def is_empty(cell: Any) -> bool:
    if type(cell) is float:
        return math.isnan(cell)  # pandas holds a missing cell so, and json.dumps writes it
    return cell is None or cell in ([], {}) or (type(cell) is str and not cell.strip())
