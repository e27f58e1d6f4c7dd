"""Warnings and notes are written for a terminal, and mark a command with backticks."""

import re


def code_spans(text: str) -> list[tuple[str, bool]]:
    """Its parts, each with whether it is code."""
    parts = re.split(r"`([\w .=-]+)`", text)
    return [(part, index % 2 == 1) for index, part in enumerate(parts)]
