"""A JSON array, item by item: for their lines, and so that the whole is never in memory."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TextIO

_BLOCK = 1 << 20  # characters
_TOKEN = re.compile(r"[^ \t\r\n]")
_AFTER_AN_ITEM = re.compile(r"[ \t\r\n]*(?:,|(?=\]))")


@dataclass
class NotJson(Exception):
    line: int
    error: Exception


def array_items(file: TextIO) -> Iterator[tuple[int, Any]]:
    """Each with the line that it starts on. The file's first block holds the opening bracket."""
    text, decode = file.read(_BLOCK), json.JSONDecoder().raw_decode
    start, counted, line = text.index("[") + 1, 0, 1  # `line` is that of the text at `counted`
    while True:
        start = _after_space(text, start)
        line, counted = line + text.count("\n", counted, start), start
        if text.startswith("]", start):
            break
        try:
            value, end = decode(text, start)
            if not (after := _AFTER_AN_ITEM.match(text, end)):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, _after_space(text, end))
        except (ValueError, RecursionError) as error:
            # The item may go on in the next block. Doubling keeps a long one from being parsed often.
            if more := file.read(max(_BLOCK, len(text) - start)):
                text, start, counted = text[start:] + more, 0, 0
                continue
            raise NotJson(line + text.count("\n", start, getattr(error, "pos", start)), error) from None
        yield line, value
        start = after.end()
    rest = text[start + 1 :] + file.read()
    if (extra := _after_space(rest, 0)) < len(rest):
        raise NotJson(line + rest.count("\n", 0, extra), ValueError("Extra data"))


def _after_space(text: str, position: int) -> int:
    token = _TOKEN.search(text, position)
    return token.start() if token else len(text)
