from importlib.resources import files
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from servetune.runtime.models.source import ModelSource
from servetune.tuner.traffic.bundled import gsm8k_prompts, gsm8k_training_prompts, mt_bench_prompts
from tiny_heads import load_head, plain_accepted, read_head
from tiny_models import SMOLLM2, make_engine, serve, transformers_greedy

HEADS = Path(str(files("servetune.runtime.drafts"))) / "heads"


@pytest.mark.parametrize(("name", "kv_heads"), [("mha", 9), ("gqa", 3)])
def test_geometry_and_size(name, kv_heads):
    assert read_head(HEADS / name)[0]["num_key_value_heads"] == kv_heads
    assert sum(file.stat().st_size for file in (HEADS / name).iterdir()) < 7_000_000


def test_no_test_prompt_is_trained_on():
    training = {prompt.content for prompt in gsm8k_training_prompts()}
    assert len(training) == 7473
    assert training.isdisjoint(prompt.content for prompt in gsm8k_prompts() + mt_bench_prompts())


@pytest.mark.hub
@pytest.mark.thorough
def test_they_accept_what_the_plain_computation_accepts(device):
    source, reference = (
        ModelSource(SMOLLM2),
        AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32),
    )
    chats = [[{"role": "user", "content": prompt.content}] for prompt in gsm8k_prompts()[:2]]
    prompts = source.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    continuations, target = (
        transformers_greedy(reference, prompts, 27),
        source.load(source.placement(torch.float32, device, "none")),
    )
    for name in ("mha", "gqa"):
        config, tensors = read_head(HEADS / name)
        tensors |= {
            key: value * tensors[f"{key}_scale"]
            for key, value in tensors.items()
            if f"{key}_scale" in tensors
        }
        tensors["lm_head.weight"] = reference.lm_head.weight[
            tensors["d2t"] + torch.arange(len(tensors["d2t"]))
        ]
        head = load_head(HEADS / name, SMOLLM2, target)
        engine = make_engine(target, drafter=head, context=128, graph_sizes=(4,), unified=name == "gqa")
        for request, tokens in zip(serve(engine, prompts, 24), continuations, strict=True):
            accepted = [one.accepted for one in request.rounds]
            assert request.output == tokens[:24]
            assert accepted == plain_accepted(config, tensors, reference, request.prompt, tokens, 24, 3)
            assert sum(accepted) > len(accepted)
