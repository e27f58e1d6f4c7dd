"""Mooncake's timestamps count milliseconds, and GuideLLM's count seconds under the same names."""

from pathlib import Path

import numpy as np

from servetune.runtime.base.errors import BadInput
from servetune.runtime.base.notices import Notice, RunWarning
from servetune.tuner.traffic.columns import Columns
from servetune.tuner.traffic.prompt import Prompt

_UNIX_SECONDS = (1e9, 4e9)  # the years 2001 to 2096
# These are mean gaps between requests, in the file's own unit.
_SHORT_GAP = 20  # as milliseconds, 50 requests a second
_LONG_GAP = 600  # as seconds, a request every ten minutes
_MEND = "name the column arrival_s or arrival_ms"


def settle_time_unit(path: Path, prompts: list[Prompt], layouts: list[Columns]) -> list[Notice]:
    """`prompts` have their timestamps read as milliseconds. It rescales them if need be."""
    guessed = [columns for columns in layouts if columns.clock and columns.clock.is_guessed]
    if not guessed:
        return []
    times = np.array([prompt.arrival_s for prompt in prompts], float)
    timed = np.flatnonzero(~np.isnan(times))
    stamps = 1e3 * times[timed]
    if not (len(stamps) and (span := np.ptp(stamps))):
        return []
    first = stamps.min()
    gap = span / (len(stamps) - 1)
    are_whole = np.allclose(stamps, stamps.round(), rtol=1e-14, atol=0)
    earliest, latest = _UNIX_SECONDS
    are_unix_milliseconds = 1e3 * earliest <= first < 1e3 * latest
    are_seconds = earliest <= first < latest or (
        not are_whole and not are_unix_milliseconds and gap < _SHORT_GAP
    )
    are_milliseconds = are_unix_milliseconds or (first < 1e3 * earliest and (are_whole or gap > _LONG_GAP))
    has_other_clocks = any(columns.clock and not columns.clock.is_guessed for columns in layouts)
    if has_other_clocks or not (are_seconds or are_milliseconds):
        raise BadInput(
            f"{path}: the unit of its timestamps cannot be told, since tools write both seconds and "
            f"milliseconds in this layout. To give it, {_MEND}."
        )
    if are_seconds:
        for index, seconds in zip(timed, stamps.round(9).tolist(), strict=True):
            prompts[index] = prompts[index]._replace(arrival_s=seconds)
    unit, duration_s = ("seconds", span) if are_seconds else ("milliseconds", span / 1e3)
    text = (
        f"The timestamps of {path} are read as {unit}, so its requests arrive over {duration_s:,.6g} s. "
        f"If that is wrong, {_MEND}."
    )
    is_mooncakes = any(columns.hashes is not None for columns in guessed)
    is_in_doubt = not (are_seconds or are_unix_milliseconds or is_mooncakes) and gap < _SHORT_GAP
    return [RunWarning("time_unit", text) if is_in_doubt else text]
