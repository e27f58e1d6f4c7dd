"""FP8 checkpoints from their own libraries, and FP8 on load."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from fp8_producers import by_compressed_tensors, by_modelopt, in_blocks
from servetune.kernels.formats import fp8
from servetune.kernels.gemm.routes import NativeGemm
from servetune.runtime.base.errors import BadInput
from servetune.runtime.models.source import ModelSource
from servetune.runtime.models.teacher_forcing import run_over
from servetune.runtime.parallel.layout import Indivisible, Layout
from servetune.runtime.parallel.ranks import Ranks
from tiny_models import edit_json, generate, load, make_engine, random_prompts, save_tiny_checkpoint

pytestmark = pytest.mark.xdist_group("fp8_checkpoints")

CPU, META = torch.device("cpu"), torch.device("meta")
IDS = torch.randint(256, (16, 6), generator=torch.Generator().manual_seed(1))
SIZES = {"hidden_size": 256, "num_attention_heads": 4, "head_dim": 64, "num_hidden_layers": 2}
MODELS = {
    "qwen3": SIZES | {"intermediate_size": 640},
    "qwen3_moe": SIZES | {"intermediate_size": 256, "moe_intermediate_size": 256, "num_experts": 4},
}
PRODUCERS = {
    "blocks": in_blocks,
    "blocks_e8m0": partial(in_blocks, scale_format="ue8m0"),
    "compressed_tensor": partial(by_compressed_tensors, preset="FP8"),
    "compressed_channel": partial(by_compressed_tensors, preset="FP8_DYNAMIC"),
    "compressed_block": partial(by_compressed_tensors, preset="FP8_BLOCK"),
    "modelopt": by_modelopt,
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return cache(
        lambda name="qwen3": save_tiny_checkpoint(name, tmp_path_factory.mktemp(name), **MODELS[name])
    )


@pytest.fixture(scope="module")
def produced(plain, tmp_path_factory):
    """The folder, and the values of its quantised layers as their library reads them."""

    @cache
    def made(producer, name="qwen3"):
        folder = tmp_path_factory.mktemp(producer) / "model"
        return folder, PRODUCERS[producer](plain(name), folder)

    return made


@torch.no_grad()
def logits(model, kv_dtype=None):
    gemm = NativeGemm("bf16")
    hidden, _ = run_over(model, IDS.int().to(model.device), gemm, kv_dtype or model.dtype)
    return model.head(hidden.flatten(0, 1), gemm).cpu()


def median_error(actual, expected):
    """A sum that rounds the other way moves one FP8 value by a whole step, in a few tokens."""
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median()


def as_fp8(x, group, fixed):
    groups = x.unflatten(-1, (-1, group or x.shape[-1]))
    scale = fixed or groups.abs().amax(-1, keepdim=True) / 448
    return ((groups / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale).flatten(-2)


@torch.no_grad()
def simulated_logits(source, values, group=None, stored=()):
    """transformers on those weights, with each layer's input rounded to FP8 on the way in."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for name, weight in values.items():
        (block, _, own), layer = name.rpartition("."), model.get_submodule(name)
        fused = next((set_ for set_ in (("q", "k", "v"), ("gate", "up")) if own[:-5] in set_), (own[:-5],))
        names = (f"{block}.{part}_proj.input_scale" for part in fused)
        fixed = max((stored[name].item() for name in names if name in stored), default=None)
        layer.weight.copy_(weight)
        layer.register_forward_pre_hook(lambda _, inputs, fixed=fixed: as_fp8(inputs[0], group, fixed))
    return model(IDS).logits.flatten(0, 1)


