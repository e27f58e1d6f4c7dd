"""Where a row of traffic has what, by the names of its columns."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.tuner.traffic import cells
from servetune.tuner.traffic.layouts import TRAFFIC_MEANINGS, Layout, Meaning, layout_of, plain
from servetune.tuner.traffic.rows import Names, RowFormat
from servetune.tuner.traffic.unused import LABEL, SUPERSEDED, UNKNOWN, Reason

FORMS = (
    "Give each request a prompt, prompt_token_ids, messages or conversations; "
    "or, for a trace, arrival_s, prompt_tokens and output_tokens."
)
# A row sends the first of these that it has. Token ids lead, so that an outputs.jsonl replays exactly.
_CONTENTS: tuple[Meaning, ...] = ("ids", "chat", "prompt", "input_ids", "length", "turns", "text")
_CLOCKS: tuple[Meaning, ...] = ("seconds", "milliseconds", "timestamp")
_THINK_UNITS_S: dict[Meaning | None, float] = {"think_seconds": 1, "think_milliseconds": 1e-3}
# Cells also hold everyday words such as `text`, which must not outweigh the header above them.
_HEADER_WEIGHTS: dict[Meaning | None, int] = {
    **dict.fromkeys((*_CONTENTS, *_CLOCKS, "output", "cap"), 4),
    **dict.fromkeys(("turns", "text", "nested"), 1),
}
_RANKS = {name: rank for rank, name in enumerate(TRAFFIC_MEANINGS)}
_LONGEST_NAME = 200
_DEEPEST = 2  # as in body.extra_body.top_k


def _depth_and_name(name: str) -> tuple[int, str]:
    """A field of a nested object is named `body.messages`, both here and by pandas."""
    *outer, inner = name[:_LONGEST_NAME].split(".")
    if len(outer) <= _DEEPEST and all(TRAFFIC_MEANINGS.get(plain(part)) == "nested" for part in outer):
        return len(outer), plain(inner)
    return 0, plain(name[:_LONGEST_NAME])


def own_name(name: str) -> str:
    """In its plain form, and without the objects that hold it."""
    return _depth_and_name(name)[1]


def _meaning(name: str) -> Meaning | None:
    return TRAFFIC_MEANINGS.get(own_name(name))


def think_reader(name: str) -> Callable[[Any], float] | None:
    """For a column, or a field of a turn, that holds a think time."""
    unit_s = _THINK_UNITS_S.get(_meaning(name))
    return partial(cells.think_time, unit_s=unit_s) if unit_s else None


def is_output_length(name: str) -> bool:
    return _meaning(name) in ("output", "cap")


def _weigh_header(names: list[str]) -> int:
    return sum(_HEADER_WEIGHTS.get(TRAFFIC_MEANINGS.get(name), 0) for name in set(map(own_name, names)))


TRAFFIC_ROWS = RowFormat(
    lambda name: _meaning(name) not in (None, "label", "sampling", "hashes"), _weigh_header, FORMS
)
EXTRA_ROWS = RowFormat(lambda name: _meaning(name) in ("nested", "sampling", "hashes"), _weigh_header, FORMS)


@dataclass(frozen=True)
class Clock:
    column: int
    read: Callable[[Any], float]
    is_guessed: bool = False  # it is read as milliseconds, until all times have been seen


@dataclass(slots=True)
class Columns:
    """Each list holds indices, the preferred one first."""

    names: Names
    meanings: list[Meaning | None]
    contents: list[int]
    outputs: list[int]
    clock: Clock | None
    beside_chat: list[int]  # system text, tools and template settings
    nested: list[int]
    sampling: list[int]
    hashes: int | None
    session: int | None
    think: tuple[int, Callable[[Any], float]] | None
    holds_whole_requests: bool  # and not only what is new in a session
    layout: Layout
    url: int | None
    caption: int | None  # where a trace's row of totals would say so
    unread: dict[int, Reason]  # each is taken out once it has held something and is named

    def with_meaning(self, meaning: Meaning) -> list[int]:
        return [column for column in self.beside_chat if self.meanings[column] == meaning]


def locate_columns(names: Names, first_row: Sequence[Any], origin: str, with_times: bool) -> Columns:
    depths, own_names = zip(*map(_depth_and_name, names), strict=True) if names else ((), ())
    meanings = [TRAFFIC_MEANINGS.get(name) for name in own_names]
    _refuse_repeats(names, meanings, origin)

    def having(*wanted: Meaning) -> list[int]:
        """In the table's order. A request's own field comes before that of the row around it."""
        found = (column for column, meaning in enumerate(meanings) if meaning in wanted)
        return sorted(found, key=lambda column: (_RANKS[own_names[column]], -depths[column]))

    contents = [column for meaning in _CONTENTS for column in having(meaning)]
    if len(contents) > len(having("text")):
        for column in having("text"):
            meanings[column] = "label" if having("ids") else None  # an outputs.jsonl's answer, or unknown
            contents.remove(column)
    clocks = having(*_CLOCKS)
    is_trace = bool(contents) and contents == having("length")
    sessions, hashes = having("session"), having("hashes")
    thinks = having("think_seconds", "think_milliseconds")
    if with_times and is_trace and not (clocks or sessions):
        raise BadInput(
            f"{origin} has lengths, but no arrival_s, arrival_ms or timestamp. "
            "Add one, or use workload.replay=false."
        )
    urls = having("url") if any(depths[column] for column in having("prompt")) else []
    unread = {
        column: UNKNOWN if meaning in (None, "nested") else LABEL
        for column, meaning in enumerate(meanings)
        if meaning in (None, "nested", "label", "url") and column not in urls
    }
    if names and re.fullmatch(r"\s*#?\s*", names[0]):  # an index, as pandas and people write it
        unread[0] = LABEL
    unread |= dict.fromkeys(clocks[1:], SUPERSEDED) if with_times else dict.fromkeys(clocks, LABEL)
    unread |= dict.fromkeys((*sessions[1:], *hashes[1:], *thinks[1:]), SUPERSEDED)
    layout = layout_of([name for name, meaning in zip(own_names, meanings, strict=True) if meaning])
    clock = None
    if clocks and with_times:
        clock = _clock(clocks[0], meanings[clocks[0]], first_row[clocks[0]], layout)
    read_think = think_reader(names[thinks[0]]) if thinks else None
    return Columns(
        names,
        meanings,
        contents,
        outputs=having("output") + having("cap"),
        clock=clock,
        beside_chat=having("system", "tools", "settings", "setting"),
        nested=having("nested"),
        sampling=having("sampling"),
        hashes=hashes[0] if hashes else None,
        session=sessions[0] if sessions else None,
        think=(thinks[0], read_think) if read_think else None,
        holds_whole_requests=layout.lengths_are_whole or any(depths[column] for column in contents),
        layout=layout,
        url=urls[0] if urls else None,
        caption=min((*unread, *sessions, *hashes), default=None) if is_trace else None,
        unread=unread,
    )


def _refuse_repeats(names: Names, meanings: list[Meaning | None], origin: str) -> None:
    first_names: dict[str, str] = {}
    for name, meaning in zip(names, meanings, strict=True):
        if meaning in (None, "label"):
            continue
        if plain(name) in first_names:
            raise BadInput(
                f"{origin} has both {first_names[plain(name)]!r} and {name!r}, which mean the same. Keep one."
            )
        first_names[plain(name)] = name


def _clock(column: int, meaning: Meaning | None, first_cell: Any, layout: Layout) -> Clock:
    if meaning != "timestamp":
        return Clock(column, cells.seconds if meaning == "seconds" else cells.milliseconds)
    unit = layout.timestamp_unit
    if unit == "date" or isinstance(first_cell, datetime) or ":" in str(first_cell):
        return Clock(column, cells.date)
    return Clock(column, cells.seconds) if unit == "seconds" else Clock(column, cells.milliseconds, True)
