"""One row of a traffic file, to a prompt. Whatever the row holds is used, refused or named."""

import reprlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from servetune.runtime.base.errors import BadInput
from servetune.runtime.chat import values
from servetune.runtime.chat.turns import Chat, Flaw, Message
from servetune.runtime.chat.turns import content as read_content
from servetune.runtime.chat.turns import messages as read_messages
from servetune.runtime.chat.values import is_empty
from servetune.tuner.traffic import cells, chats
from servetune.tuner.traffic.columns import FORMS, Columns, locate_columns, own_name
from servetune.tuner.traffic.prompt import Completion, Content, Prompt
from servetune.tuner.traffic.rows import Names
from servetune.tuner.traffic.sampling import RowSampling
from servetune.tuner.traffic.totals import says_total
from servetune.tuner.traffic.unused import (
    CONFLICTING,
    LAST_ANSWER,
    LATER_TURNS,
    SUPERSEDED,
    Reason,
    Unused,
    listed,
    quoted,
)

_Value = TypeVar("_Value")
# By a column's plain name: the template's name for it, and how its cell is read.
_SETTINGS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "reasoningeffort": ("reasoning_effort", values.text),
    "documents": ("documents", values.items),
    "addgenerationprompt": ("add_generation_prompt", cells.flag),
    "continuefinalmessage": ("continue_final_message", cells.flag),
}


class RowParser:
    def __init__(self, unused: Unused, with_times: bool) -> None:
        self.sampling = RowSampling(unused.source)
        self.empty_rows: list[int] = []  # they ask for nothing, as a failed request in a log does
        self.rows_of_totals: list[int] = []
        self.columns_by_names: dict[Names, Columns] = {}
        self._unused, self._source, self._with_times = unused, unused.source, with_times

    def parse(self, number: int, names: Names, row: Sequence[Any]) -> Prompt | None:
        """None for a row that is left out. This runs a million times for a trace, so it calls little."""
        columns = self.columns_by_names.get(names)
        if not columns:
            columns = locate_columns(names, row, f"{self._source} {number}", self._with_times)
            self.columns_by_names[names] = columns
        for column in columns.nested:
            if type(inner := values.decoded(row[column])) is dict:
                return self.parse(number, *_spliced(names, row, column, inner))
        if columns.caption is not None and says_total(row[columns.caption]):
            self.rows_of_totals.append(number)
            return None
        if columns.unread:
            self._name_unread(number, columns, row)
        for column in columns.sampling:
            self.sampling.add(names[column], row[column], number)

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
        is_plain = len(columns.contents) == 1 and not columns.beside_chat
        content: Content | None
        follow_up = output = arrival_s = None
        try:
            if is_plain and meaning == "length":
                content = cells.length(cell)
            elif is_plain and meaning == "prompt" and type(cell) is str and columns.url is None:
                content = values.text(cell)
            else:
                content, follow_up = _Request(number, columns, row, self._unused).read(column)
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
                arrival_s = columns.clock.read(row[column])
        except ValueError as error:
            raise _bad_cell(self._source, number, names[column], row[column], error) from None
        if output is None and type(content) is int:
            raise BadInput(f"{self._source} {number} has a prompt's length, but no output's. {FORMS}")
        if not content or output == 0:
            self.empty_rows.append(number)
            return None
        return Prompt(content, self._source, number, output, arrival_s, follow_up)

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


def _bad_cell(source: str, number: int, name: str, cell: Any, error: ValueError) -> BadInput:
    return BadInput(f"{source} {number}: {name.strip()} {reprlib.repr(cell)} {error}.")


