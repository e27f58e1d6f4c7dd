"""A user's prompts, conversations or trace. The columns' names tell which it is."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count, islice
from pathlib import Path

from servetune.runtime.base.errors import BadInput
from servetune.runtime.base.notices import Notice, RunWarning
from servetune.tuner.base.files import reading
from servetune.tuner.base.garbage import without_collections
from servetune.tuner.traffic.columns import EXTRA_ROWS, FORMS, TRAFFIC_ROWS, Columns
from servetune.tuner.traffic.layouts import Meaning
from servetune.tuner.traffic.prompt import Extras, Prompt
from servetune.tuner.traffic.row_parser import RowParser
from servetune.tuner.traffic.rows import read_rows, source_of
from servetune.tuner.traffic.sessions import by_arrival, joined_by_session
from servetune.tuner.traffic.settings import Turns
from servetune.tuner.traffic.time_unit import settle_time_unit
from servetune.tuner.traffic.totals import ends_in_totals
from servetune.tuner.traffic.unused import Unused


@dataclass(frozen=True)
class TrafficFile:
    path: Path
    key: str  # that names it
    prompts: list[Prompt]  # one for each row; by arrival, if they have one
    notes: tuple[Notice, ...]  # on the rows that are left out
    column_notes: tuple[Notice, ...]
    layouts: Sequence[Columns]

    @property
    def is_timed(self) -> bool:
        return self.prompts[0].arrival_s is not None

    @property
    def notices(self) -> list[Notice]:
        """What every run has to say of the file."""
        return [*self.notes, *self.column_notes]

    def columns_of(self, *meanings: Meaning) -> list[str]:
        named = (pair for each in self.layouts for pair in zip(each.names, each.meanings, strict=True))
        return list(dict.fromkeys(name for name, meaning in named if meaning in meanings))

    @property
    def has_sessions(self) -> bool:
        """Of more than one row."""
        return len(self._sessions) < len(self.prompts)

    def follows_sessions(self, turns: Turns | None) -> bool:
        """Without think times the rows are a workload as they stand, which they were in format 1."""
        return self._has_think_times if turns is None else turns == "all"

    def openings(self, turns: Turns | None) -> list[Prompt]:
        """The first request of each conversation."""
        return self._sessions if self.follows_sessions(turns) else self.prompts

    def extras(self, openings: Sequence[Prompt], for_settings: bool, for_hashes: bool) -> dict[int, Extras]:
        """By row. The file is read once more, as far as these conversations reach."""
        if not ((for_settings and self.columns_of("sampling")) or (for_hashes and self.columns_of("hashes"))):
            return {}
        wanted = {turn.row for opening in openings for turn in opening.turns if turn.row is not None}
        unused = Unused(source_of(self.path))  # all that it gets has been said
        parser = RowParser(unused, with_times=False)
        with reading(self.path, self.key), without_collections():
            rows = islice(read_rows(self.path, EXTRA_ROWS, unused), max(wanted, default=0) + 1)
            return {index: parser.extras(row) for index, row in enumerate(rows) if index in wanted}

    @cached_property
    def _has_think_times(self) -> bool:
        turns = (turn for prompt in self.prompts if prompt.session is not None for turn in prompt.turns)
        return bool(self.columns_of("session")) and any(turn.think_s is not None for turn in turns)

    @cached_property
    def _sessions(self) -> list[Prompt]:
        with without_collections():
            return joined_by_session(self.prompts) if self.columns_of("session") else self.prompts


def read_traffic(path: Path, key: str = "workload.path", with_times: bool = True) -> TrafficFile:
    with reading(path, key):
        status = path.stat()
        return _read(path, key, with_times, (status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=2)  # a config is settled several times
@without_collections()
def _read(path: Path, key: str, with_times: bool, _version: object) -> TrafficFile:
    unused = Unused(source_of(path))
    parser = RowParser(unused, with_times)
    prompts = list(filter(None, map(parser.parse, count(), read_rows(path, TRAFFIC_ROWS, unused))))
    if not prompts:
        raise BadInput(f"{key}: {path} holds no request. {FORMS}")
    if ends_in_totals(prompts):
        parser.rows_of_totals.append(prompts.pop().number)
    layouts = [columns for columns in parser.columns_by_names.values() if columns.contents]
    column_notes = [*unused.notices(), *settle_time_unit(path, prompts, layouts)]
    prompts = by_arrival(prompts)
    reasons = {
        "for 0 tokens in or out, or for having no user's turn": parser.empty_rows,
        "for summing up other rows": parser.rows_of_totals,
    }
    left_out = tuple(
        RunWarning(
            "rows_left_out",
            f"{len(numbers):,} rows are left out {reason}. The first is {unused.source} {numbers[0]}.",
        )
        for reason, numbers in reasons.items()
        if numbers
    )
    return TrafficFile(path, key, prompts, left_out, tuple(column_notes), layouts)
