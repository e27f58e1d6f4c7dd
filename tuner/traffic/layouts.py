"""The names and units of each public layout. A new layout is one entry here, and a row in docs/traffic.md."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

Meaning = Literal[
    # What is sent. `text` is a prompt only in a row that has no other, since outputs use that name too.
    "ids",
    "chat",
    "prompt",
    "input_ids",
    "length",
    "turns",
    "text",
    # What the chat template takes beside the turns: a mapping of settings, or a single one.
    "system",
    "tools",
    "settings",
    "setting",
    # How long the answer was, and how long it may be.
    "output",
    "cap",
    # When it arrives. A timestamp's unit is its layout's.
    "seconds",
    "milliseconds",
    "timestamp",
    # Its conversation, and the wait after the reply before it.
    "session",
    "think_seconds",
    "think_milliseconds",
    # How it samples and stops, and the ids of its prompt's blocks.
    "sampling",
    "hashes",
    # An object with more columns, and the endpoint that it goes to.
    "nested",
    "url",
    # Of a multiple-choice question.
    "question",
    "choices",
    "answer",
    # It is not used, and cannot change a request.
    "label",
]
# Tools that write the same columns disagree on a `guessed` unit, so the times themselves must tell.
TimeUnit = Literal["date", "seconds", "guessed"]


@dataclass(frozen=True)
class Layout:
    name: str
    columns: Mapping[Meaning, str]  # names, between spaces
    timestamp_unit: TimeUnit = "date"
    told_by: str = ""  # the columns that together show this layout, and so its unit and the rest
    hash_block: int = 512  # the tokens that a hash id stands for
    lengths_are_whole: bool = False  # in a session, a row's length counts the turns before it too


_ANY_DATA_SET = Layout(
    "any data set",
    {
        "label": "id idx index uid uuid row number name title category subject topic source src dataset "
        "split language lang tag tags difficulty note notes comment metadata question_id prompt_id "
        "__index_level_0__ Unnamed:0"
    },
)

# Of two columns with one meaning, the one that stands first here is used.
TRAFFIC_LAYOUTS = (
    Layout(
        "servetune",
        {
            "ids": "prompt_token_ids",
            "prompt": "prompt",
            "length": "prompt_tokens",
            "output": "output_tokens",
            "seconds": "arrival_s",
            "milliseconds": "arrival_ms",
            "timestamp": "timestamp",
            "think_seconds": "think_time_s think_time",
            "think_milliseconds": "think_time_ms",
            "label": "output_token_ids failure",
        },
    ),
    Layout(
        "OpenAI",
        {
            "chat": "messages",
            "tools": "tools",
            "setting": "reasoning_effort",
            "cap": "max_completion_tokens max_tokens",
            "nested": "body extra_body",
            "url": "url",
            "sampling": "temperature top_p seed stop n best_of frequency_penalty presence_penalty logit_bias "
            "logprobs top_logprobs response_format tool_choice parallel_tool_calls",
            "label": "custom_id method model stream stream_options user store",
        },
    ),
    Layout(
        "vLLM",
        {
            "settings": "chat_template_kwargs",
            "setting": "documents add_generation_prompt continue_final_message",
            "sampling": "top_k min_p repetition_penalty stop_token_ids ignore_eos min_tokens bad_words "
            "structured_outputs cache_salt",
            "nested": "sampling_params",
            "label": "request request_id",
        },
    ),
    Layout("ShareGPT", {"chat": "conversations", "system": "system", "label": "conversation_id"}),
    Layout("MT-Bench", {"turns": "turns", "label": "reference answer response completion"}),
    Layout("Azure", {"length": "ContextTokens", "output": "GeneratedTokens"}),
    Layout(
        "BurstGPT",
        {"length": "Request_tokens", "output": "Response_tokens", "label": "Total_tokens Log_Type"},
        timestamp_unit="seconds",
        told_by="Request_tokens",
        lengths_are_whole=True,
    ),
    Layout(
        "Bailian",
        {"label": "chat_id parent_chat_id type turn"},
        timestamp_unit="seconds",
        told_by="input_length chat_id parent_chat_id",
        hash_block=16,
    ),
    Layout(
        "Mooncake",
        {"length": "input_length", "output": "output_length", "hashes": "hash_ids"},
        timestamp_unit="guessed",
        told_by="input_length",
    ),
    Layout(
        "AIPerf",
        {"text": "text", "nested": "payload extra", "session": "session_id", "think_milliseconds": "delay"},
        timestamp_unit="guessed",
        told_by="text",
    ),
    Layout("AIPerf's traces", {"prompt": "text_input"}, timestamp_unit="guessed", told_by="text_input"),
    Layout(
        "GuideLLM",
        {
            "system": "system_prompt",
            "length": "prompt_tokens_count input_tokens_count",
            "output": "output_tokens_count completion_tokens_count",
            "seconds": "relative_timestamp",
        },
    ),
    Layout(
        "Vidur",
        {
            "length": "num_prefill_tokens",
            "output": "num_decode_tokens",
            "seconds": "arrived_at",
            "label": "num_total_tokens pd_ratio",
        },
    ),
    Layout(
        "transformers and trtllm-bench",
        {"input_ids": "input_ids", "cap": "max_new_tokens", "label": "task_id"},
    ),
    _ANY_DATA_SET,
)

# Columns that are named by a letter hold one choice each.
QUESTION_LAYOUTS = (
    Layout("MMLU", {"question": "question", "choices": "choices", "answer": "answer"}),
    Layout("MMLU-Pro", {"choices": "options", "label": "answer_index cot_content"}),
    Layout("ARC", {"answer": "answerKey"}),
    Layout("OpenBookQA", {"question": "question_stem"}),
    _ANY_DATA_SET,
)


def plain(name: str) -> str:
    """Names match without regard to case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def _meanings(layouts: Iterable[Layout]) -> dict[str, Meaning]:
    return {
        plain(name): meaning
        for layout in layouts
        for meaning, names in layout.columns.items()
        for name in names.split()
    }


TRAFFIC_MEANINGS, QUESTION_MEANINGS = _meanings(TRAFFIC_LAYOUTS), _meanings(QUESTION_LAYOUTS)


def layout_of(plain_names: Collection[str]) -> Layout:
    for layout in TRAFFIC_LAYOUTS:
        if layout.told_by and all(plain(name) in plain_names for name in layout.told_by.split()):
            return layout
    return _ANY_DATA_SET
