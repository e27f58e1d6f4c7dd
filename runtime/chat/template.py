"""A chat, to the prompt that an engine builds from it with the model's template."""

import inspect
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from typing import Any

from jinja2 import Environment, TemplateError

from servetune.runtime.chat.turns import Chat, Message

# What a template raises for a chat that it cannot take.
TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, LookupError, RecursionError)
# Of the arguments of `apply_chat_template`, a request may set only these.
PROMPT_ARGUMENTS = ("documents", "add_generation_prompt", "continue_final_message")
_READ_BY_TRANSFORMERS = ("add_generation_prompt", "continue_final_message")
FIXED_DATE = datetime(2024, 7, 26, 12, tzinfo=UTC)  # the day that Llama 3's templates fall back on
_DATE_CODES = (*"aAbBcCdDeFgGhHIjklmMpRrSTuUVwWxXyYzZ", "-d", "-m", "-H", "-I", "-j")


def mark(label: object) -> str:
    """Text that can be found again in a prompt. Its ends are private-use characters."""
    return f"\ue000{label}\ue000"


@dataclass(frozen=True)
class _Template:
    text: str
    names: frozenset[str]  # every variable and attribute that it mentions
    knows_developer: bool


@cache
def _inspected(text: str, fixes_date: bool) -> _Template:
    names = frozenset(value for _, kind, value in Environment().lex(text) if kind == "name")
    knows_developer = "'developer'" in text or '"developer"' in text
    clock = _fixed_clock() if fixes_date and "strftime_now" in names else ""
    return _Template(clock + text, names, knows_developer)


def _fixed_clock() -> str:
    """A macro that hides transformers' clock. Templates are handed only plain data, and so no function."""
    filters = "".join(f" | replace('%{code}', '{FIXED_DATE.strftime(f'%{code}')}')" for code in _DATE_CODES)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


class ChatTemplate:
    """Its methods raise TEMPLATE_ERRORS."""

    def __init__(self, tokenizer: Any, fixes_date: bool) -> None:
        self._tokenizer, self._fixes_date = tokenizer, fixes_date
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "messages"} - {*PROMPT_ARGUMENTS, "kwargs"}
        self._takes_parts: dict[_Template, bool] = {}

    def text(self, chat: Chat) -> str:
        return self._apply(chat, tokenize=False)

    def token_ids(self, chat: Chat) -> list[int]:
        return list(self._apply(chat, tokenize=True)["input_ids"])

    def mentions(self, chat: Chat, name: str) -> bool:
        return name in self._template(chat).names

    def reads_setting(self, chat: Chat, name: str) -> bool:
        """By its source, since a setting that makes no difference to one chat may to the next."""
        names = (name, "enable_thinking") if name == "reasoning_effort" else (name,)
        return name in _READ_BY_TRANSFORMERS or any(self.mentions(chat, each) for each in names)

    def _template(self, chat: Chat) -> _Template:
        """A model may have another for chats with tools."""
        return _inspected(self._tokenizer.get_chat_template(tools=chat.tools), self._fixes_date)

    def _apply(self, chat: Chat, tokenize: bool) -> Any:
        if reserved := sorted(self._reserved & chat.settings.keys()):
            raise ValueError(f"{reserved[0]} is no setting of a template")
        template, messages = self._template(chat), chat.messages
        if not template.knows_developer and any(message["role"] == "developer" for message in messages):
            messages = _with_one_system_turn(messages)
        return self._tokenizer.apply_chat_template(
            [self._with_its_parts(message, chat) for message in messages],
            chat.tools,
            chat_template=template.text,
            tokenize=tokenize,
            **_settings(chat),
        )

    def _with_its_parts(self, message: Message, chat: Chat) -> Message:
        """As vLLM does, this joins the parts with newlines unless the template goes through them itself."""
        content = message["content"]
        if isinstance(content, str):
            return message
        if message["role"] != "tool" and self._goes_through_parts(chat):
            return message | {"content": _parts(content)}
        return message | {"content": joined(content)}

    def _goes_through_parts(self, chat: Chat) -> bool:
        template = self._template(chat)
        if template not in self._takes_parts:
            texts = [mark(0), mark(1)]
            turn = {"role": "user", "content": _parts(texts)}
            try:
                text = self._tokenizer.apply_chat_template(
                    [turn], chat_template=template.text, tokenize=False
                )
            except TEMPLATE_ERRORS:
                text = ""
            # A template that prints the list whole escapes the marks, or quotes them.
            self._takes_parts[template] = all(part in text and f'"{part}"' not in text for part in texts)
        return self._takes_parts[template]


def joined(content: str | list[str]) -> str:
    return content if isinstance(content, str) else "\n".join(content)


def with_turns(chat: Chat, *turns: tuple[str, str]) -> Chat:
    return replace(
        chat, messages=[*chat.messages, *({"role": role, "content": said} for role, said in turns)]
    )


def _parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _settings(chat: Chat) -> dict[str, Any]:
    implied = {"add_generation_prompt": not chat.settings.get("continue_final_message")}
    if "reasoning_effort" in chat.settings:  # as vLLM does, for templates that have only the switch
        implied["enable_thinking"] = chat.settings["reasoning_effort"] != "none"
    return implied | chat.settings


def _with_one_system_turn(messages: list[Message]) -> list[Message]:
    """vLLM's stand-in for the developer's role."""
    instructions = [message for message in messages if message["role"] in ("system", "developer")]
    others = [message for message in messages if message["role"] not in ("system", "developer")]
    if instructions == messages[:1]:
        return [messages[0] | {"role": "system"}, *others]
    texts = (joined(message["content"]) for message in instructions)
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]