class _Request:
    """What one row sends, where that takes more than one cell of text or one length."""

    def __init__(self, number: int, columns: Columns, row: Sequence[Any], unused: Unused) -> None:
        self._number, self._columns, self._row, self._unused = number, columns, row, unused

    def read(self, column: int) -> tuple[Content | None, str | None]:
        """The content, which is None if the user never speaks, and the user's second turn."""
        meaning, cell = self._columns.meanings[column], self._row[column]
        first_item = cell[0] if type(cell) is list and cell else None
        content: Content | None
        follow_up = None
        if meaning == "length":
            content = cells.length(cell)
        elif meaning == "turns":
            content, follow_up = self._turns(column)
        elif meaning == "chat" or type(first_item) is dict:
            content = self._chat(read_messages(cell, self._name_flaw), column)
        elif meaning in ("ids", "input_ids") or type(first_item) is int:
            content = cells.token_ids(cell)
        elif type(cell) is list:
            raise ValueError("is not one prompt. Give each text or list of ids a row of its own")
        elif self._goes_to_completions():
            content = Completion(values.text(cell))
        else:
            content = self._user_turn(values.text(cell), column)
        self._name_other_contents(column, content)
        if not isinstance(content, Chat | str | None):
            for other in self._filled(self._columns.beside_chat):
                self._name(CONFLICTING, self._columns.names[other])
        return content, follow_up

    def _goes_to_completions(self) -> bool:
        url = "" if self._columns.url is None else str(self._row[self._columns.url]).rstrip("/ ")
        return url.endswith("/completions") and not url.endswith("/chat/completions")

    def _turns(self, column: int) -> tuple[Content | None, str | None]:
        turns = chats.user_turns(self._row[column], self._name_flaw)
        if len(turns) > 2:
            self._name(LATER_TURNS, self._columns.names[column])
        return self._user_turn(turns[0], column) if turns else None, turns[1] if len(turns) > 1 else None

    def _user_turn(self, text: str, column: int) -> Content | None:
        """It stays text, which needs no chat template, unless more stands beside it."""
        turn = [{"role": "user", "content": text}]
        chat = self._chat(turn, column)
        return text if chat == Chat(turn) else chat

    def _chat(self, messages: list[Message], column: int) -> Chat | None:
        name, settings = self._columns.names[column], self._settings()
        if not settings.get("continue_final_message"):
            whole, messages = messages, chats.without_last_answer(messages, self._name_flaw)
            if len(messages) < len(whole):
                self._name(LAST_ANSWER, name)
        if not any(message["role"] in ("user", "tool") for message in messages):
            return None
        for other in self._filled(self._columns.with_meaning("system")):
            system = self._cell(other, partial(read_content, name_unused=self._name_flaw))
            if messages[0]["role"] not in ("system", "developer"):
                messages = [{"role": "system", "content": system}, *messages]
            elif messages[0]["content"] != system:  # the chat's own wins, as in LLaMA-Factory
                self._name(CONFLICTING, self._columns.names[other])
        tools = None
        for other in self._filled(self._columns.with_meaning("tools")):
            given = self._cell(other, partial(chats.tools, is_sharegpt=own_name(name) == "conversations"))
            if tools and given != tools:
                self._name(CONFLICTING, self._columns.names[other])
            tools = tools or given
        return Chat(messages, tools or None, settings)

    def _settings(self) -> dict[str, Any]:
        """As in vLLM, a request's own field wins over the same name among its chat_template_kwargs."""
        given: list[tuple[str, Any]] = []
        for column in self._filled(self._columns.with_meaning("setting")):
            name, read = _SETTINGS[own_name(self._columns.names[column])]
            given.append((name, self._cell(column, read)))
        for column in self._filled(self._columns.with_meaning("settings")):
            given += self._cell(column, cells.fields).items()
        settings: dict[str, Any] = {}
        for name, value in given:
            if value is not None and settings.setdefault(name, value) != value:
                self._name(CONFLICTING, name)
        return settings

    def _name_other_contents(self, chosen: int, content: Content | None) -> None:
        """A length, the text beside token ids and a copy of a turn all tell of the prompt that is sent."""
        meanings, row = self._columns.meanings, self._row
        said = [message["content"] for message in content.messages] if isinstance(content, Chat) else []
        for other in self._filled(self._columns.contents):
            if other == chosen:
                continue
            is_its_text = meanings[chosen] == "ids" and meanings[other] in ("prompt", "chat")
            is_harmless = meanings[other] == "length" or is_its_text or row[other] in (row[chosen], *said)
            self._name(SUPERSEDED if is_harmless else CONFLICTING, self._columns.names[other])

    def _filled(self, columns: list[int]) -> list[int]:
        return [column for column in columns if not is_empty(self._row[column])]

    def _cell(self, column: int, read: Callable[[Any], _Value]) -> _Value:
        try:
            return read(self._row[column])
        except ValueError as error:
            name, cell = self._columns.names[column], self._row[column]
            raise _bad_cell(self._unused.source, self._number, name, cell, error) from None

    def _name_flaw(self, flaw: Flaw, name: str) -> None:
        self._name(chats.REASONS[flaw], name)

    def _name(self, reason: Reason, name: str) -> None:
        self._unused.add(reason, name, self._number)