def with_values(source, values, folder):
    tensors = load_file(shutil.copytree(source, folder) / "model.safetensors")
    tensors = {name: values.get(name.removesuffix(".weight"), held).clone() for name, held in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("producer", PRODUCERS)
@pytest.mark.thorough("modelopt")
def test_each_format_decodes_exactly_as_its_library_does(producer, produced, plain, tmp_path):
    folder, values = produced(producer)
    layer, prefix = load(folder, CPU, quantized="fp8")._layers[1], "model.layers.1"
    fused = {
        ("self_attn.q", "self_attn.k", "self_attn.v"): layer.attention.qkv,
        ("self_attn.o",): layer.attention.out,
        ("mlp.gate", "mlp.up"): layer.mlp.gate_up,
        ("mlp.down",): layer.mlp.down,
    }
    for parts, linear in fused.items():
        assert linear.fp8_scaling.by_block == ("block" in producer)
        assert torch.equal(
            linear.dense(torch.float32), torch.cat([values[f"{prefix}.{p}_proj"] for p in parts])
        )
    widened = load(with_values(plain(), values, tmp_path / "widened"), CPU)
    assert torch.equal(logits(load(folder, CPU)), logits(widened))


@pytest.mark.parametrize("producer", PRODUCERS)
@pytest.mark.thorough("modelopt")
def test_inputs_are_scaled_as_the_checkpoint_says(producer, produced, plain):
    (folder, values), group = produced(producer), 128 if "block" in producer else None
    expected = simulated_logits(plain(), values, group, load_file(folder / "model.safetensors"))
    assert median_error(logits(load(folder, CPU, quantized="fp8")), expected) < 1e-4
    assert median_error(logits(load(folder, CPU)), expected) > 1e-2


def test_on_load_each_row_and_each_token_gets_a_scale(plain):
    tensors = load_file(plain() / "model.safetensors")

    def closest(row):
        tried = (as_fp8(row, None, row.abs().max() / 448 * 2 ** (step / 8)) for step in range(8))
        return min(tried, key=row.dist)

    weights = {name.removesuffix(".weight"): tensor for name, tensor in tensors.items() if "proj." in name}
    values = {name: torch.stack([closest(row) for row in weight]) for name, weight in weights.items()}
    assert median_error(logits(load(plain(), CPU, quantized="fp8")), simulated_logits(plain(), values)) < 1e-4


def test_experts_decode_exactly_too(produced, plain, tmp_path):
    folder, values = produced("blocks", "qwen3_moe")
    stack = load(folder, CPU, quantized="fp8")._layers[0].mlp.gate_up[0]
    names = (f"model.layers.0.mlp.experts.{e}.{part}_proj" for e in range(4) for part in ("gate", "up"))
    assert torch.equal(fp8.widen(stack, torch.float32), torch.cat([values[name] for name in names]))
    expected = logits(load(with_values(plain("qwen3_moe"), values, tmp_path / "widened"), CPU))
    assert torch.equal(logits(load(folder, CPU)), expected)
    assert 1e-2 < median_error(logits(load(folder, CPU, quantized="fp8")), expected) < 0.5


@pytest.mark.parametrize(
    ("producer", "name", "layout"),
    [
        ("blocks", "qwen3_moe", Layout(2, 1)),
        ("blocks", "qwen3_moe", Layout(2, 2)),
        ("blocks", "qwen3_moe", Layout(2, 2, attention_dp=True)),
        ("compressed_tensor", "qwen3", Layout(2, 1)),
    ],
    ids=str,
)
def test_ranks_compute_what_one_does(producer, name, layout, produced, tmp_path):
    """Block scales and fixed scales do not depend on how a token's values are shared out."""
    folder, _ = produced(producer, name)
    source = ModelSource(str(folder))

    def on_rank(rank):
        ranks = Ranks.connect(layout, rank, str(tmp_path / "store"), CPU)
        return logits(source.load(source.placement(torch.float32, CPU, "fp8", ranks)))

    with ThreadPoolExecutor(2) as threads:
        first, _ = threads.map(on_rank, range(2))
    assert median_error(first, logits(load(folder, CPU, quantized="fp8"))) < 1e-4


def test_on_load_a_rank_gets_its_part_of_the_same_weights(plain):
    source, whole = ModelSource(str(plain())), load(plain(), CPU, quantized="fp8")
    shard = source.load(source.placement(torch.float32, CPU, "fp8", Ranks(Layout(2), 1)))
    own, all_inputs = (model._layers[0].mlp.down.dense(torch.float32) for model in (shard, whole))
    assert torch.equal(own, all_inputs[:, 320:])


def test_a_layout_that_would_cut_a_block_is_refused(produced):
    source = ModelSource(str(produced("blocks")[0]))
    with pytest.raises(Indivisible, match="5 blocks of 128"):
        source.outline(source.placement(torch.float32, META, "fp8", Ranks(Layout(2), 0)))


def changed(folder, copy, change):
    tensors = load_file(shutil.copytree(folder, copy) / "model.safetensors")
    save_file(
        {name: t.clone() for name, t in (tensors | change(tensors)).items()}, copy / "model.safetensors"
    )
    return copy


@pytest.mark.parametrize(("key", "value"), [("k_proj.k_scale", "v_proj.v_scale"), ("k_scale", "v_scale")])
def test_kv_scales_keep_large_keys_and_values_inside_an_fp8_cache(key, value, produced, tmp_path, device):
    """The same model, but with keys and values far above 448 in one layer."""
    attention = "model.layers.0.self_attn"

    def enlarged(tensors):
        factors = {"k_norm.weight": 1024, "q_norm.weight": 1 / 1024}
        factors |= {"v_proj.weight_scale": 1024, "o_proj.weight_scale": 1 / 1024}
        return {f"{attention}.{name}": tensors[f"{attention}.{name}"] * by for name, by in factors.items()}

    folder = produced("compressed_channel")[0]
    large = changed(folder, tmp_path / "large", enlarged)
    scales = {
        f"{attention}.{key}": torch.tensor([[1024.0], [512.0]]),
        f"{attention}.{value}": torch.tensor(1024.0),
    }
    calibrated = changed(large, tmp_path / "calibrated", lambda _: scales)
    expected, clipped, kept = (
        logits(load(path, device), torch.float8_e4m3fn) for path in (folder, large, calibrated)
    )
    assert median_error(kept, expected) < 1e-2 < 0.5 < median_error(clipped, expected)
    assert torch.equal(logits(load(calibrated, device)), logits(load(large, device)))


@pytest.mark.thorough
def test_modelopts_kv_scales_are_found(produced):
    folder, _ = produced("modelopt")
    stored, found = load_file(folder / "model.safetensors"), load(folder, CPU)._layers[1].attention.kv_scales
    assert (found.keys == stored["model.layers.1.self_attn.k_proj.k_scale"]).all()
    assert (found.values == stored["model.layers.1.self_attn.v_proj.v_scale"]).all()


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("mlp.down_proj.weight_scale_inv", torch.ones(4, 10), "block of 128 by 128"),
        ("mlp.down_proj.weight_scale_inv", torch.full((2, 5), torch.nan), "not a positive number"),
        ("mlp.down_proj.weight_scale_inv", torch.ones(2, 5, dtype=torch.int32), "torch.int32"),
        ("mlp.down_proj.weight", torch.full((256, 640), torch.nan).to(torch.float8_e4m3fn), "holds NaN"),
        ("mlp.down_proj.weight", torch.ones(256, 640).to(torch.float8_e5m2), "float8_e5m2"),
        ("mlp.down_proj.input_scale", torch.ones(()), "block scales and a fixed input scale"),
        ("mlp.down_proj.input_scale", torch.zeros(()), "not a positive number"),
        ("mlp.down_proj.input_scale", torch.ones(2), "2 scales"),
        ("self_attn.k_scale", torch.ones(3), "for 2 KV heads"),
    ],
)
def test_a_tensor_that_would_be_misread_is_refused(name, tensor, message, produced, tmp_path):
    folder = changed(produced("blocks")[0], tmp_path / "model", lambda _: {f"model.layers.1.{name}": tensor})
    with pytest.raises(BadInput, match=message):
        load(folder, CPU, quantized="fp8")


