"""Users' prompts, conversations and traces, from the file to the requests that are served."""

import csv
import io
import json
from datetime import datetime
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from servetune.runtime.base.errors import BadInput
from servetune.runtime.chat.turns import Chat
from servetune.runtime.weights.text import ModelText
from servetune.tuner.base import files as user_files
from servetune.tuner.traffic import rows
from servetune.tuner.traffic.files import read_traffic
from servetune.tuner.traffic.workloads import arrival_times, build_conversations

AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    "2023-11-16 23:59:59.5000000,12,3\n2023-11-17 00:00:00.0000000,40,9\n2023-11-17 00:00:01.5000000,7,5\n"
)
TRACE = [(0, 12, 3), (0.5, 40, 9), (2, 7, 5)]
PROMPTS = ['a\u2028é, "b";\n c', " =1+1"]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
LATER = [{"role": "assistant", "content": "Hello"}, {"role": "user", "content": "Bye"}]


def lines(*objects):
    return "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in objects)


def as_csv(*cells, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(cells)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def save_and_read(name, content, **options):
        if isinstance(content, pa.Table):
            parquet.write_table(content, tmp_path / name)
        else:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_traffic(tmp_path / name, **options)

    return save_and_read


def trace_of(file):
    return [(p.arrival_s - file.prompts[0].arrival_s, p.content, p.max_tokens) for p in file.prompts]


TRACES = {
    "azure.csv": AZURE,
    "bom-crlf.csv": "\ufeff" + AZURE.replace("\n", "\r\n"),
    "cr.csv": AZURE.replace("\n", "\r"),
    "semicolons.CSV": "sep=;\n" + AZURE.replace(",", ";"),
    "tabs.tsv": AZURE.replace(",", "\t"),
    "spaces.csv": AZURE.replace(",", " , "),
    "titled.csv": "Prompt tokens by timestamp,,\nprompt\n,,\n" + AZURE.lower(),
    "empty rows.csv": AZURE.replace("\n", "\n\n,,\n"),
    "spare columns.csv": AZURE.replace("\n", ",,\n"),
    "joined.csv": AZURE.replace("9\n", "9\nTIMESTAMP,ContextTokens,GeneratedTokens\n"),
    "zones.csv": "timestamp,ContextTokens,GeneratedTokens\n2024-05-10T00:00:00Z,12,3\n"
    "2024-05-10 02:00:00.5+02:00,40,9\n2024-05-10 00:00:02+00:00,7,5",
    "burstgpt.csv": "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "5,ChatGPT,12,3,15,API log\n5.5,GPT-4,40,9,49,API log\n7,ChatGPT,7,5,12,Conversation log\n",
    "decimal commas.csv": "arrival_s;prompt_tokens;output_tokens\n0,5;40;9.0\n2;7;5\n0;12;3\n",
    "mooncake.jsonl": lines(
        *(
            {"timestamp": 1e3 * t + 250, "input_length": i, "output_length": o, "hash_ids": [1]}
            for t, i, o in TRACE
        )
    ),
    "own.json": json.dumps(
        [{"Arrival_MS": 1e3 * t, "prompt_tokens": i, "output_tokens": o} for t, i, o in TRACE], indent=2
    ),
    "azure.parquet": pa.table(
        {
            "TIMESTAMP": pa.array([1, 500_000_001, 2_000_000_001], pa.timestamp("ns", "Asia/Tokyo")),
            "ContextTokens": [12.0, 40.0, 7.0],
            "GeneratedTokens": [3, 9, 5],
            "day": [datetime(2024, 1, 1)] * 3,
        }
    ),
}


@pytest.mark.parametrize("name", TRACES)
def test_every_layout_and_way_of_saving_gives_the_same_trace(name, read):
    file = read(name, TRACES[name])
    assert (trace_of(file), file.notes) == (TRACE, ())


PROMPT_FILES = {
    "p.jsonl": (clean := lines(*({"prompt": prompt, "text": "ignored"} for prompt in PROMPTS))),
    "bom-crlf.jsonl": "\ufeff" + clean.replace("}\n", "}\r\n \r\n"),
    "no end.txt": clean.strip(),
    "lines.json": clean.replace('"prompt"', '"Prompt"'),
    "array.jsonl": json.dumps([{"prompt": prompt} for prompt in PROMPTS]),
    "p.csv": as_csv(["prompt"], *([prompt] for prompt in PROMPTS)),
    "two columns.csv": as_csv(["id", "PROMPT"], *enumerate(PROMPTS), delimiter=";"),
    "p.parquet": pa.table(
        {"prompt": PROMPTS, "prompt_token_ids": pa.array([None] * 2, pa.list_(pa.int32()))}
    ),
}


@pytest.mark.parametrize("name", PROMPT_FILES)
def test_prompts_come_through_letter_for_letter(name, read):
    file = read(name, PROMPT_FILES[name])
    assert ([prompt.content for prompt in file.prompts], file.is_timed) == (PROMPTS, False)


ANSWERED = [*CHAT, *LATER, {"role": "assistant", "content": "The model says this anew."}]
SHAREGPT = [
    {"from": {"user": "human", "assistant": "gpt"}.get(m["role"], "system"), "value": m["content"]}
    for m in ANSWERED
]
CHAT_FILES = {
    "messages.jsonl": lines({"messages": ANSWERED, "max_completion_tokens": 7}),
    "batch.jsonl": lines({"custom_id": "1", "body": {"messages": ANSWERED, "max_tokens": 7}}),
    "parts.jsonl": lines(
        {
            "messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in ANSWERED],
            "max_tokens": 7,
        }
    ),
    "sharegpt.json": json.dumps([{"id": "a", "conversations": SHAREGPT, "max_tokens": 7}], indent=1),
    "sharegpt.parquet": pa.Table.from_pylist([{"conversations": SHAREGPT, "max_tokens": 7}]),
    "messages.csv": as_csv(["messages", "max tokens"], [json.dumps(ANSWERED), 7]),
}


@pytest.mark.parametrize("name", CHAT_FILES)
def test_a_conversation_is_sent_up_to_the_users_last_turn(name, read):
    (prompt,) = read(name, CHAT_FILES[name]).prompts
    assert (prompt.content, prompt.max_tokens) == (Chat([*CHAT, *LATER]), 7)


def test_rows_that_ask_for_nothing_are_left_out_and_counted(read):
    file = read("t.csv", AZURE + "2023-11-17 00:00:03,5,0\n2023-11-17 00:00:04,0,5\n")
    assert trace_of(file) == TRACE
    assert file.notes[0].text.startswith("2 rows are left out")
    assert file.notes[0].text.endswith("t.csv, line 5.")
    assert len(read("s.jsonl", lines({"conversations": []}, {"conversations": SHAREGPT})).notes) == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p", "", "holds no request"),
        ("p", clean.encode("utf-16"), "not UTF-8"),
        ("p", '{"prompt": "a"}\n\nhello', "line 3 is not JSON"),
        ("p", '{"prompt": "a"}\n"b"', "line 2 is not a JSON object"),
        ("p", '{"question": "a"}', "line 1 holds no prompt"),
        ("p", '{"prompt": ""}', "line 1 holds no prompt"),
        ("p", '{"prompt": 7}', "line 1: prompt 7 is not text"),
        ("p", '{"prompt": "\\ud800"}', "half of a surrogate pair"),
        ("p", '{"prompt": "a", "Prompt": "b"}', "both 'prompt' and 'Prompt'"),
        ("p", '{"prompt": "a", "prompt_token_ids": [1.5]}', "is not a list of token ids"),
        ("p", '{"prompt": "a", "max_tokens": true}', "max_tokens True is not a count"),
        ("p", '{"prompt": "a", "timestamp": 1700000000}', "arrival_s or arrival_ms"),
        ("p", '{"prompt": "a", "arrival_s": 1}\n{"prompt": "b"}', "line 2 has no arrival time"),
        ("p", lines({"messages": [{"role": "robot", "content": "a"}]}), "a turn by 'robot'"),
        ("p", lines({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}), "not text"),
        ("p.json", '[\n{"prompt": "a"},\n{"prompt": "b"}\n{"prompt": "c"}]', "line 4 is not JSON"),
        ("p.json", '[\n{"prompt": "a"},\n\n{"prompt": 1}]', "line 4: prompt 1"),
        ("p.json", '[{"prompt": "a"}]\n[{"prompt": "b"}]', "line 2 is not JSON"),
        ("p.json", '[{"prompt": "a"},', "line 1 is not JSON"),
        ("p.csv", "prompt\nred, green\n", "line 2 has 2 cells, and the header has 1"),
        ("p.csv", 'prompt\n"one\ntwo"\n"open\n', "line 4 is not CSV"),
        ("t.csv", AZURE.partition("\n")[2], "has no header"),
        (
            "t.csv",
            "Title\n" + AZURE.replace(",40,", ',"1,040",'),
            "line 4: ContextTokens '1,040' may hold a thousands",
        ),
        ("t.csv", AZURE.replace(",40,", ",4.000,"), "may hold a thousands"),
        ("t.csv", AZURE.replace(",40,", ",-4,"), "'-4' is not a count"),
        ("t.csv", AZURE.replace(",40,", ",,"), "line 3 holds no prompt"),
        ("t.csv", AZURE.replace(",9", ","), "line 3 has a prompt's length, but no output's"),
        ("t.csv", AZURE.replace(",9", ""), "line 3 has 2 cells"),
        ("t.csv", AZURE.replace("2023-11-17", "11/17/2023"), "line 3: TIMESTAMP .* is not a date"),
        ("t.csv", AZURE + "Total,59,17\n", "line 5: TIMESTAMP 'Total'"),
        ("t.csv", "arrival_s;prompt_tokens;output_tokens\n1,250;1;1", "or a decimal comma"),
        ("t.csv", "arrival_s,prompt_tokens,output_tokens\nnan,1,1", "is not a time"),
        ("t.csv", "when,prompt_tokens,output_tokens\n1,1,1", "no arrival_s"),
        ("t.parquet", AZURE, "cannot be read as Parquet"),
        ("t.parquet", pa.table({"question": ["a"]}), "only the columns question"),
        ("t.parquet", pa.table({"prompt": ["a", None]}), "row 2 holds no prompt"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_line(name, content, message, read):
    with pytest.raises(BadInput, match=message):
        read(name, content)


@pytest.mark.parametrize("name", ["azure.csv", "mooncake.jsonl", "own.json", "azure.parquet"])
def test_a_file_past_a_limit_is_refused(name, read, monkeypatch):
    monkeypatch.setattr(rows, "MAX_ROWS", 1)
    with pytest.raises(BadInput, match="has over 1 rows"):
        read(name, TRACES[name])
    monkeypatch.setattr(user_files, "MAX_FILE_BYTES", 50)
    with pytest.raises(BadInput, match="is over 0 MiB"):
        read(name, TRACES[name])


def test_a_trace_sets_the_defaults_and_each_key_overrides_its_part(configs, checkpoints):
    Path("t.csv").write_text(AZURE)
    model = ModelText(str(checkpoints("llama")))

    def served(*overrides):
        (config,) = configs("workload.path=t.csv", *overrides)
        requests = [c.opening for c in build_conversations(config.workload, model, 0)]
        assert not any(request.stop_tokens for request in requests)
        lengths = [(len(request.prompt), request.max_tokens) for request in requests]
        return arrival_times(config.workload, 0), lengths, config.workload.concurrency

    assert served() == ([0, 0.5, 2], [(12, 3), (40, 9), (7, 5)], 3)
    assert served("workload.rate=4", "workload.concurrency=2")[::2] == ([0, 0.125, 0.5], 2)
    assert served("workload.requests=2", "workload.max_tokens=4", "workload.prompt_tokens=20")[1] == [
        (12, 3),
        (20, 4),
    ]
    assert served("workload.replay=false")[::2] == (None, 6)


def test_a_trace_of_too_many_tokens_says_how_much_of_it_fits(servetune):
    Path("t.csv").write_text("arrival_s,prompt_tokens,output_tokens\n" + "1,16000000,1\n" * 9)
    servetune("measure", "workload.path=t.csv").assert_refused("workload.requests", "at most 6")


def test_a_chat_goes_through_the_models_template(configs, checkpoints):
    Path("c.jsonl").write_text(CHAT_FILES["messages.jsonl"])
    model = ModelText(str(checkpoints("llama")))
    (conversation,) = build_conversations(configs("workload.path=c.jsonl")[0].workload, model, 0)
    expected = model.tokenizer.apply_chat_template([*CHAT, *LATER], add_generation_prompt=True)["input_ids"]
    assert (conversation.opening.prompt, conversation.opening.max_tokens) == (expected, 7)


@pytest.mark.thorough
def test_a_trace_is_served_at_its_times_and_lengths_and_its_best_config_replays_it(
    servetune, checkpoints, result
):
    Path("t.csv").write_text(AZURE + "2023-11-17 00:00:03,5,0\n")
    tuning = ["workload.rate=8", "search.trials=1", "out=tuned"]
    assert servetune("tune", f"model.path={checkpoints('llama')}", "workload.path=t.csv", *tuning).code == 0
    assert servetune("measure", "--config-dir", "tuned", "--config-name", "best", "out=run").code == 0
    outputs = [json.loads(line) for line in Path("run/outputs.jsonl").read_text().splitlines()]
    assert [(len(o["prompt_token_ids"]), len(o["output_token_ids"])) for o in outputs] == [
        (12, 3),
        (40, 9),
        (7, 5),
    ]
    assert result("run")["metrics"]["output_tok_s"] <= 17 / 0.25
    assert result("run")["notes"][0].startswith("1 rows are left out")
