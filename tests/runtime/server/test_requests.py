"""What a request's fields mean, and which are refused. The engine is scripted."""

import json
import shutil
from datetime import datetime

import pytest

from scripted_server import scripted_server
from servetune import __version__
from servetune.runtime.base.errors import BadInput
from servetune.runtime.scheduling.request import Sampling
from tiny_models import byte_tokenizer, edit_json

HELLO = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
_TURNS = """{{ tools | tojson if tools }}{{ '/quick' if enable_thinking is false }}
{%- for m in messages %}[{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}CALL{% endfor %}]{% endfor %}
{%- if add_generation_prompt %}>{% endif %}"""
QWEN = _TURNS.replace("CALL", '<tool_call>{"arguments": {{ c.function.arguments | tojson }}}</tool_call>')
XML = _TURNS.replace("CALL", "<tool_call><function={{ c.function.name }}></tool_call>")
LLAMA = "{{ strftime_now('%Y') }}<|start_header_id|>" + _TURNS.replace(
    "CALL", '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
)


@pytest.fixture(scope="module")
def model(checkpoints, tmp_path_factory):
    """The tiny llama's config, with another template, whose marks are special tokens."""

    def save(template, *marks):
        folder, tokenizer = tmp_path_factory.mktemp("model"), byte_tokenizer()
        for name in ("config.json", "generation_config.json"):
            shutil.copy(checkpoints("llama") / name, folder)
        tokenizer.chat_template = template
        tokenizer.add_special_tokens({"additional_special_tokens": list(marks)})
        tokenizer.save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="module")
def qwen(model):
    with scripted_server(model(QWEN, "<tool_call>", "</tool_call>")) as server:
        yield server


@pytest.fixture
def server(qwen):
    qwen.engine.__init__()
    return qwen


def last_prompt(server):
    return server.tokenizer.decode(server.engine.seen[-1].prompt)


def chat(server, messages=HELLO, **fields):
    """The whole answer, once its stream has been found to join up to the same."""
    fields |= {"model": "tiny", "messages": messages}
    whole = server.client.chat.completions.create(**fields).choices[0]
    chunks = [chunk.choices[0] for chunk in server.client.chat.completions.create(**fields, stream=True)]
    calls = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == (whole.message.content or "")
    assert [(call.index, call.function.model_dump()) for call in calls] == [
        (index, call.function.model_dump()) for index, call in enumerate(whole.message.tool_calls or ())
    ]
    assert len({call.id for call in calls}) == len(calls)
    assert [chunk.delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [whole.finish_reason]
    return whole


def called(choice):
    return [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls or ()]


def test_qwens_tool_calls_come_back_and_go_into_the_next_prompt(server):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
    server.say(f"{call % 'Zürich'}\n{call % 'Oslo'}")
    choice = chat(server, tools=TOOLS)
    assert called(choice) == [("weather", {"city": "Zürich"}), ("weather", {"city": "Oslo"})]
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
    assert last_prompt(server) == f"{json.dumps(TOOLS)}[user:Hi]>"
    assert called(chat(server, tools=TOOLS, parallel_tool_calls=False)) == called(choice)[:1]
    assert not called(chat(server, tools=TOOLS, tool_choice="none"))
    assert chat(server, tools=TOOLS, max_tokens=70).finish_reason == "length"

    server.say("It rains.")
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "wet"}
    answer = chat(server, [*HELLO, choice.message, result], tools=TOOLS)
    assert (answer.message.content, answer.finish_reason) == ("It rains.", "stop")
    assert '"arguments": {"city": "Oslo"}' in last_prompt(server)
    assert last_prompt(server).endswith("[tool:wet]>")


def test_llamas_tool_calls_come_back_and_its_template_gets_the_real_date(model):
    with scripted_server(model(LLAMA, "<|python_tag|>")) as server:
        server.say('<|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}')
        years = {datetime.now().year}
        choice = chat(server, tools=TOOLS)
        assert (called(choice), choice.finish_reason) == ([("weather", {"city": "Oslo"})], "tool_calls")
        assert int(last_prompt(server)[:4]) in years | {datetime.now().year}


@pytest.mark.parametrize(
    ("template", "words"),
    [(None, "no chat template"), ("{{ messages }}", "no place for tools"), (XML, "has another")],
    ids=["none", "no tools", "another format"],
)
def test_tools_are_refused_where_they_would_be_lost(model, template, words):
    import openai

    with scripted_server(model(template)) as server, pytest.raises(openai.BadRequestError, match=words):
        chat(server, tools=TOOLS)


