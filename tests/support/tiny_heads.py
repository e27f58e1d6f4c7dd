"""EAGLE3 heads for the tiny llama, and the computation written out plainly as a reference."""

import json
import random

import torch
from safetensors.torch import load_file

from servetune.runtime.drafts.eagle3 import Eagle3
from servetune.runtime.models.source import ModelSource
from servetune.runtime.training.distillation import Distillation, TrainingSettings
from servetune.runtime.weights.files import ModelFiles
from tiny_models import load, make_engine, random_prompts, serve

PROMPTS = [prompt for prompt in random_prompts(16, longest=30) if len(prompt) > 4][:10]
TOKENS = 32


def train_tiny_heads(target_folder, folder, kv_heads=(2, 6)):
    """A random target cannot be learnt, so the heads half memorise its answers."""
    target = load(target_folder, torch.device("cpu"))
    answers = serve(make_engine(target), PROMPTS, TOKENS)
    settings = TrainingSettings(kv_heads, 150, 3, 40, 1024, 1e-2, None, 0)
    distillation = Distillation(target, ModelSource(str(target_folder)).config, answers, settings)
    distillation.run(lambda _: None)
    for name, student in zip(("gqa", "mha"), distillation.students, strict=False):
        distillation.save(student, folder / name, folder / f"{name}-compact")
    return folder


def load_head(folder, target_folder, target, taps=None):
    return Eagle3(ModelFiles(str(folder), "draft.path"), target, ModelSource(str(target_folder)).config, taps)


def read_head(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    return json.loads((folder / "config.json").read_text()), tensors


def plain_drafts(config, tensors, features, embedding, tokens, length):
    """The drafts that follow `tokens`, from the target's `features` for all of them but the last.

    No cache, no paging and no code of ours: every draft step runs the whole sequence again.
    """

    def weight(name):
        return tensors[f"{name}.weight" if f"{name}.weight" in tensors else f"layers.0.{name}.weight"].float()

    def norm(x, name):
        return x * (x.square().mean(-1, keepdim=True) + config["rms_norm_eps"]).rsqrt() * weight(name)

    def heads(x, name):
        x = (x @ weight(f"self_attn.{name}_proj").T).view(len(x), -1, config["head_dim"]).transpose(0, 1)
        if name != "v":
            x = norm(x, f"self_attn.{name}_norm") if config["model_type"] == "qwen3" else x
            speed = config["rope_theta"] ** -torch.linspace(0, 1, config["head_dim"] // 2 + 1)[:-1]
            turned = torch.complex(*x.chunk(2, -1)) * torch.exp(
                1j * torch.arange(x.shape[1])[:, None] * speed
            )
            x = torch.cat([turned.real, turned.imag], -1)
        return x.repeat_interleave(config["num_attention_heads"] // len(x), 0)

    if config.get("fc_norm"):
        features = [norm(piece, f"fc_norm.{index}") for index, piece in enumerate(features)]
    joined = torch.cat(features, -1)
    carried = (norm(joined, "input_norm") if config.get("norm_before_fc") else joined) @ weight("fc").T
    following = list(tokens[1:])
    for _ in range(length):
        normed = norm(carried, "hidden_norm")
        x = torch.cat([norm(embedding[following], "input_layernorm"), normed], -1)
        q, k, v = (heads(x, name) for name in "qkv")
        attended = ((q[:, -1:] @ k.mT / config["head_dim"] ** 0.5).softmax(-1) @ v).flatten()
        y = (normed if config.get("norm_before_residual") else carried)[-1] + weight(
            "self_attn.o_proj"
        ) @ attended
        x = norm(y, "post_attention_layernorm")
        gated = torch.nn.functional.silu(weight("mlp.gate_proj") @ x) * (weight("mlp.up_proj") @ x)
        z = y + weight("mlp.down_proj") @ gated
        guess = int((weight("lm_head") @ norm(z, "norm")).argmax())
        following.append(guess + int(tensors["d2t"][guess]) if "d2t" in tensors else guess)
        carried = torch.cat([carried, (norm(z, "norm") if config.get("norm_output") else z)[None]])
    return following[-length:]


def leading_hits(drafts, tokens):
    return next((i for i, draft in enumerate(drafts) if draft != tokens[i]), len(drafts))


@torch.no_grad()
def plain_rounds(config, tensors, reference_model, prompt, continuation, rounds):
    """What is accepted from the position of each of `rounds`, with as many drafts as it had."""
    tokens = prompt + continuation
    states = reference_model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    embedding = reference_model.get_input_embeddings().weight
    for one in rounds:
        known = len(prompt) + one.position
        features = [states[layer][0, : known - 1] for layer in config["eagle_aux_hidden_state_layer_ids"]]
        drafts = plain_drafts(config, tensors, features, embedding, tokens[:known], one.drafted)
        yield leading_hits(drafts, tokens[known:])


@torch.no_grad()
def plain_accepted(config, tensors, reference_model, prompt, continuation, count, length):
    """What each round accepts on the way to `count` tokens. `continuation` runs `length` past that."""
    tokens = prompt + continuation
    states = reference_model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    embedding, known, accepted = reference_model.get_input_embeddings().weight, len(prompt) + 1, []
    layers = config["eagle_aux_hidden_state_layer_ids"]
    while known < len(prompt) + count:
        features = [states[layer][0, : known - 1] for layer in layers]
        drafts = plain_drafts(config, tensors, features, embedding, tokens[:known], length)
        accepted.append(leading_hits(drafts, tokens[known:]))
        known += 1 + accepted[-1]
    return accepted


def branching_prompts(engine, count):
    """They follow three answers that the heads have half memorised, and end or stray at every offset."""
    rng = random.Random(0)
    answered = serve(engine, sorted(PROMPTS, key=len)[:3], 14)
    prompts = []
    for _ in range(count):
        stem = rng.choice(answered)
        kept = stem.prompt + stem.output[: rng.randint(0, 14)]
        prompts.append([*kept, rng.randrange(256)] if rng.random() < 0.3 else kept)
    return prompts


def plain_lookup(tokens, length, shortest=2, longest=8):
    """N-gram drafts, as a loop over lists."""
    for size in range(longest, shortest - 1, -1):
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - size : end] == tokens[-size:]:
                grown = list(tokens)
                for offset in range(length):
                    grown.append(grown[end + offset])
                return grown[len(tokens) :]
    return []
