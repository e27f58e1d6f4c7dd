"""A user's prompts, conversations or trace. The columns' names tell which it is."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import starmap
from operator import attrgetter
from pathlib import Path
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.runtime.base.notices import Notice, RunWarning
from servetune.tuner.base.files import reading
from servetune.tuner.base.garbage import without_collections
from servetune.tuner.traffic.columns import FORMS, TRAFFIC_ROWS
from servetune.tuner.traffic.prompt import Prompt
from servetune.tuner.traffic.row_parser import RowParser
from servetune.tuner.traffic.rows import read_rows, source_of
from servetune.tuner.traffic.sampling import RowSampling
from servetune.tuner.traffic.time_unit import settle_time_unit
from servetune.tuner.traffic.totals import ends_in_totals
from servetune.tuner.traffic.unused import Unused


@dataclass(frozen=True)
class TrafficFile:
    prompts: list[Prompt]  # by arrival, if they have one
    notes: tuple[Notice, ...]  # on the rows that are left out
    column_notes: tuple[Notice, ...]
    sampling: RowSampling
    output_columns: tuple[str, ...]  # the names of those that give or cap an answer's length

    @property
    def is_timed(self) -> bool:
        return self.prompts[0].arrival_s is not None

    def notices(self, applied_sampling: Mapping[str, Any]) -> list[Notice]:
        """All that a run with these sampling settings has to say of the file."""
        return [*self.notes, *self.sampling.notices(applied_sampling), *self.column_notes]


def read_traffic(path: Path, key: str = "workload.path", with_times: bool = True) -> TrafficFile:
    with reading(path, key):
        status = path.stat()
        return _read(path, key, with_times, (status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=2)  # a config is settled several times
@without_collections()
def _read(path: Path, key: str, with_times: bool, _version: object) -> TrafficFile:
    unused = Unused(source_of(path))
    parser = RowParser(unused, with_times)
    prompts = list(filter(None, starmap(parser.parse, read_rows(path, TRAFFIC_ROWS, unused))))
    if not prompts:
        raise BadInput(f"{key}: {path} holds no request. {FORMS}")
    if ends_in_totals(prompts):
        parser.rows_of_totals.append(prompts.pop().number)
    timed = prompts[0].arrival_s is not None
    if odd := next((p for p in prompts if (p.arrival_s is not None) != timed), None):
        raise BadInput(
            f"{odd.origin} has {'no' if timed else 'an'} arrival time, unlike the first request. "
            "Give every request one, or use workload.replay=false."
        )
    layouts = [columns for columns in parser.columns_by_names.values() if columns.contents]
    column_notes = unused.notices()
    if timed:
        prompts.sort(key=attrgetter("arrival_s"))
        column_notes += settle_time_unit(path, prompts, layouts)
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
    outputs = dict.fromkeys(columns.names[column] for columns in layouts for column in columns.outputs)
    return TrafficFile(prompts, left_out, tuple(column_notes), parser.sampling, tuple(outputs))
