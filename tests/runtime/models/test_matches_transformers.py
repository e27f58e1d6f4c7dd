"""In float32, greedy tokens are those of transformers, however the engine batches them."""

import json
import shutil
from functools import cache
from importlib.resources import files

import pytest
from transformers import AutoModelForCausalLM

from servetune.runtime.models.source import ModelSource
from tiny_models import (
    ARCHITECTURES,
    MXFP8_FORMATS,
    SMOLLM2,
    convert_to_mxfp8,
    generate,
    load,
    make_engine,
    random_prompts,
    reference_model,
    transformers_greedy,
)

PROMPTS = random_prompts(7)
# Each way of serving, with the count that proves that it took place.
REGIMES = {
    "eager": ({}, lambda engine: not engine.counts.replays_by_size),
    "padded": ({"graph_sizes": (16,)}, lambda engine: engine.counts.replays_by_size[16]),
    "exact_or_eager": (
        {"graph_sizes": (1, 3), "padding": False, "max_batch": 4},
        lambda engine: 0 < engine.counts.replays_by_size.total() < engine.counts.decode_by_batch.total(),
    ),
    "chunked": ({"prefill_chunk": 7, "graph_sizes": (2, 4)}, lambda engine: engine.counts.prefill > 7),
    "preempted": ({"graph_sizes": (4,), "prefill_chunk": 16}, lambda engine: engine.scheduler.preemptions),
}


@cache
def expected_tokens(path):
    return transformers_greedy(reference_model(path), PROMPTS, 24)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.thorough("False", "eager", "minimax_m3_vl-")
def test_tiny_checkpoints(architecture, regime, overlap, checkpoints, device):
    path = checkpoints(architecture)
    settings, took_place = REGIMES[regime]
    engine = make_engine(load(path, device), pages=20 if regime == "preempted" else 200, **settings)
    engine.overlap = overlap
    assert generate(engine, PROMPTS, 24) == expected_tokens(path)
    assert took_place(engine)


@pytest.mark.parametrize("overlap", [False, True])
def test_stop_tokens_end_a_request_as_in_transformers(overlap, checkpoints, device):
    path, stop = checkpoints("llama"), list(range(0, 256, 12))
    expected = transformers_greedy(reference_model(path), PROMPTS, 24, stop)
    assert len({len(tokens) for tokens in expected}) > 3
    engine = make_engine(load(path, device), pages=20, max_batch=3, graph_sizes=(2, 4))
    engine.overlap = overlap
    assert generate(engine, PROMPTS, 24, frozenset(stop)) == expected


@pytest.mark.parametrize("producer", MXFP8_FORMATS)
@pytest.mark.parametrize("left_out", [("lm_head",), ("model.layers.0.self_attn.k_proj",)], ids=["head", "k"])
def test_mxfp8_checkpoints(producer, left_out, checkpoints, tmp_path, device):
    folder = shutil.copytree(checkpoints("qwen2"), tmp_path / "model")
    reference = AutoModelForCausalLM.from_pretrained(checkpoints("qwen2"))
    reference.load_state_dict(convert_to_mxfp8(folder, producer, left_out))
    expected = transformers_greedy(reference, PROMPTS[:3], 16)
    assert ModelSource(str(folder)).stored_as == "mxfp8"
    for quantized in (True, False):
        model = load(folder, device, quantized=quantized)
        assert model.gemms().total() == quantized * (12 if "lm_head" in left_out else 14)
        assert generate(make_engine(model), PROMPTS[:3], 16) == expected


def test_quantising_on_load_gives_the_mxfp8_checkpoints_model(checkpoints, tmp_path, device):
    plain = checkpoints("qwen3")
    convert_to_mxfp8(shutil.copytree(plain, tmp_path / "model"), "modelopt")
    stored, on_load = (load(path, device, quantized=True) for path in (tmp_path / "model", plain))
    tokens = generate(make_engine(on_load), PROMPTS, 24)
    assert tokens == generate(make_engine(stored), PROMPTS, 24)
    assert tokens != expected_tokens(plain)
    assert tokens != generate(make_engine(on_load, activations="mxfp8"), PROMPTS, 24)


@pytest.fixture(scope="module")
def smollm2():
    path = SMOLLM2
    source = ModelSource(path)
    lines = files("servetune.tuner.traffic").joinpath("data/gsm8k/test.jsonl").read_text().splitlines()[:3]
    chats = [[{"role": "user", "content": json.loads(line)["question"]}] for line in lines]
    prompts = [
        source.tokenizer.apply_chat_template(c, add_generation_prompt=True)["input_ids"] for c in chats
    ]
    return source, prompts, transformers_greedy(reference_model(path), prompts, 24, list(source.stop_tokens))


@pytest.mark.hub
@pytest.mark.thorough
def test_smollm2_under_padding_chunks_and_preemption(smollm2, device):
    source, prompts, expected = smollm2
    model = load(SMOLLM2, device)
    assert generate(make_engine(model, context=128), prompts, 24, source.stop_tokens) == expected
    pages = sum(-(-len(prompt) // 4) for prompt in prompts) + 4
    engine = make_engine(model, pages, context=128, prefill_chunk=48, graph_sizes=(4,))
    assert generate(engine, prompts, 24, source.stop_tokens) == expected
    assert engine.scheduler.preemptions
    assert engine.counts.replays_by_size[4]
