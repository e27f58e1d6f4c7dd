"""A user's prompts, conversations or trace. The columns' names tell which it is."""

import gc
import re
import reprlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.runtime.base.notices import Notice, RunWarning
from servetune.tuner.base.files import reading
from servetune.tuner.traffic import cells
from servetune.tuner.traffic.prompt import Prompt
from servetune.tuner.traffic.rows import Names, read_rows, row_word

_FORMS = (
    "Give each request a prompt, prompt_token_ids, messages or conversations; "
    "or, for a trace, arrival_s, prompt_tokens and output_tokens."
)
# What each name stands for, without case, spaces and underscores.
_COLUMNS = {
    **{"prompttokenids": "ids", "messages": "chat", "conversations": "chat", "prompt": "text"},
    **dict.fromkeys(("prompttokens", "contexttokens", "requesttokens", "inputlength"), "length"),
    **dict.fromkeys(("outputtokens", "generatedtokens", "responsetokens", "outputlength"), "output"),
    **dict.fromkeys(("maxtokens", "maxcompletiontokens"), "cap"),
    **{"arrivals": "s", "arrivalms": "ms", "timestamp": "timestamp", "tools": "tools", "body": "body"},
}
# Token ids come first, so that an outputs.jsonl replays exactly.
_CONTENTS: dict[str, Callable[[Any], Any]] = {
    "ids": cells.token_ids,
    "chat": cells.chat,
    "text": cells.text,
    "length": cells.length,
}
# BurstGPT counts seconds and Mooncake milliseconds. Any other timestamp, Azure's among them, is a date.
_CLOCKS = {"requesttokens": cells.seconds, "inputlength": cells.milliseconds}


@dataclass(frozen=True)
class TrafficFile:
    prompts: list[Prompt]  # by arrival, if they have one
    notes: tuple[Notice, ...]

    @property
    def is_timed(self) -> bool:
        return self.prompts[0].arrival_s is not None


def read_traffic(path: Path, key: str = "workload.path", with_times: bool = True) -> TrafficFile:
    with reading(path, key):
        status = path.stat()
    return _read(path, key, with_times, (status.st_size, status.st_mtime_ns))


@contextmanager
def _without_collections() -> Iterator[None]:
    """The collector would walk a trace's million rows again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@lru_cache(maxsize=2)  # a config is settled several times
@_without_collections()
def _read(path: Path, key: str, with_times: bool, _version: object) -> TrafficFile:
    parser, prompts, left_out = _Parser(f"{path}, {row_word(path)}", with_times), [], []
    for number, names, row in read_rows(path, key, lambda name: _plain(name) in _COLUMNS, _FORMS):
        if prompt := parser.parse(number, names, row):
            prompts.append(prompt)
        else:
            left_out.append(number)
    if not prompts:
        raise BadInput(f"{key}: {path} holds no request. {_FORMS}")
    timed = prompts[0].arrival_s is not None
    if odd := next((p for p in prompts if (p.arrival_s is not None) != timed), None):
        raise BadInput(
            f"{odd.origin} has {'no' if timed else 'an'} arrival time, unlike the first request. "
            "Give every request one, or use workload.replay=false."
        )
    if timed:
        prompts.sort(key=attrgetter("arrival_s"))
    reason = "for 0 tokens in or out, or for having no user's turn"
    notes = [
        RunWarning(
            "rows_left_out",
            f"{len(left_out):,} rows are left out {reason}. The first is {parser.source} {n}.",
        )
        for n in left_out[:1]
    ]
    return TrafficFile(prompts, tuple(notes))


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


@dataclass(frozen=True)
class _Layout:
    """Where a row has what."""

    contents: list[tuple[int, Callable[[Any], Any]]]
    outputs: list[int]
    clock: tuple[int, Callable[[Any], float]] | None
    tools: int | None
    body: int | None


class _Parser:
    def __init__(self, source: str, with_times: bool) -> None:
        self.source, self._with_times = source, with_times
        self._layouts: dict[Names, _Layout] = {}

    def parse(self, number: int, names: Names, row: Sequence[Any]) -> Prompt | None:
        """None for what asks for nothing, as a failed request in a log does."""
        layout = self._layouts.get(names)
        if not layout:
            layout = self._layouts[names] = self._layout(number, names)
        for column, read in layout.contents:  # noqa: B007
            cell = row[column]
            if cell is not None and cell != "":
                break
        else:
            body = None if layout.body is None else row[layout.body]
            if type(body) is dict:  # OpenAI's batch files
                return self.parse(number, tuple(body), tuple(body.values()))
            raise BadInput(f"{self.source} {number} holds no prompt, or an empty one. {_FORMS}")
        output = arrival_s = None
        try:
            with_tools = layout.tools is not None and read is cells.chat
            content = cells.chat(cell, row[layout.tools or 0]) if with_tools else read(cell)
            for column in layout.outputs:
                cell = row[column]
                if cell is not None and cell != "":
                    output = cells.length(cell)
                    break
            if layout.clock:
                column, read = layout.clock
                arrival_s = read(row[column])
        except ValueError as error:
            shown = reprlib.repr(row[column])
            raise BadInput(f"{self.source} {number}: {names[column].strip()} {shown} {error}.") from None
        if output is None and type(content) is int:
            raise BadInput(f"{self.source} {number} has a prompt's length, but no output's. {_FORMS}")
        return Prompt(content, self.source, number, output, arrival_s) if content and output != 0 else None

    def _layout(self, number: int, names: Names) -> _Layout:
        columns: dict[str, int] = {}
        for index, name in enumerate(names):
            kind = _COLUMNS.get(_plain(name))
            if kind and columns.setdefault(kind, index) != index:
                raise BadInput(
                    f"{self.source} {number} has both {names[columns[kind]]!r} and {name!r}, "
                    "which mean the same. Keep one."
                )
        contents = [(columns[kind], read) for kind, read in _CONTENTS.items() if kind in columns]
        dialect = _plain(names[columns["length"]]) if "length" in columns else ""
        readers = {
            "s": cells.seconds,
            "ms": cells.milliseconds,
            "timestamp": _CLOCKS.get(dialect, cells.date),
        }
        clocks = [(columns[kind], read) for kind, read in readers.items() if kind in columns]
        if self._with_times and not clocks and [read for _, read in contents] == [cells.length]:
            raise BadInput(
                f"{self.source} {number} has lengths, but no arrival_s, arrival_ms or timestamp. "
                "Add one, or use workload.replay=false."
            )
        outputs = [columns[kind] for kind in ("output", "cap") if kind in columns]
        clock = clocks[0] if clocks and self._with_times else None
        return _Layout(contents, outputs, clock, columns.get("tools"), columns.get("body"))
