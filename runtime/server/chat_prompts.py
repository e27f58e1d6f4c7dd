"""A chat request's messages, tools and settings, to the prompt that a workload would build from them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from servetune.runtime.chat import turns
from servetune.runtime.chat.template import PROMPT_ARGUMENTS, TEMPLATE_ERRORS, ChatTemplate
from servetune.runtime.chat.turns import Chat, Flaw
from servetune.runtime.server.bodies import ChatBody
from servetune.runtime.server.errors import bad_field
from servetune.runtime.server.tool_calls import ToolParser, parser_for

_SETTINGS = {"reasoning_effort", *PROMPT_ARGUMENTS}
_FLAWS = {
    Flaw.UNKNOWN: "has a part with {!r}, which is not supported. Leave that out",
    Flaw.CONFLICTING: "has a turn whose {!r} conflicts with another field. Leave that out",
    Flaw.BAD_ARGUMENTS: "has a call to {!r} whose arguments are not a JSON object. Mend them",
}
_UNSUPPORTED_IN_A_TURN = ("function_call", "audio")  # OpenAI has them, and templates pass over them
_LONGEST_REASON = 300


class ChatPrompts:
    """Its methods raise ApiError."""

    def __init__(self, tokenizer: Any | None) -> None:
        has_template = tokenizer is not None and tokenizer.chat_template is not None
        self._tokenizer: Any = tokenizer if has_template else None
        if has_template:
            self._template = ChatTemplate(tokenizer, fixes_date=False)

    def chat_of(self, body: ChatBody) -> Chat:
        if self._tokenizer is None:
            raise bad_field("messages", "the model has no chat template. Use /v1/completions.")
        try:
            messages = turns.messages(body.messages, _refuse)
        except ValueError as error:
            raise bad_field("messages", f"this {str(error)[:_LONGEST_REASON]}.") from None
        for name in _UNSUPPORTED_IN_A_TURN:
            if any(message.get(name) for message in messages):
                raise bad_field("messages", f"a turn's {name} is not supported. Use content and tool_calls.")
        for tool in body.tools:
            _check_tool(tool)
        # As in vLLM, a request's own field wins over the same name among its chat_template_kwargs.
        settings = body.chat_template_kwargs | body.model_dump(include=_SETTINGS, exclude_none=True)
        chat = Chat(messages, body.tools or None, {k: v for k, v in settings.items() if v is not None})
        with _explaining_template_errors():
            for name, value in (chat.settings | {"tools": chat.tools}).items():
                if value and value != "none" and not self._template.reads_setting(chat, name):
                    param = name if name in body.model_fields_set else "chat_template_kwargs"
                    raise bad_field(
                        param, f"the model's chat template has no place for {name[:80]}. Leave it out."
                    )
        return chat

    def text(self, chat: Chat) -> str:
        with _explaining_template_errors():
            return self._template.text(chat)

    def tool_parser(self, chat: Chat) -> Callable[[], ToolParser]:
        parser = parser_for(self._tokenizer.get_chat_template(tools=chat.tools))
        if parser is None:
            raise bad_field(
                "tools",
                "calls are read only in Qwen's and Llama 3's formats, and this model has another. "
                'With tool_choice "none" you get its text as it is.',
            )
        return partial(parser, {tool["function"]["name"] for tool in chat.tools or ()})


@contextmanager
def _explaining_template_errors() -> Iterator[None]:
    try:
        yield
    except TEMPLATE_ERRORS as error:
        reason = str(error)[:_LONGEST_REASON]
        raise bad_field("messages", f"the model's chat template refuses this chat ({reason}).") from None


def _refuse(flaw: Flaw, name: str) -> None:
    raise ValueError(_FLAWS[flaw].format(name))


def _check_tool(tool: dict[str, Any]) -> None:
    function = tool.get("function")
    is_function = tool.get("type", "function") == "function" and isinstance(function, dict)
    if not (is_function and function and isinstance(function.get("name"), str)):
        raise bad_field("tools", 'write each as {"type": "function", "function": {"name": ...}}.')
    if function.get("strict"):
        raise bad_field(
            "tools", "strict is not supported, since nothing holds a call to its schema. Use false."
        )
