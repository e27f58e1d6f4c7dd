"""A chat's turns, in the form that chat templates take. A ValueError says what is wrong."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from servetune.runtime.chat import values
from servetune.runtime.chat.values import is_empty

Message = dict[str, Any]  # its content is text, or a list of two or more texts


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # for the chat template


class Flaw(Enum):
    """Why a part of a turn does not reach the prompt."""

    UNKNOWN = auto()
    CONFLICTING = auto()
    BAD_ARGUMENTS = auto()


NameUnused = Callable[[Flaw, str], None]

# Every chat has these, whichever of them a template prints.
STRUCTURAL_FIELDS = ("role", "content", "tool_call_id")
# Templates leave these out on purpose, or they only label a turn.
OPTIONAL_FIELDS = (
    *("name", "reasoning", "reasoning_content", "thinking"),
    *("id", "weight", "annotations", "markdown", "text"),
)
KNOWN_FIELDS = {*STRUCTURAL_FIELDS, *OPTIONAL_FIELDS, "tool_calls", "refusal", "from", "value"}
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "function_call"), "assistant"),
    **{"human": "user", "observation": "tool"},
}


def messages(cell: Any, name_unused: NameUnused) -> list[Message]:
    return [_message(turn, name_unused) for turn in values.items(cell)]


def content(cell: Any, name_unused: NameUnused) -> str | list[str]:
    if type(cell) is not list:
        return values.text(cell)
    parts = [text_of_part(part, name_unused) for part in cell]
    return parts if len(parts) > 1 else "".join(parts)


def as_tool(function: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": function}


def text_of_part(part: Any, name_unused: NameUnused) -> str:
    if type(part) is str:
        return values.text(part)
    if type(part) is not dict or type(part.get("text")) is not str:
        raise ValueError("has a part that is not text. Leave out images and sound")
    for name, value in part.items():
        if name not in ("type", "text") and not is_empty(value):
            name_unused(Flaw.UNKNOWN, name)
    return values.text(part["text"])


def _message(turn: Any, name_unused: NameUnused) -> Message:
    """OpenAI's role and content, or ShareGPT's from and value. Other fields go on to the template."""
    if type(turn) is not dict:
        raise ValueError("has a turn that is not an object. Give each a role and its content")
    fields = {
        name.lower() if name.lower() in KNOWN_FIELDS else name: value
        for name, value in turn.items()
        if value is not None
    }
    speaker = _pop_either(fields, "role", "from", name_unused)
    said = _pop_either(fields, "content", "value", name_unused)
    kind = str(speaker).strip().lower()
    if kind not in _ROLES:
        raise ValueError(f"has a turn by {speaker!r}. Give each a role: system, user, assistant or tool")
    if kind == "function_call":
        fields["tool_calls"], said = _sharegpt_calls(said), ""
    if not said and fields.get("refusal"):
        said = fields.pop("refusal")
    if type(said) not in (str, list) and not (said is None and "tool_calls" in fields):
        raise ValueError("has a turn without text. Give each its content")
    if is_empty(fields.get("tool_calls")):  # an empty list would send templates down their path for calls
        fields.pop("tool_calls", None)
    else:
        fields["tool_calls"] = [_call(call, name_unused) for call in values.items(fields["tool_calls"])]
    return {**fields, "role": _ROLES[kind], "content": content(said or "", name_unused)}


def _pop_either(fields: dict[str, Any], name: str, other_name: str, name_unused: NameUnused) -> Any:
    other = fields.pop(other_name, None)
    value = fields.pop(name, other)
    if other is not None and other != value:
        name_unused(Flaw.CONFLICTING, other_name)
    return value


def _sharegpt_calls(said: Any) -> list[dict[str, Any]]:
    value = values.decoded(said)
    functions = value if type(value) is list else [value]
    if not all(type(function) is dict and "name" in function for function in functions):
        raise ValueError(
            'has a function_call that is not a call. Write it as {"name": ..., "arguments": ...}'
        )
    return [as_tool(function) for function in functions]


def _call(call: Any, name_unused: NameUnused) -> dict[str, Any]:
    """OpenAI stores the arguments as JSON in a string, and templates expect an object."""
    function = call.get("function", call) if type(call) is dict else None
    if type(function) is not dict:
        raise ValueError("has a tool call without a function. Give each a name and its arguments")
    arguments = values.decoded(function.get("arguments") or {})
    if type(arguments) is not dict:
        name_unused(Flaw.BAD_ARGUMENTS, str(function.get("name")))
        arguments = {}
    mended = function | {"arguments": arguments}
    return mended if function is call else call | {"function": mended}
