"""One cell's value, from CSV's text or from JSON's and Parquet's types. A ValueError says what is wrong."""

import json
import math
import re
from datetime import UTC, datetime
from typing import Any

from servetune.tuner.traffic.prompt import Chat

MAX_LENGTH = 1 << 24
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")
_EPOCH = datetime(1970, 1, 1)
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant"},
}


def length(cell: Any) -> int:
    # A trace has millions, and nearly all are plain.
    if type(cell) is int and 0 <= cell <= MAX_LENGTH:
        return cell
    if type(cell) is str and len(cell) < 8 and cell.isdecimal():
        return int(cell)
    if type(cell) is str and not cell.isdecimal() and _GROUPED.fullmatch(cell.strip()):
        raise ValueError("may hold a thousands separator or a decimal mark. Write plain digits")
    try:
        number = float(cell) if type(cell) is not bool else -1.0
    except (ValueError, TypeError, OverflowError):
        number = -1.0
    if not (0 <= number <= MAX_LENGTH and number.is_integer()):
        raise ValueError(f"is not a count of tokens. Write a whole number from 0 to {MAX_LENGTH}")
    return int(number)


def seconds(cell: Any) -> float:
    if type(cell) is str and "," in cell:
        if _GROUPED.fullmatch(cell.strip()):
            raise ValueError("may hold a thousands separator or a decimal comma. Write 1234 or 1.234")
        cell = cell.replace(",", ".")
    try:
        number = float(cell)
        if type(cell) is not bool and math.isfinite(number):
            return number
    except (ValueError, TypeError, OverflowError):
        pass
    raise ValueError("is not a time. Write a number such as 12.5")


def milliseconds(cell: Any) -> float:
    return seconds(cell) / 1e3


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


def text(cell: Any) -> str:
    if type(cell) is not str:
        raise ValueError("is not text. Put it in quotes")
    try:
        cell.encode()
    except UnicodeEncodeError:
        raise ValueError("holds half of a surrogate pair. Mend that character") from None
    return cell


def token_ids(cell: Any) -> list[int]:
    ids = _nested(cell)
    if not (ids and all(type(token) is int for token in ids)):
        raise ValueError("is not a list of token ids. Write one such as [1, 2]")
    return ids


def chat(cell: Any, tools: Any = None) -> Chat | None:
    """All before the last answer, which the model gives anew. None if the user never speaks."""
    messages = [_message(turn) for turn in _nested(cell)]
    while messages and messages[-1]["role"] not in ("user", "tool"):
        messages.pop()
    return Chat(messages, _nested(tools) if tools else None) if messages else None


def _nested(cell: Any) -> list[Any]:
    try:
        value = json.loads(cell) if type(cell) is str else cell
    except (ValueError, RecursionError):
        value = None
    if type(value) is not list:
        raise ValueError("is not a list. Write it as JSON")
    return value


def _message(turn: Any) -> dict[str, Any]:
    """OpenAI's role and content, or ShareGPT's from and value."""
    fields = {k.lower(): v for k, v in turn.items() if v is not None} if type(turn) is dict else {}
    speaker, content = (
        fields.pop("role", fields.pop("from", None)),
        fields.pop("content", fields.pop("value", None)),
    )
    role = _ROLES.get(str(speaker).strip().lower())
    if not role:
        raise ValueError(f"has a turn by {speaker!r}. Give each a role: system, user, assistant or tool")
    if type(content) is list:
        if not all(type(part) is dict and type(part.get("text")) is str for part in content):
            raise ValueError("has a part that is not text. Leave out images and sound")
        content = "\n".join(part["text"] for part in content)
    if type(content) is not str and not (content is None and "tool_calls" in fields):
        raise ValueError("has a turn without text. Give each its content")
    return {**fields, "role": role, "content": text(content or "")}
