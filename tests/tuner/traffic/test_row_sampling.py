"""A row's own sampling settings."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from servetune.runtime.base.errors import BadInput
from servetune.runtime.scheduling.request import Sampling
from servetune.tuner.traffic.workloads import prompts_digest
from servetune.tuner.worker.clients import unapplied_settings
from servetune.tuner.worker.stop_strings import length_at_a_stop
from traffic_files import FORMATS, built, byte_model, codes, save, text_of

SAMPLED = {"temperature": 0.8, "top_p": 0.9, "top_k": 5, "min_p": 0.1}
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": -0.5, "frequency_penalty": 2}
ENDS = {"stop": ["\n", "END"], "stop_token_ids": [9], "ignore_eos": True}
SEED = 2**62 + 1  # no float holds it


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_row_has_its_own_settings_and_otherwise_the_runs(suffix, configs):
    rows = [
        {"prompt": "a", **SAMPLED, **PENALTIES, **ENDS, "seed": SEED},
        {"prompt": "b", "temperature": 0.0, "n": 1, "top_k": -1},
        {"prompt": "c", "extra_body": {"top_k": 7}},
        {"prompt": "d"},
    ]
    model = replace(byte_model(), stop_tokens=frozenset({3}))
    conversations, notices = built(configs, rows, "workload.temperature=0.5", suffix=suffix, model=model)
    requests = [conversation.opening for conversation in conversations]
    assert [request.sampling for request in requests] == [
        *(Sampling(**SAMPLED, **PENALTIES), Sampling()),
        *(Sampling(0.5, top_k=7), Sampling(0.5)),
    ]
    assert [request.stop_tokens for request in requests] == [{9}, {3}, {3}, {3}]
    assert (requests[0].seed, conversations[0].turns[0].settings["stop"]) == (SEED, ENDS["stop"])
    assert codes(notices) == unapplied_settings(conversations, has_tokenizer=True) == []


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *[("temperature", -1), ("temperature", "warm"), ("temperature", True), ("top_p", 0), ("top_p", 1.5)],
        *[("top_k", 2.5), ("min_p", 2), ("repetition_penalty", 0), ("presence_penalty", 3), ("seed", 2**63)],
        *[("stop", [1]), ("stop", "['END']"), ("ignore_eos", "perhaps"), ("stop_token_ids", ["a"])],
    ],
)
def test_a_bad_setting_is_refused_with_its_line(name, cell, configs):
    with pytest.raises(BadInput, match=f"line 2: {name} "):
        built(configs, [{"prompt": "a"}, {"prompt": "b", name: cell}])


@pytest.mark.parametrize(
    ("row", "overrides", "code", "named"),
    [
        ({"n": 2}, [], "row_sampling", "'n'"),
        ({"min_tokens": 3}, [], "row_sampling", "'min_tokens'"),
        ({"top_k": 3}, [], "row_sampling", "no temperature"),
        ({"temperature": 1, "extra_body": {"temperature": 2}}, [], "unused_field", "'temperature'"),
        ({"temperature": 1}, ["workload.temperature=0.5"], "no_effect", "workload.temperature"),
    ],
)
def test_what_has_no_effect_is_named(row, overrides, code, named, configs):
    conversations, notices = built(configs, [{"prompt": "a", **row}], *overrides)
    warnings = [each for each in notices + unapplied_settings(conversations, True) if codes([each])]
    assert (codes(warnings), named in text_of(warnings)) == ([code], True)


def test_only_settings_that_change_a_request_change_the_digest(configs):
    def digest(row, *overrides):
        return prompts_digest(built(configs, [{"prompt": "a", **row}], *overrides)[0])

    plain, warm = digest({}), {"temperature": 1}
    assert digest({"temperature": 0, "top_p": 0.5, "seed": 3, "n": 2}) == plain
    assert digest(warm | ENDS, "workload.row_sampling=false") == plain
    assert len({plain, digest(warm), digest(warm, "seed=1"), digest(warm | {"seed": 1}), digest(ENDS)}) == 5
    assert digest(warm | {"seed": 1}) == digest(warm | {"seed": 1}, "seed=1")


@pytest.mark.parametrize("name", ["vllm", "sglang", "trtllm", "openai"])
def test_a_server_is_sent_each_rows_settings(name, ask, engine, result):
    own = {**SAMPLED, **PENALTIES, **ENDS, "seed": SEED, "logit_bias": {"5": -1}}
    rows = [{"prompt_token_ids": [1], **own, "min_tokens": 99}, {"prompt_token_ids": [2], "n": 2}]
    server = engine(engine=name.replace("openai", "vllm"), drafts=0)
    file = save(Path(), "jsonl", rows)
    ask(
        "measure",
        f"backend={name}",
        f"backend.url={server.url}",
        f"workload.path={file}",
        "workload.max_tokens=3",
    )
    first, second = sorted(server.bodies, key=lambda body: body["prompt"])
    assert first.items() >= (own | {"min_tokens": 3}).items()
    assert (second["temperature"], second.keys() & {*PENALTIES, "top_k", "stop", "seed", "n"}) == (0, set())
    (warning,) = result("run")["warnings"]
    assert (warning["code"], "'n'" in warning["text"]) == ("row_sampling", True)


def test_a_stop_string_is_found_across_tokens_and_within_a_step():
    tokenizer = byte_model().tokenizer
    output = tokenizer("one é. two", add_special_tokens=False)["input_ids"]
    found = [length_at_a_stop(output, 5, stops, tokenizer.batch_decode) for stops in (["o", " é."], ["ne"])]
    assert found == [len("one é.".encode()), None]


@pytest.mark.thorough
def test_our_runtime_serves_each_row_in_its_own_way(servetune, checkpoints, result):
    def served(out, *rows):
        file = save(Path(), "jsonl", [{"prompt": "Name a river.", "ignore_eos": True, **row} for row in rows])
        model = f"model.path={checkpoints('llama')}", "probes.logit_requests=8"
        outcome = servetune(
            "measure", *model, f"workload.path={file}", "workload.max_tokens=24", f"out={out}"
        )
        assert (outcome.code, result(out)["warnings"]) == (0, []), outcome.stderr
        assert result(out)["metrics"]["logit_agreement"] == 1  # sampled tokens must not count as top choices
        return [json.loads(line) for line in Path(out, "outputs.jsonl").read_text().splitlines()]

    warm = {"temperature": 1.5, "seed": 1}
    rows = {}, warm, warm | {"seed": 2}, warm, warm | {"top_k": 1}, {"frequency_penalty": 2}
    answers = served("all", *rows)
    greedy, sampled, reseeded, again, top_1, penalised = (row["output_token_ids"] for row in answers)
    assert (again, top_1) == (sampled, greedy)
    assert len({tuple(each) for each in (greedy, sampled, reseeded, penalised)}) == 4

    text = answers[1]["text"]
    stop = next(character for character in text[2:-2] if character.isascii() and character.isprintable())
    by_text, by_id = served("stopped", warm | {"stop": [stop]}, warm | {"stop_token_ids": [sampled[3]]})
    assert by_text["text"] == text[: text.index(stop) + 1]
    assert by_id["output_token_ids"] == sampled[: sampled.index(sampled[3]) + 1]
