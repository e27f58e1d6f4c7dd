"""Prompts, to token ids that the model can take."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any, Protocol

from servetune.runtime.base.errors import BadInput
from servetune.runtime.base.notices import Notice
from servetune.runtime.chat.lengths import is_far_too_long
from servetune.runtime.chat.template import FIXED_DATE, TEMPLATE_ERRORS, ChatTemplate, mark
from servetune.runtime.chat.turns import Chat
from servetune.tuner.traffic.conversation import Part
from servetune.tuner.traffic.prompt import Completion, Prompt
from servetune.tuner.traffic.template_use import TemplateUse
from servetune.tuner.traffic.unused import Unused

_REPLY = re.compile(mark(r"reply (\d+)"))
_PIECES_KEPT = 1024


def reply_mark(turn: int) -> str:
    """It stands in a chat for the reply to that turn, which is not known yet."""
    return mark(f"reply {turn}")


class TextModel(Protocol):
    @property
    def context_limit(self) -> int: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def stop_tokens(self) -> frozenset[int]: ...
    @property
    def tokenizer(self) -> Any | None: ...


class PromptEncoder:
    """For the prompts of one source. It keeps what the chat template made of them, for `notices`."""

    def __init__(self, model: TextModel, source: str, uses_template: bool) -> None:
        self._model, self._source, self._uses_template = model, source, uses_template
        self._has_rendered = self._has_fixed_the_date = False
        self._piece_ids = lru_cache(_PIECES_KEPT)(self._tokenize_piece)  # each turn repeats those before it

    def token_ids(self, prompt: Prompt, max_tokens: int) -> list[int]:
        content, size = prompt.content, self._model.vocab_size
        if isinstance(content, int):
            raise BadInput(
                f"{prompt.origin} holds a length, and real prompts are needed. Use a file of those."
            )
        if isinstance(content, list):
            ids = content
        elif isinstance(content, Completion) or (isinstance(content, str) and not self._uses_template):
            text = content if isinstance(content, str) else content.text
            self._refuse_if_far_too_long(text, prompt, max_tokens)
            ids = list(self._tokenizer(text)["input_ids"])
        else:
            ids = self._chat_ids(prompt, max_tokens)
        if not ids or not all(0 <= token < size for token in ids):
            raise BadInput(
                f"{prompt.origin} must give token ids from 0 to {size - 1}. "
                "Use the tokenizer that belongs to this model."
            )
        return ids

    def parts(self, prompt: Prompt, max_tokens: int) -> list[Part]:
        """Of a later turn's chat, in which marks stand for earlier replies."""
        chat = as_chat(prompt)
        marks = [
            message["content"]
            for message in chat.messages
            if message["role"] == "assistant" and _REPLY.fullmatch(str(message["content"]))
        ]
        if not marks:
            return [self.token_ids(prompt, max_tokens)]
        if not self._uses_template:
            raise BadInput("workload.chat_template: conversations need it. Use true, or another workload.")
        with _explaining_template_errors(prompt):
            text = self._rendered(chat, prompt, max_tokens)
            pieces = _REPLY.split(text)
            if list(map(reply_mark, map(int, pieces[1::2]))) != marks:
                raise ValueError("a later turn's prompt must hold each earlier answer once")
        return [int(piece) if n % 2 else self._piece_ids(piece) for n, piece in enumerate(pieces)]

    def notices(self) -> list[Notice]:
        unused = Unused(self._source)
        if self._has_rendered:
            self._template_use.name_unused(unused)
        date = f"The chat template is told that it is {FIXED_DATE:%d %B %Y}, so that prompts stay the same."
        return [*unused.notices(), date] if self._has_fixed_the_date else unused.notices()

    def _chat_ids(self, prompt: Prompt, max_tokens: int) -> list[int]:
        if not self._uses_template:
            raise BadInput(
                f"workload.chat_template: {prompt.origin} is a chat, or a prompt with a system text, tools "
                "or template settings, which needs it. Use true."
            )
        chat = as_chat(prompt)
        with _explaining_template_errors(prompt):
            self._rendered(chat, prompt, max_tokens)
            return self._template.token_ids(chat)

    def _rendered(self, chat: Chat, prompt: Prompt, max_tokens: int) -> str:
        text = self._template.text(chat)
        self._refuse_if_far_too_long(text, prompt, max_tokens)
        self._has_rendered = True
        self._has_fixed_the_date |= self._template.mentions(chat, "strftime_now")
        if isinstance(prompt.content, Chat):
            self._template_use.check(chat, text, prompt.number)
        return text

    def _tokenize_piece(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False)["input_ids"])

    def _refuse_if_far_too_long(self, text: str, prompt: Prompt, max_tokens: int) -> None:
        if is_far_too_long(text, self._model.tokenizer, self._model.context_limit):
            limit = self._model.context_limit
            raise BadInput(f"{_too_long(prompt.origin, f'over {limit}', max_tokens, limit)} Shorten it.")

    @cached_property
    def _tokenizer(self) -> Any:
        if self._model.tokenizer is None:
            raise BadInput(
                "model.path: no tokenizer was found, and the prompts are text. "
                "Use workload=synthetic, or a file of prompt_token_ids."
            )
        return self._model.tokenizer

    @cached_property
    def _template(self) -> ChatTemplate:
        if self._tokenizer.chat_template is None:
            raise BadInput("workload.chat_template: this model has none. Use workload.chat_template=false.")
        return ChatTemplate(self._tokenizer, fixes_date=True)

    @cached_property
    def _template_use(self) -> TemplateUse:
        return TemplateUse(self._template)


def as_chat(prompt: Prompt) -> Chat:
    content = prompt.content
    return content if isinstance(content, Chat) else Chat([{"role": "user", "content": content}])


@contextmanager
def _explaining_template_errors(prompt: Prompt) -> Iterator[None]:
    try:
        yield
    except TEMPLATE_ERRORS as error:
        raise BadInput(
            f"{prompt.origin} does not suit the model's chat template ({error}). Mend it."
        ) from None


def check_fits(
    origin: str,
    prompt_tokens: int,
    max_tokens: int,
    model: TextModel,
    key: str = "workload.max_tokens",
    prompt_key: str | None = None,
) -> None:
    room = model.context_limit - prompt_tokens
    if max_tokens > room:
        shorten = f"Lower {prompt_key}" if prompt_key else "Shorten it"
        lower_the_cap = f", or lower {key} to {room}" if room > 0 else ""
        problem = _too_long(origin, str(prompt_tokens), max_tokens, model.context_limit)
        raise BadInput(f"{problem} {shorten}{lower_the_cap}.")


def _too_long(origin: str, prompt_tokens: str, max_tokens: int, limit: int) -> str:
    return (
        f"{origin}: a prompt of {prompt_tokens} tokens and an output of {max_tokens} pass the model's "
        f"context limit of {limit}."
    )
