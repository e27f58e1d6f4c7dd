"""What one row sends, where that takes more than one cell of text or one length."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from servetune.runtime.chat import values
from servetune.runtime.chat.turns import Chat, Flaw, Message
from servetune.runtime.chat.turns import content as read_content
from servetune.runtime.chat.turns import messages as read_messages
from servetune.runtime.chat.values import is_empty
from servetune.tuner.traffic import cells, chats
from servetune.tuner.traffic.columns import Columns, own_name
from servetune.tuner.traffic.prompt import Completion, Content
from servetune.tuner.traffic.unused import CONFLICTING, LAST_ANSWER, SUPERSEDED, Reason, Unused

_Value = TypeVar("_Value")
# By a column's plain name: the template's name for it, and how its cell is read.
_SETTINGS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "reasoningeffort": ("reasoning_effort", values.text),
    "documents": ("documents", values.items),
    "addgenerationprompt": ("add_generation_prompt", cells.flag),
    "continuefinalmessage": ("continue_final_message", cells.flag),
}


class RowContent:
    def __init__(self, number: int, columns: Columns, row: Sequence[Any], unused: Unused) -> None:
        self._number, self._columns, self._row, self._unused = number, columns, row, unused

    def read(self, column: int) -> tuple[Content | None, list[chats.UserTurn]]:
        """The content, which is None if the user never speaks, and all the turns of a `turns` cell."""
        meaning, cell = self._columns.meanings[column], self._row[column]
        first_item = cell[0] if type(cell) is list and cell else None
        content: Content | None
        turns = []
        if meaning == "length":
            content = cells.length(cell)
        elif meaning == "turns":
            turns = chats.user_turns(cell, self._name_flaw)
            content = self._user_turn(turns[0].text, column) if turns else None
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
        return content, turns

    def _goes_to_completions(self) -> bool:
        url = "" if self._columns.url is None else str(self._row[self._columns.url]).rstrip("/ ")
        return url.endswith("/completions") and not url.endswith("/chat/completions")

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
            raise cells.bad_cell(f"{self._unused.source} {self._number}", name, cell, error) from None

    def _name_flaw(self, flaw: Flaw, name: str) -> None:
        self._name(chats.REASONS[flaw], name)

    def _name(self, reason: Reason, name: str) -> None:
        self._unused.add(reason, name, self._number)
