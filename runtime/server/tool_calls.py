"""Tool calls in a model's text. A call is given out once it is whole, and what is no call stays text."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, NamedTuple

from pydantic_core import from_json

from servetune.runtime.server.stops import open_start


class ToolCall(NamedTuple):
    name: str
    arguments: str  # as JSON


class ToolParser(ABC):
    marks: tuple[str, ...] = ()  # that it must see, even if they are special tokens

    def __init__(self, names: Collection[str]) -> None:
        self._names = names  # of the tools on offer
        self._held = ""

    @abstractmethod
    def split(self, text: str, is_last: bool) -> tuple[str, list[ToolCall]]:
        """Takes the next piece, and returns the content and the calls that are certain by now."""


class TaggedCalls(ToolParser):
    """Qwen's and Hermes's: <tool_call>{"name": ..., "arguments": ...}</tool_call>, anywhere in the text."""

    marks = ("<tool_call>", "</tool_call>")
    _THINKING = ("<think>", "</think>")
    _STRINGS = re.compile(r'"(?:[^"\\]|\\.)*+"', re.DOTALL)

    _is_thinking = _follows_a_call = False

    def split(self, text: str, is_last: bool) -> tuple[str, list[ToolCall]]:
        self._held += text
        content, calls = "", list[ToolCall]()
        while True:
            if self._follows_a_call:
                self._held = self._held.lstrip()
                self._follows_a_call = not self._held
            # A call that the model only thinks about is not one to make.
            sought = self._THINKING[1:] if self._is_thinking else (self.marks[0], self._THINKING[0])
            found = [(start, mark) for mark in sought if (start := self._held.find(mark)) >= 0]
            if not found:
                certain = self._held[: min(open_start(self._held, mark) for mark in sought)].rstrip()
                return content + self._release(len(self._held if is_last else certain)), calls
            start, mark = min(found)
            if mark in self._THINKING:
                self._is_thinking = not self._is_thinking
                content += self._release(start + len(mark))
                continue
            content += self._release(len(self._held[:start].rstrip()))
            inside = self._held.index(mark) + len(mark)
            end = self._closing_tag(inside)
            if end is None and not is_last:
                return content, calls
            call = _as_call(self._held[inside:end])
            block = self._release(len(self._held) if end is None else end + len(self.marks[1]))
            if call:
                calls.append(call)
                self._follows_a_call = True
            else:
                content += block

    def _closing_tag(self, inside: int) -> int | None:
        """The first that lies in no JSON string."""
        end = self._held.find(self.marks[1], inside)
        while end >= 0 and '"' in self._STRINGS.sub("", self._held[inside:end]):
            end = self._held.find(self.marks[1], end + 1)
        return None if end < 0 else end

    def _release(self, length: int) -> str:
        released, self._held = self._held[:length], self._held[length:]
        return released


class BareCalls(ToolParser):
    """Llama 3's: the whole answer is {"name": ..., "parameters": ...}, or several such with semicolons."""

    marks = ("<|python_tag|>",)  # it may open the answer

    _is_text = False

    def split(self, text: str, is_last: bool) -> tuple[str, list[ToolCall]]:
        if self._is_text:
            return text, []
        self._held += text
        rest = self._held.lstrip().removeprefix(self.marks[0]).lstrip()
        if not is_last and (rest.startswith("{") or self.marks[0].startswith(rest)):
            return "", []
        if calls := self._calls(rest):
            return "", calls
        self._is_text = True
        return self._held.replace(self.marks[0], "", self._held.lstrip().startswith(self.marks[0])), []

    def _calls(self, text: str) -> list[ToolCall]:
        """Empty unless all of the text is calls. Only its name tells a call from an answer in JSON."""
        calls = []
        while text:
            try:
                _, end = json.JSONDecoder().raw_decode(text)
            except (ValueError, RecursionError):
                return []
            call = _as_call(text[:end])
            if not call or call.name not in self._names:
                return []
            calls.append(call)
            text = text[end:].lstrip().removeprefix(";").lstrip()
        return calls


def _as_call(text: str) -> ToolCall | None:
    try:
        call: Any = from_json(text, allow_inf_nan=False)
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = from_json(arguments, allow_inf_nan=False)
        is_call = isinstance(call.get("name"), str) and isinstance(arguments, dict)
        return (
            ToolCall(call["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False))
            if is_call
            else None
        )
    except (ValueError, AttributeError):
        return None


def parser_for(template: str) -> type[ToolParser] | None:
    """By how a chat template writes the calls of earlier turns."""
    if TaggedCalls.marks[0] in template and '"arguments"' in template:  # others put XML inside that tag
        return TaggedCalls
    return BareCalls if "<|start_header_id|>" in template and '"parameters"' in template else None
