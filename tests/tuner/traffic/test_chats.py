"""The prompt that is sent is the one that an engine builds from the same request."""

import json
import time

import pytest

from servetune.runtime.base.errors import BadInput
from traffic_files import FORMATS, TEMPLATE, byte_model, codes, save, sent, text_of


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments):
    return [{"type": "function", "function": {"name": "tide", "arguments": arguments}}]


def tool(name, parameter):
    parameters = {"properties": {parameter: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def said(speaker, value):
    return {"from": speaker, "value": value}


HI, FRENCH = turn("user", "Hi"), "Answer in French."
WITH_SYSTEM = {"conversation": [turn("system", FRENCH), HI]}
CALLED = {
    "conversation": [HI, turn("assistant", "", tool_calls=call({"port": "Brest"})), turn("tool", "06:10")]
}
TIDE, TRAIN = tool("tide", "port"), tool("train", "station")
# A row, and the arguments of transformers' apply_chat_template that mean the same.
REQUESTS = {
    "a system column": ({"system": FRENCH, "conversations": [said("human", "Hi")]}, WITH_SYSTEM),
    "system_prompt beside a prompt": ({"system_prompt": FRENCH, "prompt": "Hi"}, WITH_SYSTEM),
    "a system column beside text": ({"System": FRENCH, "text": "Hi"}, WITH_SYSTEM),
    "an empty system cell": ({"system": "", "prompt": "Hi"}, {"conversation": [HI]}),
    "a developer": ({"messages": [turn("developer", FRENCH), HI]}, WITH_SYSTEM),
    "a developer after the user": ({"messages": [HI, turn("developer", FRENCH)]}, WITH_SYSTEM),
    "a developer and a system": (
        {"messages": [turn("system", "Be brief."), turn("developer", FRENCH), HI]},
        {"conversation": [turn("system", f"Be brief.\n\n{FRENCH}"), HI]},
    ),
    "thinking off": (
        {"messages": [HI], "chat_template_kwargs": {"enable_thinking": False}},
        {"conversation": [HI], "enable_thinking": False},
    ),
    "a template's own setting": (
        {"prompt": "Hi", "chat_template_kwargs": {"tone": "!"}},
        {"conversation": [HI], "tone": "!"},
    ),
    "no reasoning, in a batch file": (
        {"body": {"messages": [HI], "reasoning_effort": "none"}},
        {"conversation": [HI], "enable_thinking": False},
    ),
    "arguments in a string": (
        {
            "messages": [
                HI,
                turn("assistant", None, tool_calls=call('{"port": "Brest"}')),
                turn("tool", "06:10"),
            ]
        },
        CALLED,
    ),
    "arguments in an object": ({"messages": CALLED["conversation"]}, CALLED),
    "ShareGPT's tool turns": (
        {
            "conversations": [
                said("human", "Hi"),
                said("function_call", json.dumps({"name": "tide", "arguments": {"port": "Brest"}})),
                said("observation", "06:10"),
                said("gpt", "At ten past six."),
            ]
        },
        CALLED,
    ),
    "tools beside a prompt": ({"prompt": "Hi", "tools": [TIDE]}, {"conversation": [HI], "tools": [TIDE]}),
    "ShareGPT's bare functions": (
        {"conversations": [said("human", "Hi")], "tools": json.dumps([TIDE["function"]])},
        {"conversation": [HI], "tools": [TIDE]},
    ),
    "tools with other parameters": (
        {"messages": [HI], "tools": [TIDE, TRAIN]},
        {"conversation": [HI], "tools": [TIDE, TRAIN]},
    ),
    "parts": (
        {"messages": [turn("user", [{"type": "text", "text": text} for text in "ab"])]},
        {"conversation": [turn("user", "a\nb")]},
    ),
    "AIPerf's trace": ({"text_input": "Hi"}, {"conversation": [HI]}),
}


@pytest.fixture(scope="module")
def model():
    return byte_model()


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_gives_the_prompt_that_transformers_builds(name, suffix, model, tmp_path):
    row, arguments = REQUESTS[name]
    expected = model.tokenizer.apply_chat_template(**arguments, add_generation_prompt=True, tokenize=False)
    texts, notices = sent(save(tmp_path, suffix, [row]), model)
    assert (texts, codes(notices)) == ([expected], [])


def test_parquets_padding_between_rows_stays_out_of_the_prompts(model, tmp_path):
    rows = [
        {"messages": [HI], "tools": [TIDE], "chat_template_kwargs": {"tone": "!"}},
        {"messages": CALLED["conversation"], "tools": [TRAIN]},
        {"messages": [HI, turn("assistant", "", tool_calls=call({"day": 1})), turn("tool", "No")]},
    ]
    texts, _ = sent(save(tmp_path, "parquet", rows), model)
    assert texts == sent(save(tmp_path, "jsonl", rows), model)[0]
    assert "null" not in "".join(texts)


def test_a_template_that_knows_the_developer_gets_that_role(tmp_path):
    model = byte_model(TEMPLATE.replace("'tool')", "'tool', 'developer')"))
    texts, _ = sent(save(tmp_path, "jsonl", [REQUESTS["a developer"][0]]), model)
    assert texts[0].startswith(f"developer: {FRENCH}")


def test_a_completions_request_gets_no_template(model, tmp_path):
    row = {"url": "/v1/completions", "body": {"prompt": "Once upon"}}
    assert sent(save(tmp_path, "jsonl", [row]), model) == (["Once upon"], [])


@pytest.mark.parametrize(
    ("name", "passed_over"),
    [
        ("a system column", "a turn by system"),
        ("tools beside a prompt", "tools"),
        ("thinking off", "enable_thinking"),
        ("arguments in a string", "tool_calls"),
    ],
)
def test_what_the_template_passes_over_is_named(name, passed_over, tmp_path):
    model = byte_model("{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}")
    _, notices = sent(save(tmp_path, "jsonl", [REQUESTS[name][0]]), model)
    assert codes(notices) == ["template_ignores"]
    assert repr(passed_over) in text_of(notices)


@pytest.mark.parametrize("setting", ["chat_template", "tokenize", "truncation"])
def test_a_row_cannot_set_the_tokenizers_own_arguments(setting, model, tmp_path):
    with pytest.raises(BadInput, match=f"line 1 .*{setting} is no setting"):
        sent(save(tmp_path, "jsonl", [{"prompt": "Hi", "chat_template_kwargs": {setting: "x"}}]), model)


@pytest.mark.parametrize(
    ("pattern", "date"), [("%d %b %Y", "26 Jul 2024"), ("%B %-d, %Y", "July 26, 2024"), ("%F", "2024-07-26")]
)
def test_a_template_that_prints_the_date_gives_the_same_prompt_every_day(pattern, date, tmp_path):
    model = byte_model(f"{{{{ strftime_now('{pattern}') }}}} {{{{ messages[0].content }}}}")
    assert time.strftime(pattern) in model.tokenizer.apply_chat_template([HI], tokenize=False)
    texts, notices = sent(save(tmp_path, "jsonl", [{"prompt": "Hi"}]), model)
    assert (texts, codes(notices)) == ([f"{date} Hi"], [])
    assert "26 July 2024" in text_of(notices)


@pytest.mark.parametrize("row", ["prompt", "messages", "system"])
def test_a_huge_prompt_is_refused_after_little_of_it_is_tokenised(row, model, tmp_path, monkeypatch):
    huge, lengths, tokenise = "word " * 400_000, [], type(model.tokenizer).__call__

    def counting(tokenizer, text, **options):
        lengths.append(len(text))
        return tokenise(tokenizer, text, **options)

    monkeypatch.setattr(type(model.tokenizer), "__call__", counting)
    rows = {"prompt": {"prompt": huge}, "messages": {"messages": [turn("user", huge)]}}
    with pytest.raises(BadInput, match="context limit of 4096"):
        sent(save(tmp_path, "jsonl", [rows.get(row, {"system": huge, "prompt": "Hi"})]), model)
    assert 0 < sum(lengths) < len(huge) / 10
