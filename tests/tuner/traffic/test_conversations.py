"""Conversations: each turn follows the reply before it and its think time, and holds that reply."""

import json
from itertools import pairwise
from pathlib import Path

import pytest

from servetune.runtime.base.errors import BadInput
from traffic_files import FORMATS, built, byte_model, codes, save

ALL = "workload.turns=all"
SAID = ["one", "two", "three"]
CALL = {"type": "function", "function": {"name": "f", "arguments": "{}"}}


def chat(*turns):
    return [{"role": role, "content": text} for role, text in zip(turns[::2], turns[1::2], strict=True)]


def prompts_of(conversation):
    """As text, if the model's replies are R0, R1 and so on."""
    tokenizer = byte_model().tokenizer
    replies = [tokenizer(f"R{n}", add_special_tokens=False)["input_ids"] for n in range(9)]
    return [tokenizer.decode(turn.asked(replies).prompt) for turn in conversation.turns]


def rendered(*turns):
    return byte_model().tokenizer.apply_chat_template(
        chat(*turns), add_generation_prompt=True, tokenize=False
    )


ANSWERED = chat("user", "one", "assistant", "x", "user", "two", "assistant", "y", "user", "three")
FORMS = {
    "turns": ([{"turns": SAID, "think_time_s": 0.25}], []),
    "turn objects": ([{"turns": [{"text": text, "delay": 250} for text in SAID]}], []),
    "chat": ([{"messages": ANSWERED}], [ALL, "workload.think_time_s=0.25"]),
    "chat with delays": ([{"messages": [turn | {"delay": 250} for turn in ANSWERED]}], [ALL]),
    "session": ([{"session_id": 7, "text": text, "delay": 250} for text in SAID], []),
    "session of turns": (
        [{"session_id": "a", "turns": SAID[:2]}, {"session_id": "a", "turns": SAID[2:]}],
        [ALL, "workload.think_time_s=0.25"],
    ),
}


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_prompts_that_the_template_does(form, suffix, configs):
    rows, overrides = FORMS[form]
    (conversation,), notices = built(configs, rows, *overrides, suffix=suffix)
    whole = ("user", "one", "assistant", "R0", "user", "two", "assistant", "R1", "user", "three")
    assert prompts_of(conversation) == [rendered(*whole[:end]) for end in (2, 6, 10)]
    assert ([turn.think_s for turn in conversation.turns[1:]], codes(notices)) == ([0.25] * 2, [])


def test_by_default_a_chat_is_one_request_and_last_makes_turns_one_too(configs):
    (of_a_chat, of_turns), _ = built(configs, [{"messages": ANSWERED}, {"turns": SAID}])
    assert (len(of_a_chat.turns), len(of_turns.turns)) == (1, 3)
    (of_turns,), _ = built(configs, [{"turns": SAID}], "workload.turns=last")
    assert prompts_of(of_turns) == [rendered("user", "one", "user", "two", "user", "three")]


def test_a_greeting_and_a_tool_call_stay_as_the_file_has_them(configs):
    messages = chat(
        "assistant", "Hi", "user", "one", "assistant", "", "tool", "7", "assistant", "x", "user", "two"
    )
    messages[2]["tool_calls"] = [CALL]
    (conversation,), _ = built(configs, [{"messages": messages}], ALL)
    called = "assistant: Hi\nuser: one\nassistant: f {}\ntool: 7\nassistant:"
    assert prompts_of(conversation) == [
        "assistant: Hi\nuser: one\nassistant:",
        called,
        f"{called} R1\nuser: two\nassistant:",
    ]


def test_a_sessions_whole_requests_are_sent_as_they_are(configs):
    rows = [{"session_id": "a", "messages": ANSWERED[:end], "delay": 5} for end in (1, 3)]
    (conversation,), _ = built(configs, rows)
    assert prompts_of(conversation) == [
        rendered("user", "one"),
        rendered("user", "one", "assistant", "x", "user", "two"),
    ]


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_traces_rows_add_to_their_session_and_keep_their_own_times(suffix, configs):
    names = "session_id", "timestamp", "delay", "input_length", "output_length"
    cells = ("b", 3000, None, 5, 1), ("a", 1000, None, 10, 2), ("a", None, 40, 3, 4), ("a", 9000, None, 1, 1)
    rows = [{name: cell for name, cell in zip(names, row, strict=True) if cell} for row in cells]
    (first, second), notices = built(configs, rows, "workload.rate=1", suffix=suffix)  # twice as fast
    prompts = [turn.asked([[256] * 2, [255] * 4]).prompt for turn in first.turns]
    assert (prompts[1][:12], prompts[2][:19]) == (prompts[0] + [256] * 2, prompts[1] + [255] * 4)
    assert (list(map(len, prompts)), first.longest, second.longest, codes(notices)) == (
        [10, 15, 20],
        21,
        6,
        [],
    )
    assert [turn.due_s(1, arrived_s=0) for turn in first.turns[1:]] == [1.04, pytest.approx(4)]


