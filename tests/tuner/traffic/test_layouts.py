"""Other tools' names and units, and tables as spreadsheets save them."""

import json
import shutil
from math import nan

import pytest

from servetune.runtime.base.errors import BadInput
from servetune.runtime.weights.text import ModelText
from servetune.tuner.traffic.files import read_traffic
from servetune.tuner.traffic.training import training_prompts
from tiny_models import edit_json
from traffic_files import FORMATS, byte_model, codes, save, text_of


def table(names, *rows):
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


def requests_in(file):
    prompts = read_traffic(file).prompts
    start = prompts[0].arrival_s
    return [
        (p.content, p.max_tokens, None if start is None else round(p.arrival_s - start, 6)) for p in prompts
    ]


CAPPED = [("a", 4, None), ("b", 3, None)]
IDS = [([100, 200], 4, None)]
TIMED = [("a", None, 0), ("b", None, 5)]
TRACE = [(12, 4, 0), (20, 3, 4.25), (9, 5, 10.5)]
MOONCAKES = "input_length output_length timestamp"
LAYOUTS = {
    "both caps": (table("prompt max_tokens max_completion_tokens", ("a", 9, 4), ("b", 3, None)), CAPPED),
    "caps that agree": (
        table("prompt max_tokens max_completion_tokens", ("a", 4, 4), ("b", None, 3)),
        CAPPED,
    ),
    "a length and a cap": (table("prompt max_tokens output_tokens", ("a", 9, 4), ("b", 3, None)), CAPPED),
    "GuideLLM": (table("prompt output_tokens_count", ("a", 4), ("b", 3)), CAPPED),
    "GuideLLM's other name": (table("text completion_tokens_count", ("a", 4), ("b", 3)), CAPPED),
    "transformers' cap": (table("prompt max_new_tokens", ("a", 4), ("b", 3)), CAPPED),
    "AIPerf": (table("text output_length", ("a", 4), ("b", 3)), CAPPED),
    "AIPerf's trace": (table("text_input output_length", ("a", 4), ("b", 3)), CAPPED),
    "input_ids": (table("input_ids output_tokens", ([100, 200], 4)), IDS),
    "an outputs file": (table("prompt_token_ids text max_tokens", ([100, 200], "answer", 4)), IDS),
    "times beside a body": (table("body arrival_s", ({"prompt": "a"}, 1), ({"prompt": "b"}, 6)), TIMED),
    "dates beside a body": (
        table("timestamp body", *((f"2026-01-01T00:00:0{s}Z", {"prompt": p}) for s, p in ("0a", "5b"))),
        TIMED,
    ),
    "a cap beside a body": (table("body max_tokens", ({"prompt": "a"}, 4), ({"prompt": "b"}, 3)), CAPPED),
    "Vidur": (table("num_prefill_tokens num_decode_tokens arrived_at", *TRACE), TRACE),
    "GuideLLM's trace": (table("prompt_tokens_count output_tokens_count relative_timestamp", *TRACE), TRACE),
    "seconds": (table(MOONCAKES, *TRACE), TRACE),
    "Unix seconds": (table(MOONCAKES, *((i, o, 1.7e9 + t) for i, o, t in TRACE)), TRACE),
    "milliseconds": (table(MOONCAKES, *((i, o, int(1e3 * t)) for i, o, t in TRACE)), TRACE),
    "Bailian": (table(f"{MOONCAKES} chat_id parent_chat_id", *((*row, 1, -1) for row in TRACE)), TRACE),
}


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_public_layout_is_read_without_a_warning(name, suffix, tmp_path):
    rows, expected = LAYOUTS[name]
    file = save(tmp_path, suffix, rows)
    assert (requests_in(file), codes(read_traffic(file).notices)) == (expected, [])


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
def test_a_prompt_may_be_a_list_of_ids(suffix, tmp_path):
    assert requests_in(save(tmp_path, suffix, [{"prompt": [100, 200], "max_tokens": 4}])) == IDS


def test_a_unit_that_the_times_do_not_show_is_refused_or_warned_of(tmp_path):
    with pytest.raises(BadInput, match=r"cannot be told.*arrival_s or arrival_ms"):
        read_traffic(save(tmp_path, "jsonl", table(MOONCAKES, (1, 1, 0), (1, 1, 60.5))))
    whole_and_close = read_traffic(save(tmp_path, "csv", table(MOONCAKES, (1, 1, 0), (1, 1, 4))))
    assert codes(whole_and_close.notices) == ["time_unit"]


@pytest.mark.parametrize(
    ("saved", "prompts"),
    [
        ('id,prompt\n1,"Fill in:\nprompt\nmax_tokens"\n2,b\n', ["Fill in:\nprompt\nmax_tokens", "b"]),
        ('prompt\n"Read:\nprompt,max_tokens\nx,1"\nb\n', ["Read:\nprompt,max_tokens\nx,1", "b"]),
        ('prompt\n"| a |\n| prompt | text |"\nb\n', ["| a |\n| prompt | text |", "b"]),
        ("prompt;max_tokens\nred, green;4\nb, c, d;4\n", ["red, green", "b, c, d"]),
        ("prompt\tmax_tokens\nred; green, blue\t4\nb\t4\n", ["red; green, blue", "b"]),
    ],
)
def test_a_prompts_own_lines_and_commas_are_not_taken_for_the_tables(saved, prompts, tmp_path):
    (tmp_path / "p.csv").write_text(saved)
    assert [content for content, _, _ in requests_in(tmp_path / "p.csv")] == prompts


@pytest.mark.parametrize("last", ["Total,41,12,14.75", "Average,14,4,4.9", "Summe,41,12,14.75"])
def test_a_row_of_totals_is_left_out_and_named(last, tmp_path):
    rows = "".join(f"r,{i},{o},{t}\n" for i, o, t in TRACE)
    (file := tmp_path / "t.csv").write_text(f"name,prompt_tokens,output_tokens,arrival_s\n{rows}{last}\n")
    notices = read_traffic(file).notices
    assert (requests_in(file), codes(notices)) == (TRACE, ["rows_left_out"])
    assert "line 5" in text_of(notices)


def test_training_names_what_it_does_not_use(tmp_path):
    file = save(tmp_path, "jsonl", [{"turns": ["a", "b"], "max_tokens": 4, "mood": "calm"}])
    prompts, notices = training_prompts(file, None, 8, byte_model(), uses_template=True)
    assert (len(prompts), codes(notices)) == (1, ["unused_field"] * 2)
    assert all(name in text_of(notices) for name in ("a second turn", "max_tokens", "mood"))


@pytest.mark.parametrize("of_the_config", [0, [0, 7], None])
def test_an_answer_ends_at_the_tokenizers_end_token_too(of_the_config, checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints("llama"), tmp_path / "model")
    edit_json(folder / "config.json", eos_token_id=None)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": of_the_config}))
    model = ModelText(str(folder))
    listed = of_the_config if isinstance(of_the_config, list) else [of_the_config]
    assert model.stop_tokens == {model.tokenizer.eos_token_id, *listed} - {None}


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
def test_nan_in_json_is_an_empty_cell(suffix, tmp_path):
    names = "messages prompt system max_completion_tokens max_tokens temperature unknown"
    file = save(
        tmp_path,
        suffix,
        table(names, (nan, "a", nan, 4.0, 4.0, nan, nan), (nan, "b", nan, nan, 3.0, nan, nan)),
    )
    assert (requests_in(file), read_traffic(file).notices) == (CAPPED, [])
