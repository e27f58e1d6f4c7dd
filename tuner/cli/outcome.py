"""What this process's command has to tell a caller beside its exit code."""

from dataclasses import dataclass
from pathlib import Path


@dataclass
class Outcome:
    folder: Path | None = None
    error: str | None = None  # the last, if a sweep has several


outcome = Outcome()
