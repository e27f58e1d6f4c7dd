"""The bodies of requests, as far as they can be checked without the model."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from servetune.runtime.scheduling.request import MOST_LOGPROBS
from servetune.runtime.server.errors import ApiError, bad_field

MOST_CHOICES = 128
MOST_STOPS = 32
_MOST_OBJECTS = 10_000  # messages, tools or documents. A template takes seconds over many more
_LONGEST_STOP = 1000
_LONGEST_NAME = 80

# They tell the provider who asks, or what for, and never change an answer.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "request_id")
# Features that we lack, with the values that ask for nothing. Null does so for any field.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "store": (False,),
    "service_tier": ("auto", "default"),
    "verbosity": ("medium",),
    "min_tokens": (0,),
    "priority": (0,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "bad_words": ([],),
    "spaces_between_special_tokens": (True,),
    "include_obfuscation": (False,),
    "echo": (False,),  # in a chat
}

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TopCount = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
_Objects = Annotated[list[dict[str, Any]], Field(max_length=_MOST_OBJECTS, fail_fast=True)]


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _supported(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields, known = {name: value for name, value in given.items() if value is not None}, cls.model_fields
        for name in known.keys() - fields.keys():
            if known[name].is_required():  # said first, since the body may be meant for the other route
                raise bad_field(name, "this route needs it. Chats have messages, and completions a prompt.")
        for name, value in fields.items():
            if name not in known and name not in _LABELS and value not in _NEUTRAL.get(name, ()):
                neutral = "".join(f", or use {json.dumps(each)}" for each in _NEUTRAL.get(name, ())[:1])
                raise bad_field(name[:_LONGEST_NAME], f"this is not supported. Leave it out{neutral}.")
        return fields


class StreamOptions(_Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class SamplingFields(_Fields):
    """Named as in `Sampling`. These defaults are OpenAI's."""

    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0


class Body(SamplingFields):
    model: str | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(max_length=_LONGEST_STOP)]] = Field([], max_length=MOST_STOPS)
    stop_token_ids: list[int] = Field([], max_length=MOST_STOPS)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    cache_salt: str | None = Field(None, min_length=1, max_length=_LONGEST_STOP)

    @model_validator(mode="before")
    @classmethod
    def _stop_as_a_list(cls, given: Any) -> Any:
        is_one = isinstance(given, dict) and isinstance(given.get("stop"), str)
        return given | {"stop": [given["stop"]]} if is_one else given

    @classmethod
    def read(cls, data: bytes) -> Self:
        try:
            # Unlike Python's parser, this one refuses half of a surrogate pair, and limits the nesting.
            fields = from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            raise ApiError(f"The body is not valid JSON: {error}.") from None
        if not isinstance(fields, dict):
            raise ApiError("The body must be a JSON object.")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            raise bad_field(".".join(map(str, first["loc"])), f"{first['msg']}.") from None


class CompletionBody(Body):
    prompt: Any  # a text or token ids, or a list of either
    max_tokens: int | None = Field(None, ge=0)
    logprobs: _TopCount | None = None
    echo: bool = False
    add_special_tokens: bool = True


class ChatBody(Body):
    messages: _Objects = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    tools: _Objects = []
    tool_choice: Literal["auto", "none"] = "auto"  # the others would need constrained decoding
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    documents: _Objects | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