def test_a_chats_parts_roles_and_settings_reach_the_template(server):
    server.say("Yes")
    parts = [{"type": "text", "text": text} for text in "ab"]
    chat(server, [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}])
    assert last_prompt(server) == "[system:Be brief][user:a\nb]>"
    assert server.engine.seen[-1].longest == 1024
    for fields in ({"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}):
        chat(server, extra_body=fields, max_completion_tokens=2)
        assert (last_prompt(server), server.engine.seen[-1].max_tokens) == ("/quick[user:Hi]>", 2)
    begun = [*HELLO, {"role": "assistant", "content": "Well"}]
    chat(server, begun, extra_body={"continue_final_message": True})
    assert last_prompt(server) == "[user:Hi][assistant:Well"


@pytest.mark.parametrize("tokens_per_step", [1, 4])
def test_a_stop_string_ends_the_text_the_count_and_the_engines_work(server, tokens_per_step):
    server.engine.script = server.tokenizer("é🦜 STO STOP on")["input_ids"]
    server.engine.tokens_per_step, server.engine.step_s = tokens_per_step, 0.005
    *chunks, last = server.complete(
        "a", stop="STOP", max_tokens=1000, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "é🦜 STO "
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 15)
    assert len({chunk["id"] for chunk in (*chunks, last)}) == 1
    server.wait_until_empty()
    assert server.engine.seen[0].cancelled
    kept = server.complete("a", stop=["STOP"], include_stop_str_in_output=True)
    assert kept["choices"][0]["text"] == "é🦜 STO STOP"
    assert server.complete("a", stop="STOP", max_tokens=9)["choices"][0]["text"] == "é🦜 ST"


def test_stop_tokens_and_special_tokens(server):
    def answer(**fields):
        (choice,) = server.complete("a", max_tokens=5, **fields)["choices"]
        return choice["text"], choice["finish_reason"]

    server.say("xy")
    assert answer() == ("xy", "stop")
    assert answer(ignore_eos=True) == ("xyxy", "length")
    assert answer(ignore_eos=True, skip_special_tokens=False) == ("xy<end>xy", "length")
    assert answer(ignore_eos=True, stop_token_ids=server.engine.script[1:2]) == ("x", "stop")


def test_echo_lays_logprobs_over_the_prompt_and_json_gets_no_infinity(server):
    server.say("yz")
    server.engine.logprob = float("-inf")
    for prompt in ("aé", server.tokenizer("aé")["input_ids"]):
        (choice,) = server.complete(prompt, echo=True, logprobs=1, max_tokens=2)["choices"]
        assert choice["text"] == "aéyz"
        assert choice["logprobs"]["tokens"] == ["a", r"bytes:\xc3", r"bytes:\xa9", "y", "z"]
        assert choice["logprobs"]["text_offset"] == [0, 1, 1, 2, 3]
        assert choice["logprobs"]["token_logprobs"] == [None, *[-9999] * 4]
        assert choice["logprobs"]["top_logprobs"][::4] == [None, {"!": -2, "z": -9999}]
    reply = server.complete("ab", echo=True, logprobs=0, max_tokens=0)
    assert (reply["choices"][0]["text"], reply["choices"][0]["logprobs"]["tokens"]) == ("ab", ["a", "b"])
    assert reply["usage"]["completion_tokens"] == 0


def test_choices_go_prompt_by_prompt_and_each_has_its_own_seed(server):
    reply = server.complete(["a", "bc"], n=2, seed=-5, echo=True, max_tokens=1)
    assert [(c["index"], c["text"][:-1]) for c in reply["choices"]] == [*enumerate(["a", "a", "bc", "bc"])]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["total_tokens"]) == (3, 7)
    for fields in ({"seed": -5}, {}, {}):
        assert server.complete("a", **fields)["usage"]["completion_tokens"] == 16
    first, second, *seeds = (request.seed for request in server.engine.seen)
    assert seeds[:3] == [first, second, first]
    assert len({first, second, *seeds[3:]}) == 4


def test_unset_sampling_follows_the_models_generation_config_and_then_openai(server, model):
    server.complete("a")
    assert server.engine.seen[-1].sampling == Sampling(temperature=1)
    folder = model(QWEN)
    edit_json(folder / "generation_config.json", temperature=0.6, top_k=20, top_p=0.95)
    with scripted_server(folder) as advised:
        for fields, sampling in (
            ({"top_p": None}, Sampling(0.6, 0.95, 20)),
            ({"top_k": -1, "temperature": 1, "presence_penalty": 1}, Sampling(1, 0.95, presence_penalty=1)),
            ({"top_k": 10**30, "min_p": 0.1}, Sampling(0.6, 0.95, min_p=0.1)),
            ({"temperature": 1e-40, "repetition_penalty": 2}, Sampling(repetition_penalty=2)),
            ({"top_p": 0}, Sampling()),
        ):
            advised.complete("a", **fields)
            assert advised.engine.seen[-1].sampling == sampling
    edit_json(folder / "generation_config.json", top_p=7)
    with pytest.raises(BadInput, match="bad top_p"), scripted_server(folder):
        pass


def test_neutral_values_and_labels_are_taken(server):
    neutral = {"best_of": 1, "logit_bias": {}, "response_format": {"type": "text"}, "suffix": None}
    nulls = dict.fromkeys(("stop", "logprobs", "seed", "stream_options", "n", "never_heard_of"))
    assert server.complete("a", user="ada", model="tiny", **neutral, **nulls)["choices"][0]["text"]


def test_a_model_without_a_tokenizer_takes_and_gives_token_ids(model):
    folder = model(None)
    (folder / "tokenizer.json").unlink()
    with scripted_server(folder) as server:
        chunks = server.complete([1, 2], max_tokens=3, stream=True, logprobs=0)
        assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == [64] * 3
        assert chunks[0]["choices"][0]["logprobs"]["tokens"][0] == "token_id:64"
        for fields in ({"prompt": "text"}, {"prompt": [1], "stop": "x"}):
            status, reply = server.call("/v1/completions", fields)
            assert (status, "no tokenizer" in reply["error"]["message"]) == (400, True)


def turn(**fields):
    return {"messages": [{"role": "user", "content": "Hi"} | fields]}


BAD_FIELDS = [
    *({"prompt": value} for value in (None, "", [], [[]], 5, [260], [-1], [1.0], [True], ["a", 1], [10**30])),
    *({"prompt": value} for value in ("a" * 1024, "a" * 90_000, ["a"] * 9)),
    *({"temperature": value} for value in (-1, 2.5, "1", True)),
    *({"max_tokens": value} for value in (0, -1, 1.5)),
    *({"n": 0}, {"n": 9}, {"top_p": 1.1}, {"top_k": -2}, {"min_p": 2}, {"repetition_penalty": 0}),
    *({"frequency_penalty": 3}, {"seed": 2**64}, {"logprobs": 21}, {"logprobs": True}, {"stream": "yes"}),
    *(
        {"stop": [1]},
        {"stop": ["a"] * 33},
        {"stop": "a" * 1001},
        {"stop_token_ids": [260]},
        {"cache_salt": ""},
    ),
    *({"best_of": 2}, {"suffix": "x"}, {"logit_bias": {"1": 5}}, {"min_tokens": 3}, {"temprature": 0}),
]
BAD_CHAT_FIELDS = [
    *({"messages": []}, {"messages": "Hi"}, {"messages": [{}]}, turn(role="king"), turn(content=5)),
    turn(content=[{"type": "image_url", "image_url": {"url": "data:,"}}]),
    turn(role="assistant", tool_calls=[{"function": {"name": "f", "arguments": "{"}}]),
    turn(content="a" * 2000),
    turn(function_call={"name": "f", "arguments": "{}"}),
    {"chat_template_kwargs": {"enable_thinkng": True}},
    *({"tool_choice": "required"}, {"tool_choice": TOOLS[0]}, {"tools": [{"type": "custom"}]}),
    {"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]},
    *({"response_format": {"type": "json_object"}}, {"top_logprobs": 2}, {"echo": True}, {"documents": [{}]}),
]


@pytest.mark.parametrize("fields", BAD_FIELDS + BAD_CHAT_FIELDS, ids=lambda fields: json.dumps(fields)[:50])
def test_a_bad_field_gets_a_400_that_names_it(server, fields):
    is_chat = fields in BAD_CHAT_FIELDS
    path, good = ("chat/completions", turn()) if is_chat else ("completions", {"prompt": "a"})
    status, reply = server.call(f"/v1/{path}", good | fields)
    (name,) = fields
    assert (status, reply["error"]["param"].partition(".")[0]) == (400, name)
    assert reply["error"]["message"].startswith(name)
    assert not server.engine.seen


@pytest.mark.parametrize("settings", [{"chat_template": "x"}, {"tokenize": True}, {"conversation": []}])
def test_a_request_cannot_set_the_arguments_of_transformers(server, settings):
    status, reply = server.call("/v1/chat/completions", turn() | {"chat_template_kwargs": settings})
    assert (status, next(iter(settings)) in reply["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"[1]", b'{"prompt": "a"', b'{"prompt": "\xff"}', rb'{"prompt": "\ud800"}', b"[" * 50_000),
        *(b'{"prompt": "a", "top_p": %s}' % number for number in (b"NaN", b"1e999", b"9" * 400, b"9" * 5000)),
    ],
    ids=lambda body: repr(body[:30]),
)
def test_a_malformed_body_gets_a_400(server, body):
    status, reply = server.call("/v1/completions", body)
    assert (status, set(reply["error"])) == (400, {"message", "type", "param", "code"})


def test_a_body_for_the_other_route_is_told_what_it_lacks(server):
    assert server.call("/v1/chat/completions", {"prompt": "a"})[1]["error"]["param"] == "messages"
    assert server.call("/v1/completions", turn())[1]["error"]["param"] == "prompt"


def test_models_version_and_what_is_not_there(server):
    import openai

    (listed,) = server.client.models.list()
    assert (listed.id, listed.root, listed.max_model_len) == ("tiny", "/models/tiny", 1024)
    assert server.client.models.retrieve("tiny") == listed
    assert server.call("/version") == (200, {"version": __version__})
    with pytest.raises(openai.NotFoundError, match="Use 'tiny'"):
        server.client.completions.create(model="other", prompt="a")
    for path, status in (("/v1/embeddings", 404), ("/v1/completions", 405)):
        found, reply = server.call(path)
        assert (found, path in reply["error"]["message"]) == (status, True)
