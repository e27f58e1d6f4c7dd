"""From a request's body to an order: its prompts in tokens, and all that the engine would refuse refused."""

import secrets
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from servetune.runtime.base.errors import BadInput
from servetune.runtime.chat.lengths import is_far_too_long
from servetune.runtime.scheduling.request import Request, Sampling
from servetune.runtime.server.bodies import Body, ChatBody, CompletionBody, SamplingFields
from servetune.runtime.server.chat_prompts import ChatPrompts
from servetune.runtime.server.errors import ApiError, bad_field
from servetune.runtime.server.order import Echo, Order, Sequence
from servetune.runtime.server.settings import ServerSettings
from servetune.runtime.server.vocabulary import Vocabulary, new_text_decoder
from servetune.runtime.weights.text import ModelText

MOST_PROMPT_LOGPROBS = 1_000_000
_COMPLETION_TOKENS = 16  # OpenAI's default
_GREEDY_BELOW = 1e-5  # dividing by a lower temperature could overflow
_TOO_LONG = "context_length_exceeded"


class Intake:
    """Its methods run in threads, and raise ApiError."""

    def __init__(self, model: ModelText, settings: ServerSettings) -> None:
        self._settings, self._tokenizer = settings, model.tokenizer
        self._vocab_size, self._stop_tokens = model.vocab_size, model.stop_tokens
        self.vocabulary = Vocabulary(self._tokenizer)
        self._chats = ChatPrompts(self._tokenizer)
        try:
            self._defaults = SamplingFields.model_validate(model.sampling_defaults).model_dump()
        except ValidationError as error:
            first = error.errors()[0]
            raise BadInput(
                f"model.path: generation_config.json has a bad {first['loc'][0]} ({first['msg']}). Mend it."
            ) from None
        if self._tokenizer is not None:
            self._tokenizer("a")  # a first call may change its settings, which is not safe among threads

    def completion(self, data: bytes) -> Order:
        body = CompletionBody.read(data)
        self._check(body)
        prompts = _prompts_of(body.prompt)
        self._check_count(len(prompts) * body.n, "prompt")
        if body.max_tokens == 0 and not body.echo:
            raise bad_field("max_tokens", "0 would give nothing without echo. Use 1 or more.")
        sequences, prompt_logprobs = list[Sequence](), 0
        for prompt in prompts:
            ids, echo = self._encoded(prompt, body)
            asked = 1 if body.max_tokens == 0 else body.max_tokens
            room = self._room(ids, asked, "prompt")
            request = Request(ids, asked or min(room, _COMPLETION_TOKENS), top_logprobs=body.logprobs)
            if body.echo and body.logprobs is not None:
                request.scores_prompt = True
                prompt_logprobs += len(ids) * (1 + body.logprobs) * body.n
            if prompt_logprobs > MOST_PROMPT_LOGPROBS:
                raise bad_field(
                    "logprobs", f"at most {MOST_PROMPT_LOGPROBS} are echoed. Ask for fewer at once."
                )
            sequences += [Sequence(each, echo, body.max_tokens == 0) for each in self._choices(request, body)]
        return Order(body, sequences, body.return_token_ids or self._tokenizer is None)

    def chat(self, data: bytes) -> Order:
        body = ChatBody.read(data)
        self._check(body)
        if body.top_logprobs and not body.logprobs:
            raise bad_field("top_logprobs", "this needs logprobs. Set that to true.")
        chat = self._chats.chat_of(body)
        ids = self._tokenized(self._chats.text(chat), "messages", add_special_tokens=False)["input_ids"]
        asked = body.max_completion_tokens or body.max_tokens
        room = self._room(ids, asked, "messages")
        request = Request(ids, asked or room, top_logprobs=body.top_logprobs if body.logprobs else None)
        return Order(
            body,
            list(map(Sequence, self._choices(request, body))),
            body.return_token_ids,
            self._chats.tool_parser(chat) if chat.tools and body.tool_choice == "auto" else None,
            None if body.parallel_tool_calls else 1,
        )

    def check_model(self, name: str | None) -> None:
        if name and name not in self._settings.names:
            message = f"model: {name[:200]!r} is not served here. Use {self._settings.names[0]!r}."
            raise ApiError(message, "model", 404, "model_not_found")

    def _check(self, body: Body) -> None:
        self.check_model(body.model)
        self._check_count(body.n, "n")
        self._check_ids(body.stop_token_ids, "stop_token_ids")
        if any(body.stop) and self._tokenizer is None:
            raise bad_field("stop", "the model has no tokenizer, and so no text. Use stop_token_ids.")

    def _check_count(self, sequences: int, param: str) -> None:
        if sequences > (most := self._settings.most_sequences):
            raise bad_field(
                param, f"{sequences} choices pass the {most} that this server holds. Ask for fewer."
            )

    def _check_ids(self, ids: list[int], param: str) -> None:
        if ids and not (min(ids) >= 0 and max(ids) < self._vocab_size):
            raise bad_field(param, f"token ids go from 0 to {self._vocab_size - 1} in this model.")

    def _room(self, prompt: list[int], max_tokens: int | None, param: str) -> int:
        """For the output."""
        context = self._settings.context
        if not prompt:
            raise bad_field(param, "this is empty. Give at least one token.")
        if len(prompt) + (max_tokens or 1) > context:
            problem = f"a prompt of {len(prompt)} tokens and an output of {max_tokens or 1}"
            raise bad_field(param, f"{problem} pass the maximum context length of {context}.", _TOO_LONG)
        self._check_ids(prompt, param)
        return context - len(prompt)

    def _encoded(self, prompt: str | list[int], body: CompletionBody) -> tuple[list[int], Echo | None]:
        if isinstance(prompt, str):
            options = {"add_special_tokens": body.add_special_tokens, "return_offsets_mapping": body.echo}
            encoded = self._tokenized(prompt, "prompt", **options)
            echo = Echo(prompt, [start for start, _ in encoded["offset_mapping"]]) if body.echo else None
            return encoded["input_ids"], echo
        if not body.echo:
            return prompt, None
        self._room(prompt, None, "prompt")
        decoder, text, offsets = new_text_decoder("replace"), "", []
        for token in prompt:
            offsets.append(len(text))
            text += decoder.decode(self.vocabulary[token])
        return prompt, Echo(text + decoder.decode(b"", final=True), offsets)

    def _tokenized(self, text: str, param: str, **options: bool) -> Any:
        if self._tokenizer is None:
            raise bad_field(param, "the model has no tokenizer. Send token ids.")
        if is_far_too_long(text, self._tokenizer, context := self._settings.context):
            raise bad_field(param, f"this is far past the maximum context length of {context}.", _TOO_LONG)
        return self._tokenizer(text, return_attention_mask=False, verbose=False, **options)

    def _choices(self, request: Request, body: Body) -> list[Request]:
        """A seeded choice is the same whatever `n` is, and whichever prompts stand beside its own."""
        seed = secrets.randbits(64) if body.seed is None else body.seed % 2**64
        request = replace(
            request,
            stop_tokens=frozenset(body.stop_token_ids)
            | (frozenset() if body.ignore_eos else self._stop_tokens),
            sampling=self._sampling(body),
            cache_salt=body.cache_salt,
        )
        return [replace(request.fresh(), seed=seed + (index << 64)) for index in range(body.n)]

    def _sampling(self, body: Body) -> Sampling:
        given = body.model_dump(include=body.model_fields_set & self._defaults.keys())
        sampling = Sampling(**self._defaults | given)
        if sampling.temperature < _GREEDY_BELOW or sampling.top_p < _GREEDY_BELOW:
            return replace(sampling, temperature=0.0, top_p=1.0, top_k=0, min_p=0.0)
        return sampling if 0 <= sampling.top_k < self._vocab_size else replace(sampling, top_k=0)


def _prompts_of(given: Any) -> list[str | list[int]]:
    def is_prompt(value: Any) -> bool:
        return type(value) is str or (type(value) is list and set(map(type, value)) <= {int})

    if is_prompt(given):
        return [given]
    if type(given) is list and all(map(is_prompt, given)):
        return given
    raise bad_field("prompt", "give a text, a list of token ids, or a list of either.")