def test_it_is_never_rounded_a_second_time(produced):
    with pytest.raises(BadInput, match="stored as fp8, and a second rounding"):
        load(produced("blocks")[0], CPU, quantized="mxfp8")


def test_weights_for_unquantised_inputs_are_only_widened(produced, tmp_path):
    folder = shutil.copytree(produced("compressed_channel")[0], tmp_path / "model")
    groups = {"all": {"weights": {"strategy": "channel"}, "input_activations": None}}
    edit_json(
        folder / "config.json", quantization_config={"format": "float-quantized", "config_groups": groups}
    )
    with pytest.raises(BadInput, match=r"W8A16.*model\.quantization=none"):
        load(folder, CPU, quantized="fp8")
    assert logits(load(folder, CPU)).isfinite().all()


@pytest.mark.parametrize("producer", ["blocks", "compressed_channel", "compressed_block"])
def test_the_outline_has_the_shapes_that_are_loaded(producer, produced):
    source = ModelSource(str(produced(producer)[0]))
    outline, _ = source.outline(source.placement(torch.float32, META, "fp8"))
    assert outline.gemms() == load(produced(producer)[0], CPU, quantized="fp8").gemms()


def test_batching_and_chunks_change_no_token(produced):
    model, prompts = load(produced("blocks", "qwen3_moe")[0], CPU, quantized="fp8"), random_prompts(4, 12)
    together = generate(make_engine(model, graph_sizes=(8,), prefill_chunk=8), prompts, 3)
    assert together == generate(make_engine(model, max_batch=1), prompts, 3)
