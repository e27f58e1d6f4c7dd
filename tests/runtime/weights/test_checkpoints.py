"""What is refused at load, and what needs no download."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from servetune.runtime.base.errors import BadInput
from servetune.runtime.models.source import ModelSource
from servetune.runtime.weights import files
from tiny_models import convert_to_mxfp8, edit_json, generate, load, make_engine, outline

CPU = torch.device("cpu")


@pytest.fixture
def folder(checkpoints, tmp_path):
    return shutil.copytree(checkpoints("qwen2"), tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mixtral"}, "model_type 'mixtral'"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}, "RoPE of type 'yarn'"),
        (
            {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0, "layer_types": None},
            "sliding",
        ),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised as 'gptq'"),
        (
            {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}},
            "quantised as 'nvfp4_awq'",
        ),
        ({"quantization_config": "mxfp8"}, "quantisation settings of .* are not valid"),
        (
            {"quantization_config": {"quantized_layers": ["lm_head"]}},
            "quantisation settings of .* are not valid",
        ),
        ({"hidden_size": "wide"}, "config.json that is not valid"),
        (
            {"intermediate_size": 64},
            r"gate_proj.weight as .* \[128, 96\], but config.json calls for .* \[64, 96\]",
        ),
        ({"num_hidden_layers": 4, "layer_types": None}, "lacks the tensor model.layers.3"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(changes, message, folder):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(BadInput, match=message):
        load(folder, CPU)


@pytest.mark.parametrize("keep", [0, 4, 100, -1])
@pytest.mark.parametrize("pattern", ["model-00002-*", "model.safetensors.index.json", "config.json"])
def test_a_truncated_file_is_named(pattern, keep, checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints("llama3_rope_sharded"), tmp_path / "model")
    (file,) = folder.glob(pattern)
    os.truncate(file, keep if keep >= 0 else file.stat().st_size - 3)
    with pytest.raises(BadInput, match=file.name):
        load(folder, CPU)


@pytest.mark.parametrize(("tensor", "message"), [("weight_scale", "float8_e4m3fn"), ("weight", "holds NaN")])
def test_a_broken_mxfp8_layer_is_refused(tensor, message, folder):
    convert_to_mxfp8(folder, "modelopt")
    tensors = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    name = f"model.layers.1.mlp.up_proj.{tensor}"
    if tensor == "weight":
        tensors[name].view(torch.uint8)[3, 3] = 0xFF
    else:
        del tensors[name]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(BadInput, match=message):
        load(folder, CPU, quantized=True)


def test_random_weights_need_only_a_config_and_follow_the_seed(folder):
    for file in folder.iterdir():
        if file.name != "config.json":
            file.unlink()
    source = ModelSource(str(folder), random_weights=True)
    first, again, other = (
        generate(make_engine(load(folder, CPU, quantized=True, random_seed=seed)), [[1, 2]], 8)
        for seed in (0, 0, 1)
    )
    assert first == again != other
    assert source.tokenizer is None
    edit_json(folder / "config.json", intermediate_size=100)
    with pytest.raises(BadInput, match="divisible by 32"):
        load(folder, CPU, quantized=True, random_seed=0)


@pytest.mark.parametrize(
    ("path", "parameters"),
    [
        ("Qwen/Qwen3-8B", 8_190_735_360),
        ("meta-llama/Llama-3.1-8B-Instruct", 8_030_261_248),
        ("Qwen/Qwen3-30B-A3B", 30_532_122_624),
    ],
)
def test_presets_need_no_download_and_have_the_published_size(path, parameters, monkeypatch):
    monkeypatch.setattr(files, "hf_hub_download", None)
    model, size = outline(path, "none")
    assert size == 2 * parameters
    assert {shape.weights for shape in model.gemms()} <= {"bf16"}
