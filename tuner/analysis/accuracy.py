"""Whether a model's answer is the known one."""

import re
from decimal import Decimal


def matches_gsm8k(text: str, answer: str) -> bool:
    """Whether the last number in `text` is the answer."""
    numbers = re.findall(r"(?:(?<![\w)])-)?[0-9][0-9,]*(?:\.[0-9]+)?", text)
    return bool(numbers) and Decimal(numbers[-1].replace(",", "")) == Decimal(answer.replace(",", ""))
