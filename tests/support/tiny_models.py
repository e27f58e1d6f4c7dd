"""Tiny random checkpoints, saved by transformers, and helpers to serve them."""

import copy
import json
import os
import random
from functools import cache

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from servetune.kernels.formats import mxfp8
from servetune.kernels.gemm.routes import route_gemms
from servetune.runtime.engine.loop import Engine
from servetune.runtime.engine.spec import EngineSettings
from servetune.runtime.kv.cache import KVCache, KVLayout
from servetune.runtime.models.source import FAMILIES, ModelSource
from servetune.runtime.scheduling.request import Request

SMOLLM2 = os.environ.get("SERVETUNE_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
VOCAB = 260
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": 256,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_MOE_SIZES = {"vocab_size": 261, "num_attention_heads": 8, "head_dim": 32, "num_experts_per_tok": 2}
# Blocks of 4 and 3 of them kept, so the indexer drops some from 13 tokens on.
_M3 = _MOE_SIZES | {
    "num_local_experts": 8,
    "dense_intermediate_size": 256,
    "shared_intermediate_size": 128,
    "moe_layer_freq": [0, 1, 1],
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
    "sparse_attention_config": {
        **{"sparse_num_index_heads": 2, "sparse_index_dim": 16, "sparse_attention_freq": [0, 1, 1]},
        **{"sparse_block_size": 4, "sparse_topk_blocks": 3, "sparse_local_block": 1},
    },
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
# Every registered model type is tested as it comes, and these add what a plain config leaves out.
ARCHITECTURES = {model_type: {"model_type": model_type} for model_type in FAMILIES} | {
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "qwen3_moe": _MOE_SIZES
    | {"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 64, "mlp_only_layers": [1]},
    "minimax_m3_vl_text": {"model_type": "minimax_m3_vl_text", **_M3},
    "llama3_rope_sharded": {"model_type": "llama", "rope_parameters": _LLAMA3_ROPE},
    "llama_biased_tied": {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "num_key_value_heads": 6,
    },
}
REPETITIVE = "repetitive"  # a llama with six likely tokens, whose n-grams recur
MXFP8_FORMATS = ("minimax", "modelopt", "modelopt_side_file", "compressed_tensors")


def save_tiny_checkpoint(name, folder, **sizes):
    torch.manual_seed(0)
    values = _SIZES | ARCHITECTURES["llama" if name == REPETITIVE else name] | sizes
    if name == "minimax_m3_vl":
        values = {
            "model_type": name,
            "text_config": _SIZES | _M3,
            "vision_config": _VISION,
            "projector_hidden_size": 16,
        }
    model = _auto_model(name).from_config(AutoConfig.for_model(**copy.deepcopy(values)))
    with torch.no_grad():  # stock initialisation leaves norms at one and biases at zero, which hides faults
        for tensor_name, tensor in model.state_dict().items():
            tensor.normal_(float("norm" in tensor_name and "minimax" not in name), 0.2)
        if name == REPETITIVE:
            model.lm_head.weight[3:6] = -model.lm_head.weight[:3]
            model.lm_head.weight[6:] = 0
    model.save_pretrained(folder, max_shard_size="200KB" if "sharded" in name else "1GB")
    byte_tokenizer().save_pretrained(folder)
    return folder


def _auto_model(model_type):
    return AutoModelForImageTextToText if model_type == "minimax_m3_vl" else AutoModelForCausalLM


@cache
def reference_model(path):
    return _auto_model(AutoConfig.from_pretrained(path).model_type).from_pretrained(path, dtype=torch.float32)


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = (
        "{% for m in messages %}[{{ m.content }}]{% endfor %}{% if add_generation_prompt %}>{% endif %}"
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=template)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def convert_to_mxfp8(folder, producer, left_out=("lm_head",)):
    """Rewrites a checkpoint as `producer` stores MXFP8, and returns the values that it now holds."""
    tensors = load_file(folder / "model.safetensors")
    values = {name: tensor.clone() for name, tensor in tensors.items()}
    for name in [n for n in tensors if n.endswith(("proj.weight", "lm_head.weight"))]:
        if name.removesuffix(".weight") not in left_out:
            matrix = mxfp8.quantize(tensors[name])
            tensors[name] = matrix.elements
            tensors[name + ("_scale_inv" if producer == "minimax" else "_scale")] = matrix.scales
            values[name] = matrix.elements.float() * torch.exp2(matrix.scales - 127.0).repeat_interleave(
                32, 1
            )
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    modelopt = {"quant_algo": "MXFP8", "exclude_modules": left_out, "kv_cache_quant_algo": None}
    scheme = {
        "num_bits": 8,
        "type": "float",
        "strategy": "group",
        "group_size": 32,
        "scale_dtype": "torch.uint8",
    }
    declared = {
        "minimax": {"quant_method": "mxfp8", "ignored_layers": left_out, "weight_block_size": [1, 32]},
        "modelopt": {"quant_method": "modelopt", **modelopt},
        "compressed_tensors": {
            "quant_method": "compressed-tensors",
            "format": "mxfp8-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": scheme}},
            "ignore": left_out,
        },
    }
    if producer == "modelopt_side_file":
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": modelopt}))
    else:
        edit_json(folder / "config.json", quantization_config=declared[producer])
    return values


def random_prompts(count, longest=40, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(256), k=rng.randint(1, longest)) for _ in range(count)]


