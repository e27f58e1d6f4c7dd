"""From tokens to text, against the tokenizers library, and what is found in text that comes in pieces."""

import json
import random
from itertools import pairwise

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from servetune.runtime.server.stops import StopStrings
from servetune.runtime.server.tool_calls import BareCalls, TaggedCalls, ToolCall
from servetune.runtime.server.vocabulary import Vocabulary, new_text_decoder
from tiny_models import SMOLLM2, byte_tokenizer


def sentencepiece_tokenizer():
    """Built as Llama 2's is."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "é", "▁a", "▁ab"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁a", "b")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    tokenizer.decoder = decoders.Sequence(list(steps))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")


def smollm2_tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM2)


BYTE_LEVEL = [byte_tokenizer, pytest.param(smollm2_tokenizer, marks=pytest.mark.hub)]


def pieces_of(tokens, vocabulary):
    decoder = new_text_decoder("replace")
    return [*(decoder.decode(vocabulary[token]) for token in tokens), decoder.decode(b"", final=True)]


def cut(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(0, len(text))))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


@pytest.mark.parametrize("make", BYTE_LEVEL)
def test_any_tokens_give_the_librarys_text(make):
    tokenizer, rng = make(), random.Random(0)
    vocabulary, backend = Vocabulary(tokenizer), tokenizer.backend_tokenizer
    every = list(range(len(tokenizer) + 3))
    partial = [token for token in every if "\ufffd" in backend.decode([token])]
    for tokens in (every, *(rng.choices(partial + every[:100], k=12) for _ in range(2000))):
        assert "".join(pieces_of(tokens, vocabulary)) == backend.decode(tokens, skip_special_tokens=False)


@pytest.mark.parametrize("make", [*BYTE_LEVEL, sentencepiece_tokenizer])
def test_no_character_is_cut_and_the_space_before_a_word_is_kept(make):
    tokenizer, text = make(), "ab a é 漢字 🦜🧑‍🚀\n b"
    pieces = pieces_of(tokenizer(text)["input_ids"], Vocabulary(tokenizer))
    assert "".join(pieces) == (f" {text}" if make is sentencepiece_tokenizer else text)


def test_a_token_that_is_no_whole_character_is_named_by_its_bytes():
    tokenizer = byte_tokenizer()
    names = map(Vocabulary(tokenizer).name, [*tokenizer("aé")["input_ids"], 256, 259])
    assert list(names) == ["a", r"bytes:\xc3", r"bytes:\xa9", "<end>", "token_id:259"]


@pytest.mark.parametrize("keeps_stop", [False, True])
def test_text_ends_at_the_first_stop_string_however_it_is_cut(keeps_stop):
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices("abc", k=rng.randint(0, 12)))
        stops = ["".join(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 3))]
        end = next((n for n in range(len(text) + 1) if text[:n].endswith(tuple(stops))), None)
        longest = max((len(stop) for stop in stops if text[:end].endswith(stop)), default=0)
        expected = text if end is None else text[: end if keeps_stop else end - longest]
        finder, pieces, passed = StopStrings(stops, keeps_stop), cut(text, rng), ""
        for number, piece in enumerate(pieces, 1):
            passed += "" if finder.has_stopped else finder.passed(piece, is_last=number == len(pieces))
        assert (passed, finder.has_stopped) == (expected, end is not None)


def test_only_what_may_start_a_stop_string_is_held_back():
    finder = StopStrings(["\nUser:"], keeps_stop=False)
    assert [finder.passed(piece) for piece in ("Hi", "!\nUs", "ually")] == ["Hi", "!", "\nUsually"]


def tagged(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def bare(name, arguments):
    return json.dumps({"name": name, "parameters": arguments})


CITY, TAG = {"city": "Zürich"}, {"text": 'a "</tool_call>" \\'}
THOUGHT = f"<think>\nMaybe {tagged('f', {})}\n</think>"
NO_CALL = None  # all of the text is content


@pytest.mark.parametrize(
    ("parser", "text", "content", "calls"),
    [
        (TaggedCalls, tagged("f", CITY), "", [("f", CITY)]),
        (TaggedCalls, f"Look:\n\n{tagged('f', {})}\n{tagged('g', TAG)}\n", "Look:", [("f", {}), ("g", TAG)]),
        (TaggedCalls, tagged("f", json.dumps(CITY)), "", [("f", CITY)]),
        (TaggedCalls, tagged("f", CITY).removesuffix("</tool_call>"), "", [("f", CITY)]),
        (TaggedCalls, f"{THOUGHT}\n\n{tagged('g', {})}", THOUGHT, [("g", {})]),
        (TaggedCalls, f"<tool_call>{{</tool_call>{tagged('f', {})}", "<tool_call>{</tool_call>", [("f", {})]),
        (TaggedCalls, "a < b <tool \n", NO_CALL, []),
        (TaggedCalls, 'Cut: <tool_call>\n{"name": "f", "argu', NO_CALL, []),
        (TaggedCalls, tagged("f", [1]), NO_CALL, []),
        (TaggedCalls, tagged("f", {"x": float("nan")}), NO_CALL, []),
        (TaggedCalls, tagged("f", {"x": "\ud800"}), NO_CALL, []),
        (TaggedCalls, "<tool_call>" + "[" * 2000, NO_CALL, []),
        (BareCalls, bare("f", CITY), "", [("f", CITY)]),
        (BareCalls, f"<|python_tag|>{bare('f', {})}; {bare('g', TAG)}\n", "", [("f", {}), ("g", TAG)]),
        (BareCalls, '{"type": "function", "name": "f", "arguments": {}}', "", [("f", {})]),
        (BareCalls, "<|python_tag|>print(1)", "print(1)", []),
        (BareCalls, '{"name": "Ada", "age": 36}', NO_CALL, []),
        (BareCalls, f" Write {bare('f', {})}", NO_CALL, []),
        (BareCalls, f"{bare('f', {})} is how", NO_CALL, []),
        (BareCalls, '{"name": "f", "param', NO_CALL, []),
    ],
    ids=lambda value: repr(value)[:40] if isinstance(value, str) else "",
)
def test_tool_calls_are_the_same_however_the_text_is_cut(parser, text, content, calls):
    rng = random.Random(0)
    expected = [ToolCall(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]
    for pieces in ([text], list(text), *(cut(text, rng) for _ in range(20))):
        parsing = parser({"f", "g"})
        found = [parsing.split(piece, number == len(pieces)) for number, piece in enumerate(pieces, 1)]
        assert "".join(said for said, _ in found) == (text if content is NO_CALL else content)
        assert [call for _, new in found for call in new] == expected


@pytest.mark.parametrize("parser", [TaggedCalls, BareCalls])
def test_plain_text_is_not_held_back_for_a_tool_call(parser):
    assert parser({"f"}).split("It is sunny", is_last=False) == ("It is sunny", [])
