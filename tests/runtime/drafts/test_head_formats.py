"""Each public format of an EAGLE3 head gives the drafts of the plain computation."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from servetune.runtime.base.errors import BadInput
from servetune.runtime.scheduling.request import Request
from servetune.runtime.training.trainable_head import TrainableHead
from tiny_heads import PROMPTS, TOKENS, load_head, plain_drafts, read_head
from tiny_models import load, make_engine, serve

CPU = torch.device("cpu")
TAPS = "eagle_aux_hidden_state_layer_ids"


def write_head(folder, config, tensors, pickled=False):
    (folder / "config.json").write_text(json.dumps(config))
    if pickled:
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors")


def without(mapping, *starts):
    return {key: value for key, value in mapping.items() if not key.startswith(starts)}


def in_format(name, config, tensors):
    """What the head means, as `plain_drafts` reads it, then how this format stores that."""
    config, tensors = without(config, "fc_norm", "norm_output", "eagle_config"), without(tensors, "fc_norm")
    midlayer = {key.replace("layers.0.", "midlayer."): value for key, value in tensors.items()}
    if name == "safeailab":  # default taps and RoPE, and a mask that serving does not need
        stored = without(config, TAPS, "rope_theta") | {"architectures": ["LlamaForCausalLM"]}
        return (
            config | {TAPS: [2, 1, 0], "rope_theta": 1e4},
            tensors,
            stored,
            midlayer | {"t2d": torch.ones(260)},
        )
    if name == "specforge":
        return (
            config | {TAPS: [1, 2, 2]},
            tensors,
            without(config, TAPS) | {"eagle_config": {TAPS: [0, 1, 1]}},
            midlayer,
        )
    if name == "speculators":
        tensors["embed_tokens.weight"] = torch.randn(260, 96)
        tensors["input_norm.weight"] = torch.randn(3 * 96)
        top = {"draft_vocab_size": 150, TAPS: [0, 2, 1], "norm_before_fc": True}
        layer = without(config, "draft_vocab_size", TAPS)
        stored = top | {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
        return config | top | {"norm_before_residual": True}, tensors, stored, tensors
    if name == "modelopt":  # the whole vocabulary, through the target's own head
        tensors = without(tensors, "d2t", "lm_head")
        nested = {TAPS: [0, 0, 1], "use_aux_hidden_state": True, "use_last_layernorm": True}
        return (
            config | {TAPS: [1, 1, 2]},
            tensors,
            without(config, TAPS, "draft_") | {"eagle_config": nested},
            tensors,
        )
    tensors |= {f"layers.0.self_attn.{kind}_norm.weight": torch.randn(16) for kind in "qk"}
    config |= {"model_type": "qwen3", "norm_output": True}
    return config, tensors, config, tensors


@pytest.mark.parametrize("name", ["safeailab", "specforge", "speculators", "modelopt", "qwen3"])
def test_public_formats(name, checkpoints, heads, tmp_path):
    torch.manual_seed(0)
    meant_config, meant, config, tensors = in_format(name, *read_head(heads / "gqa"))
    write_head(tmp_path, config, tensors, pickled=name == "safeailab")
    reference, target = (
        AutoModelForCausalLM.from_pretrained(checkpoints("llama")),
        load(checkpoints("llama"), CPU),
    )
    meant = {"lm_head.weight": reference.lm_head.weight.detach()} | meant
    embedding = meant.get("embed_tokens.weight", target.embedding.rows)
    engine = make_engine(target, drafter=load_head(tmp_path, checkpoints("llama"), target), draft_length=5)
    for prompt in PROMPTS[:4]:
        engine.submit(request := Request(prompt, 1))
        engine.step()
        drafts = engine.table.tokens[engine.scheduler.slot_of(request), len(prompt) + 1 :][:5].tolist()
        with torch.no_grad():
            states = reference(torch.tensor([prompt]), output_hidden_states=True).hidden_states
        features = [states[layer][0] for layer in meant_config[TAPS]]
        assert drafts == plain_drafts(meant_config, meant, features, embedding, prompt + request.output, 5)


@pytest.mark.parametrize(
    ("changes", "dropped", "message"),
    [
        ({"hidden_size": 192}, (), "hidden size of 192, and the target's is 96"),
        ({"vocab_size": 32000}, (), "vocabulary of 32000, and the target's is 260"),
        ({TAPS: [2, 15, 27]}, (), r"layers \[2, 15, 27\] .* the target has 3"),
        ({"num_hidden_layers": 30}, (), "not an EAGLE3 head"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, (), "turns off use_aux_hidden_state"),
        ({"num_key_value_heads": 6}, (), r"k_proj.weight as .* \[32, 192\], but .* \[96, 192\]"),
        ({"fc_norm": False}, (), "holds fc_norm.0.weight"),
        ({"servetune_compact_format": 2}, (), "newer format"),
        ({}, ("layers.0.hidden_norm",), "lacks the tensor layers.0.hidden_norm.weight"),
        ({}, ("d2t",), "lacks the tensor d2t"),
        ({}, ("lm_head",), "lacks the tensor lm_head.weight"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(changes, dropped, message, checkpoints, heads, tmp_path):
    config, tensors = read_head(heads / "gqa")
    write_head(tmp_path, config | changes, without(tensors, *dropped))
    with pytest.raises(BadInput, match=f"draft.path: .*{message}"):
        load_head(tmp_path, checkpoints("llama"), load(checkpoints("llama"), CPU))


def test_a_compact_head_drafts_almost_as_well_and_exports_in_full(checkpoints, heads, tmp_path):
    target = load(checkpoints("llama"), CPU)

    def accepted(folder):
        requests = serve(
            make_engine(target, drafter=load_head(folder, checkpoints("llama"), target)), PROMPTS, TOKENS
        )
        return sum(one.accepted for request in requests for one in request.rounds)

    load_head(heads / "mha-compact", checkpoints("llama"), target).export(tmp_path)
    (config, full), (exported_config, exported) = read_head(heads / "mha"), read_head(tmp_path)
    assert exported_config == config
    torch.testing.assert_close(exported, full, rtol=0.01, atol=0.01)
    assert accepted(heads / "mha-compact") == pytest.approx(accepted(heads / "mha"), rel=0.1)


def test_training_unrolls_what_serving_computes(checkpoints, heads):
    config, tensors = read_head(heads / "gqa")
    head = TrainableHead(config)
    head.load_state_dict(
        {k.removeprefix("layers.0."): v for k, v in without(tensors, "d2t", "lm_head").items()}
    )
    torch.manual_seed(0)
    features, embedding, tokens = list(torch.randn(3, 12, 96)), torch.randn(260, 96), list(range(20, 29))
    drafts = plain_drafts(config, tensors, [piece[:8] for piece in features], embedding, tokens, 3)
    outputs = head([piece[None] for piece in features], embedding[tokens + drafts][None], 3)
    guesses = [int((tensors["lm_head.weight"].float() @ output[0, 7]).argmax()) for output in outputs]
    assert [guess + int(tensors["d2t"][guess]) for guess in guesses] == drafts
