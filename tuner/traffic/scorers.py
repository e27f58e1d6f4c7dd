"""What counts as the right answer. A ValueError says what is wrong with one that a user gave."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Literal

from servetune.tuner.traffic import cells

ScorerName = Literal["exact", "contains", "number", "regex"]
Check = Callable[[str], bool]  # takes a reply

_NUMBER = re.compile(r"(?:(?<![\w)])-)?[0-9][0-9,]*(?:\.[0-9]+)?")
_GSM8K_MARK = "####"


def last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def check_for(scorer: ScorerName, answer: str) -> Check:
    """Space around a reply or an answer does not count."""
    check = _SCORERS[scorer](answer.strip())
    return lambda reply: check(reply.strip())


def _number(answer: str) -> Check:
    _, mark, text = answer.rpartition(_GSM8K_MARK)
    value = cells.number(text.replace(",", "") if mark else text)
    if value is None:
        raise ValueError("is not a number, which probes.scorer=number needs")
    return lambda reply: (found := last_number(reply)) is not None and float(found) == value


def _regex(answer: str) -> Check:
    try:
        pattern = re.compile(answer)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"is not a regular expression ({error})") from None
    return lambda reply: bool(pattern.search(reply))


_SCORERS: dict[ScorerName, Callable[[str], Check]] = {
    "exact": lambda answer: lambda reply: reply == answer,
    "contains": lambda answer: lambda reply: answer in reply,
    "number": _number,
    "regex": _regex,
}