def load(path, device, dtype=torch.float32, quantized=False, random_seed=None):
    """`quantized` is a format's name, or true for MXFP8."""
    source = ModelSource(str(path), random_weights=random_seed is not None)
    quantization = {True: "mxfp8", False: "none"}.get(quantized, quantized)
    return source.load(source.placement(dtype, device, quantization), random_seed or 0)


def outline(path, quantization="mxfp8"):
    source = ModelSource(path, random_weights=True)
    return source.outline(source.placement(torch.bfloat16, torch.device("meta"), quantization))


def make_engine(
    model,
    pages=200,
    page_size=4,
    backend="auto",
    activations="bf16",
    tiles=None,
    drafter=None,
    unified=False,
    kv_dtype=None,
    engine_type=Engine,
    **settings,
):
    defaults = {"context": 80, "max_batch": 8, "prefill_chunk": 256, "graph_sizes": (), "padding": True}
    defaults["draft_length"] = 3 if drafter else 0
    geometries = {**model.kv_groups, **(drafter.kv_groups if drafter else {})}
    kv = KVCache(
        KVLayout(geometries, page_size, kv_dtype or model.dtype, unified, model.ranks), pages, model.device
    )
    gemms = route_gemms(backend, activations, tiles or {}, model.dtype, model.device)
    return engine_type(model, kv, gemms, EngineSettings(**defaults | settings), drafter)


def generate(engine, prompts, max_tokens, stop_tokens=frozenset(), **fields):
    return [request.output for request in serve(engine, prompts, max_tokens, stop_tokens, **fields)]


def serve(engine, prompts, max_tokens, stop_tokens=frozenset(), **fields):
    return run_to_the_end(
        engine,
        [Request(prompt, max_tokens, stop_tokens, seed, **fields) for seed, prompt in enumerate(prompts)],
    )


def run_to_the_end(engine, requests):
    for request in requests:
        engine.submit(request)
    while not engine.idle:
        engine.step()
    return requests


def transformers_greedy(model, prompts, max_tokens, stop_tokens=None):
    options = {
        "max_new_tokens": max_tokens,
        "do_sample": False,
        "eos_token_id": stop_tokens,
        "pad_token_id": 0,
    }
    rows = (torch.tensor([prompt]) for prompt in prompts)
    return [
        model.generate(row, attention_mask=torch.ones_like(row), **options)[0, row.shape[1] :].tolist()
        for row in rows
    ]
