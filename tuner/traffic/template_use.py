"""Which parts of a file's chats a template passes over. Only rendering a changed chat can tell."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from servetune.runtime.chat.template import TEMPLATE_ERRORS, ChatTemplate, joined, mark
from servetune.runtime.chat.turns import OPTIONAL_FIELDS, STRUCTURAL_FIELDS, Chat
from servetune.runtime.chat.values import is_empty
from servetune.tuner.traffic.unused import LABEL, NOT_IN_TEMPLATE, Unused

_TOOL_FIELDS = ("type", "function", "name", "description", "parameters", "strict")
_CALL_FIELDS = ("type", "function", "name", "arguments", "id", "index")


class TemplateUse:
    """A field counts as used once it changes any prompt. A turn must show in every prompt."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._used: set[str] = set()
        self._passed_over: dict[str, int] = {}  # with the first row that had it

    def check(self, chat: Chat, text: str, number: int) -> None:
        """`text` is the chat's prompt."""
        for role in self._roles_left_out(chat):
            self._passed_over.setdefault(f"a turn by {role}", number)
        holders_by_name: dict[str, set[int]] = {}
        for holder, name in _fields_in_doubt(chat):
            holders_by_name.setdefault(name, set()).add(id(holder))
        for name, holders in holders_by_name.items():
            if name not in self._used:
                messages, tools = _without(name, holders, [chat.messages, chat.tools])
                self._record(name, self._text(replace(chat, messages=messages, tools=tools)) != text, number)
        if chat.tools and "tools" not in self._used:
            self._record("tools", self._text(replace(chat, tools=None)) != text, number)
        for name in chat.settings:
            self._record(name, self._template.reads_setting(chat, name), number)

    def name_unused(self, unused: Unused) -> None:
        for name, number in self._passed_over.items():
            if name not in self._used:
                unused.add(LABEL if name in OPTIONAL_FIELDS else NOT_IN_TEMPLATE, name, number)

    def _record(self, name: str, is_used: bool, number: int) -> None:
        if is_used:
            self._used.add(name)
        else:
            self._passed_over.setdefault(name, number)

    def _roles_left_out(self, chat: Chat) -> list[str]:
        marked = [
            message | {"content": joined(message["content"]) + mark(index)} if message["content"] else message
            for index, message in enumerate(chat.messages)
        ]
        text = self._text(replace(chat, messages=marked))
        if text is None:
            return []
        return [
            turn["role"] for index, turn in enumerate(marked) if turn["content"] and mark(index) not in text
        ]

    def _text(self, chat: Chat) -> str | None:
        """None if the template refuses the changed chat, which shows that it reads what was changed."""
        try:
            return self._template.text(chat)
        except TEMPLATE_ERRORS:
            return None


def _fields_in_doubt(chat: Chat) -> Iterator[tuple[dict[str, Any], str]]:
    """Each with the object that holds it."""
    calls = [call for message in chat.messages for call in message.get("tool_calls", [])]
    for objects, usual in (
        (chat.messages, STRUCTURAL_FIELDS),
        (chat.tools or [], _TOOL_FIELDS),
        (calls, _CALL_FIELDS),
    ):
        functions = [each["function"] for each in objects if type(each.get("function")) is dict]
        for holder in objects + functions:
            yield from (
                (holder, name) for name, value in holder.items() if name not in usual and not is_empty(value)
            )


def _without(name: str, holders: set[int], value: Any) -> Any:
    """A copy, in which the objects with those ids lack that field."""
    if type(value) is list:
        return [_without(name, holders, item) for item in value]
    if type(value) is not dict:
        return value
    kept = (key for key in value if key != name or id(value) not in holders)
    return {key: _without(name, holders, value[key]) for key in kept}
