"""What a run has to say beside its figures."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RunWarning:
    """A figure may mislead, or a part of the input was not used. A healthy run has none."""

    code: str  # for scripts; docs/warnings.md lists them
    text: str  # whole sentences, which say what to do


Notice = str | RunWarning  # plain text only informs
