"""FP8 checkpoints, each written and read back by the library that defines its format."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

from tiny_models import edit_json

CALIBRATION = torch.randint(256, (2, 24), generator=torch.Generator().manual_seed(0))


def _layers(tensors):
    return [
        name.removesuffix(".weight")
        for name, tensor in tensors.items()
        if tensor.dtype == torch.float8_e4m3fn
    ]


def in_blocks(source, folder, scale_format="float"):
    """Qwen's and DeepSeek's format. This and the others return each quantised layer's values."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(modules_to_not_convert=["lm_head"], scale_fmt=scale_format)
    quantizer = SimpleNamespace(quantization_config=config)
    tensors = load_file(shutil.copytree(source, folder) / "model.safetensors")
    tensors |= Fp8Quantize(quantizer).convert({n: t for n, t in tensors.items() if n.endswith("proj.weight")})
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=json.loads(config.to_json_string(use_diff=False)))
    decode = Fp8Dequantize(quantizer)._dequantize_one
    return {
        name: decode(tensors[f"{name}.weight"], tensors[f"{name}.weight_scale_inv"], torch.float32)
        for name in _layers(tensors)
    }


def by_compressed_tensors(source, folder, preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationConfig,
        apply_quantization_config,
        preset_name_to_scheme,
    )
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    scheme = preset_name_to_scheme(preset, ["Linear"])
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for name, parameter in model.named_parameters():  # in place of a calibration; the weights stay below 1.5
        if name.endswith("_scale"):
            parameter.data.uniform_(*((0.004, 0.008) if name.endswith("weight_scale") else (0.2, 0.4)))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    tensors = load_file(folder / "model.safetensors")
    return {
        name: dequantize(tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"], args=scheme.weights)
        for name in _layers(tensors)
    }


def by_modelopt(source, folder):
    """With scales for the KV cache. ModelOpt patches transformers, so it gets a process of its own."""
    subprocess.run([sys.executable, __file__, source, folder], check=True)
    return torch.load(folder / "values.pt")


def _by_modelopt_here(source, folder):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    recipe = mtq.utils.update_quant_cfg_with_kv_cache_quant(mtq.FP8_DEFAULT_CFG, mtq.FP8_KV_CFG["quant_cfg"])
    export_hf_checkpoint(mtq.quantize(model, recipe, lambda model: model(CALIBRATION)), export_dir=folder)
    tensors = load_file(folder / "model.safetensors")
    return {
        name: from_quantized_weight(
            tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"], "fp8", torch.float32
        )
        for name in _layers(tensors)
    }


if __name__ == "__main__":
    source, folder = map(Path, sys.argv[1:])
    torch.save(_by_modelopt_here(source, folder), folder / "values.pt")
