"""Rows of totals, which spreadsheets put under a table and which would pass for requests."""

from collections.abc import Sequence
from typing import Any

from servetune.tuner.traffic.prompt import Prompt

_CAPTIONS = {"total", "totals", "subtotal", "grand total", "sum", "average", "mean"}
# The third of three rows is too often the sum of the others by chance, as in 10, 20 and 30.
_FEWEST_SUMMED = 3


def says_total(cell: Any) -> bool:
    return type(cell) is str and cell.strip(" :").lower() in _CAPTIONS


def ends_in_totals(prompts: Sequence[Prompt]) -> bool:
    """Whether the last row's lengths are the sums of all before it. Its caption may be in any language."""
    *others, last = prompts
    if len(others) < 2 or last.max_tokens != sum(prompt.max_tokens or 0 for prompt in others):
        return False
    lengths = (prompt.content for prompt in others if isinstance(prompt.content, int))
    return says_total(last.content) or (len(others) >= _FEWEST_SUMMED and last.content == sum(lengths))