def test_sessions_without_think_times_are_followed_only_on_request(configs):
    rows = [
        {"Timestamp": n, "Session ID": "a", "Request tokens": 5 * n, "Response tokens": 2} for n in (1, 2)
    ]
    conversations, notices = built(configs, rows)
    assert (len(conversations), codes(notices)) == (2, ["sessions_unused"])
    assert codes(built(configs, rows, "workload.turns=last")[1]) == []
    (conversation,), _ = built(configs, rows, ALL)
    assert conversation.longest_prompt == 10  # BurstGPT's lengths hold the turns before


@pytest.mark.parametrize(
    ("row", "overrides", "code"),
    [({"delay": 5}, [], "unused_field"), ({}, ["workload.think_time_s=1"], "no_effect")],
)
def test_a_think_time_that_no_turn_waits_for_is_named(row, overrides, code, configs):
    assert codes(built(configs, [{"prompt": "a", **row}], *overrides)[1]) == [code]


def test_a_conversation_that_cannot_be_sent_is_refused(configs, servetune):
    with pytest.raises(BadInput, match=r"line 1: a prompt of \d+ tokens .* context limit"):
        built(configs, [{"turns": ["a"] * 50_000}])
    rows = [{"session_id": 1, "prompt_token_ids": [1]}, {"session_id": 1, "prompt": "a", "delay": 1}]
    with pytest.raises(BadInput, match="line 2 is a user's turn"):
        built(configs, rows)
    for suffix, delay, cause in (("jsonl", -1, "line 2: delay -1"), ("csv", "1.500", "thousands separator")):
        file = save(Path(), suffix, [rows[0], rows[1] | {"delay": delay}])
        servetune("measure", f"workload.path={file}").assert_refused(cause)


def goes_on_from(prompt, before, reply):
    """The tiny checkpoints' template puts another character before a past answer than before a new one."""
    end = len(before)
    return prompt[: end - 1] == before[:-1] and prompt[end : end + len(reply)] == reply


SESSIONS = [
    {"session_id": name, "text": f"<{name}{turn}>" * (1 + turn), "delay": delay, "output_length": 4 + turn}
    for turn, delay in enumerate((None, 150, 60))
    for name in "ab"
]


@pytest.mark.parametrize(("name", "processes"), [("vllm", 1), ("vllm", 2), ("trtllm", 1)])
@pytest.mark.thorough("2", "trtllm")
def test_a_server_sees_a_turn_only_after_the_reply_and_the_think_time(
    name, processes, servetune, engine, checkpoints, result
):
    server, tokenizer = (
        engine(engine=name, drafts=0, step_s=0.01, answers_differ=True),
        byte_model().tokenizer,
    )
    given = f"model.path={checkpoints('llama')}", f"workload.path={save(Path(), 'jsonl', SESSIONS)}"
    settings = "workload.warm_up=0", f"backend.client_processes={processes}", "out=run"
    outcome = servetune("measure", *server.at, "backend.model=model", *given, *settings)
    assert outcome.code == 0, outcome.stderr
    assert result("run")["warnings"] == []
    for session in "ab":
        turns = [turn for turn in server.answered if f"<{session}0>" in tokenizer.decode(turn[0]["prompt"])]
        assert [body["max_tokens"] for body, *_ in turns] == [4, 5, 6]
        for think_s, (before, after) in zip((0.15, 0.06), pairwise(turns), strict=True):
            (asked, reply, _, replied_at), (body, _, came_at, _) = before, after
            if name == "trtllm":  # it sends no ids, so its text is tokenised
                reply = tokenizer("".join(f" {token}" for token in reply), add_special_tokens=False).input_ids
            assert goes_on_from(body["prompt"], asked["prompt"], reply)
            assert came_at >= replied_at + think_s


def test_the_turns_after_a_failed_one_fail_unsent(ask, engine, result):
    rows = [{"session_id": s, "prompt_token_ids": [s, n], "delay": n} for s in (1, 2) for n in range(3)]
    server = engine(drafts=0, faults={"1": "refuse"})
    ask("measure", *server.at, f"workload.path={save(Path(), 'jsonl', rows)}", code=3)
    assert (len(server.bodies), result("run")["metrics"]["failed_requests"]) == (4, 3)


def test_our_runtime_gets_each_reply_in_the_next_prompt(servetune, checkpoints, result):
    file = save(Path(), "jsonl", [{"question_id": 1, "turns": SAID}, {"question_id": 2, "turns": ["d"]}])
    settings = (f"workload.path={file}", "workload.max_tokens=2", "workload.ignore_eos=true", "out=run")
    assert servetune("measure", f"model.path={checkpoints('llama')}", *settings).code == 0
    *turns, _ = [json.loads(line) for line in Path("run/outputs.jsonl").read_text().splitlines()]
    assert (len(turns), result("run")["warnings"]) == (3, [])
    for before, after in pairwise(turns):
        assert goes_on_from(after["prompt_token_ids"], before["prompt_token_ids"], before["output_token_ids"])
