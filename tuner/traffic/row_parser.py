"""One row of a traffic file, to a prompt. Whatever the row holds is used, refused or named."""

import sys
from collections.abc import Sequence
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.runtime.chat import values
from servetune.runtime.chat.values import is_empty
from servetune.tuner.traffic import cells
from servetune.tuner.traffic.chats import UserTurn
from servetune.tuner.traffic.columns import FORMS, Columns, locate_columns
from servetune.tuner.traffic.prompt import Completion, Content, Extras, Prompt
from servetune.tuner.traffic.row_content import RowContent
from servetune.tuner.traffic.rows import Names, Row
from servetune.tuner.traffic.totals import says_total
from servetune.tuner.traffic.unused import SUPERSEDED, Unused, listed, quoted


class RowParser:
    def __init__(self, unused: Unused, with_times: bool) -> None:
        self.empty_rows: list[int] = []  # they ask for nothing, as a failed request in a log does
        self.rows_of_totals: list[int] = []
        self.columns_by_names: dict[Names, Columns] = {}
        self._unused, self._source, self._with_times = unused, unused.source, with_times

    def extras(self, numbered: Row) -> Extras:
        columns, row = self._located(*numbered)
        hash_ids = None if columns.hashes is None or is_empty(row[columns.hashes]) else row[columns.hashes]
        settings = [(columns.names[column], row[column]) for column in columns.sampling]
        return Extras(settings, hash_ids, columns.layout.hash_block)

    def parse(self, index: int, numbered: Row) -> Prompt | None:
        """None for a row that is left out. This runs a million times for a trace, so it calls little."""
        number, names, row = numbered
        columns = self.columns_by_names.get(names)
        if not columns or columns.nested:
            columns, row = self._located(number, names, row)
            names = columns.names
        if columns.caption is not None and says_total(row[columns.caption]):
            self.rows_of_totals.append(number)
            return None
        if columns.unread:
            self._name_unread(number, columns, row)

        for column in columns.contents:
            cell = row[column]
            if cell is not None and cell != "" and not (type(cell) is float and is_empty(cell)):
                break
        else:
            held = listed(
                [quoted(name) for name, cell in zip(names, row, strict=False) if not is_empty(cell)]
            )
            raise BadInput(
                f"{self._source} {number} holds no prompt, or an empty one. "
                f"It has {held or 'nothing'}. {FORMS}"
            )
        meaning = columns.meanings[column]
        is_a_chat = meaning == "chat" or (meaning == "prompt" and type(cell) is list)
        is_plain = len(columns.contents) == 1 and not columns.beside_chat
        content: Content | None
        turns = output = arrival_s = think_s = session = None
        try:
            if is_plain and meaning == "length":
                content = cells.length(cell)
            elif is_plain and meaning == "prompt" and type(cell) is str and columns.url is None:
                content = values.text(cell)
            else:
                content, turns = RowContent(number, columns, row, self._unused).read(column)
            for column in columns.outputs:
                cell = row[column]
                if cell is None or cell == "" or (type(cell) is float and is_empty(cell)):
                    continue
                if output is None:
                    output = cells.length(cell)
                elif cell != output and str(cell) != str(output):
                    self._unused.add(SUPERSEDED, names[column], number)
            if columns.clock:
                column = columns.clock.column
                if columns.session is None or not is_empty(row[column]):  # a later turn needs no time
                    arrival_s = columns.clock.read(row[column])
            if columns.think:
                column, read = columns.think
                think_s = None if is_empty(row[column]) else read(row[column])
        except ValueError as error:
            raise cells.bad_cell(f"{self._source} {number}", names[column], row[column], error) from None
        if output is None and type(content) is int:
            raise BadInput(f"{self._source} {number} has a prompt's length, but no output's. {FORMS}")
        if not content or output == 0:
            self.empty_rows.append(number)
            return None
        is_whole = False
        if columns.session is not None and not is_empty(cell := row[columns.session]):
            session = sys.intern(str(cell).strip().removesuffix(".0"))  # pandas writes 7 so
            is_whole = columns.holds_whole_requests or is_a_chat or type(content) in (list, Completion)
        at = index if columns.sampling or columns.hashes is not None else None
        prompt = Prompt(content, self._source, number, output, arrival_s, at, session, think_s, is_whole)
        return _with_turns(prompt, turns) if turns else prompt

    def _located(self, number: int, names: Names, row: Sequence[Any]) -> tuple[Columns, Sequence[Any]]:
        """The row's cells, with those of its nested objects among them."""
        columns = self.columns_by_names.get(names)
        if not columns:
            columns = locate_columns(names, row, f"{self._source} {number}", self._with_times)
            self.columns_by_names[names] = columns
        for column in columns.nested:
            if type(inner := values.decoded(row[column])) is dict:
                return self._located(number, *_spliced(names, row, column, inner))
        return columns, row

    def _name_unread(self, number: int, columns: Columns, row: Sequence[Any]) -> None:
        for column in [column for column in columns.unread if not is_empty(row[column])]:
            name = columns.names[column].strip() or f"column {column + 1}"
            self._unused.add(columns.unread.pop(column), name, number)


def _spliced(
    names: Names, row: Sequence[Any], column: int, inner: dict[str, Any]
) -> tuple[Names, Sequence[Any]]:
    """The row, with an object's fields in place of the object."""
    inner_names = (f"{names[column]}.{name}" for name in inner)
    return (
        (*names[:column], *inner_names, *names[column + 1 :]),
        (*row[:column], *inner.values(), *row[column + 1 :]),
    )


def _with_turns(row: Prompt, turns: list[UserTurn]) -> Prompt:
    """What a turn does not say for itself, it takes from its row."""
    first, *later = (
        row._replace(
            content=turn.text,
            max_tokens=turn.max_tokens or row.max_tokens,
            think_s=row.think_s if turn.think_s is None else turn.think_s,
            is_whole=False,
        )
        for turn in turns
    )
    return first._replace(content=row.content, later=tuple(turn._replace(arrival_s=None) for turn in later))
