"""MiniMax-M3 and Qwen3-MoE: logits, spellings and quantised checkpoints."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from servetune.kernels.gemm.routes import NativeGemm
from servetune.kernels.shapes.gemm import Shape
from servetune.runtime.base.errors import BadInput
from servetune.runtime.models.source import ModelSource
from servetune.runtime.models.teacher_forcing import run_over
from servetune.runtime.parallel.layout import Layout
from servetune.runtime.parallel.ranks import Ranks
from servetune.tuner.commands.bench_gemm import minimax_m3
from tiny_heads import PROMPTS, TOKENS, load_head
from tiny_models import edit_json, load, make_engine, reference_model, serve, transformers_greedy

CPU, META = torch.device("cpu"), torch.device("meta")
IDS = torch.randint(256, (2, 90), generator=torch.Generator().manual_seed(0))
MOE = ["minimax_m3_vl", "minimax_m3_vl_text", "qwen3_moe"]


def logits(model, taps=()):
    gemm = NativeGemm("bf16")
    hidden, tapped = run_over(model, IDS.int().to(model.device), gemm, model.dtype, taps)
    return model.head(hidden.flatten(0, 1), gemm).view(*IDS.shape, -1).cpu(), [tap.cpu() for tap in tapped]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5 * float(expected.abs().max()) + 2e-4)


@pytest.fixture
def copy_of(checkpoints, tmp_path):
    return lambda name, to="model": shutil.copytree(checkpoints(name), tmp_path / to)


@pytest.mark.parametrize("name", MOE)
@torch.no_grad()
def test_logits_and_taps_are_those_of_transformers(name, checkpoints, device):
    expected = reference_model(checkpoints(name))(IDS, output_hidden_states=True)
    ours, taps = logits(load(checkpoints(name), device), (1, 2))
    assert_close(ours, expected.logits)
    assert_close(torch.stack(taps), torch.stack(expected.hidden_states[1:3]))


def test_the_indexer_drops_blocks_at_these_lengths(checkpoints, copy_of):
    edit_json((dense := copy_of("minimax_m3_vl_text")) / "config.json", index_topk_blocks=64)
    sparse, full = (logits(load(path, CPU))[0] for path in (checkpoints("minimax_m3_vl_text"), dense))
    assert_close(sparse[:, :12], full[:, :12])
    assert (sparse[:, 40:].argmax(-1) != full[:, 40:].argmax(-1)).float().mean() > 0.2


@pytest.mark.parametrize("name", ["minimax_m3_vl", "qwen3_moe"])
def test_fused_and_separate_tensors_give_one_model(name, checkpoints, tmp_path):
    reference_model(checkpoints(name)).save_pretrained(tmp_path, save_original_format=False)
    separate, fused = (
        " ".join(load_file(path / "model.safetensors")) for path in (checkpoints(name), tmp_path)
    )
    assert ("experts.gate_up_proj" in fused, "experts.0." in separate) == (True, True)
    assert torch.equal(logits(load(tmp_path, CPU))[0], logits(load(checkpoints(name), CPU))[0])


def published_spelling(text):
    flat = {"num_index_heads": "n_heads", "index_dim": "head_dim", "block_size": "block_size"}
    flat |= {"topk_blocks": "topk_blocks", "local_block": "local_blocks"}
    sparse = {f"sparse_{old}": text.pop(f"index_{new}") for old, new in flat.items()}
    sparse["sparse_attention_freq"] = [int(kind != "full_attention") for kind in text.pop("layer_types")]
    rope, moe = text.pop("rope_parameters"), [int(kind == "sparse") for kind in text.pop("mlp_layer_types")]
    del text["model_type"], rope["rope_type"]
    return text | rope | {"sparse_attention_config": sparse, "moe_layer_freq": moe, "hidden_act": "swigluoai"}


def test_the_published_names_and_spelling(checkpoints, copy_of):
    folder = copy_of("minimax_m3_vl")
    layer = "language_model.model.layers.1"
    published = ("self_attn.index_k_proj.weight", "block_sparse_moe.experts.7.w3.weight")
    published += (
        "block_sparse_moe.e_score_correction_bias",
        "block_sparse_moe.shared_experts.up_proj.weight",
    )
    assert {f"{layer}.{name}" for name in published} < set(load_file(folder / "model.safetensors"))
    text = json.loads((folder / "config.json").read_text())["text_config"]
    renamed = [
        "full_attention",
        "minimax_m3_sparse",
        "indexed_attention",
    ]  # before and after transformers 5.17
    for spelling in (text | {"layer_types": renamed}, published_spelling(dict(text))):
        edit_json(folder / "config.json", text_config=spelling)
        assert torch.equal(logits(load(folder, CPU))[0], logits(load(checkpoints("minimax_m3_vl"), CPU))[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sparse_attention_config": {"sparse_init_block": 1}}, "sparse_init_block=1"),
        (
            {
                "sparse_attention_config": {
                    "sparse_attention_freq": [0, 1, 1],
                    "sparse_disable_index_value": [0, 1, 0],
                }
            },
            "index_values=True",
        ),
        ({"use_gemma_norm": False}, "use_gemma_norm=False"),
        ({"index_n_heads": 1}, "one head for each KV head"),
        ({"index_head_dim": 8}, "index heads of 8 channels"),
        ({"num_experts_per_tok": 9}, "9 experts for each token"),
        ({"mlp_layer_types": ["dense"]}, "not valid"),
        ({"num_local_experts": 16}, "e_score_correction_bias"),
    ],
)
def test_a_variant_that_would_run_wrongly_is_refused(changes, message, copy_of):
    edit_json((folder := copy_of("minimax_m3_vl_text")) / "config.json", **changes)
    with pytest.raises(BadInput, match=message):
        load(folder, CPU)


@pytest.mark.parametrize("unified", [False, True])
@pytest.mark.parametrize("name", ["minimax_m3_vl_text", "qwen3_moe"])
@pytest.mark.thorough("qwen3_moe")
def test_speculation_changes_no_token(name, unified, checkpoints, moe_heads, device):
    target = load(checkpoints(name), device)
    drafter = load_head(moe_heads(name), checkpoints(name), target)
    engine = make_engine(target, drafter=drafter, unified=unified, graph_sizes=(4, 8), prefill_chunk=16)
    requests = serve(engine, PROMPTS[:5], TOKENS)
    expected = transformers_greedy(reference_model(checkpoints(name)), PROMPTS[:5], TOKENS)
    assert [request.output for request in requests] == expected
    assert {one.accepted for request in requests for one in request.rounds} == {0, 1, 2, 3}


def quantise_with_torchao(folder, dequantised, producer, experts_only):
    """Rewrites `folder` as `producer` stores NVFP4, and `dequantised` with torchao's own reading of it."""
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    tensors, layers = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}, {}
    values = dict(tensors)
    for name, x in list(tensors.items()):
        stem = name.removesuffix(".weight")
        if (
            not stem.endswith(("_proj", ".w1", ".w2", ".w3"))
            or "index_" in name
            or ".model.layers" not in f".{name}"
        ):
            continue
        if experts_only and ".experts." not in name:
            scales, tensors[name] = to_mx(x, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)
            tensors[f"{stem}.weight_scale"], layers[stem] = scales.view(torch.uint8), {"quant_algo": "MXFP8"}
            values[name] = to_dtype(tensors[name], scales, torch.float8_e4m3fn, 32, torch.float32)
            continue
        scale = per_tensor_amax_to_scale(x.abs().max())
        found = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale)
        values[name], layers[stem] = found.dequantize(), {"quant_algo": "NVFP4", "group_size": 16}
        del tensors[name]
        stored = {"weight": found.qdata, "weight_scale_2": scale, "input_scale": scale.clone()}
        if producer == "compressed-tensors":
            stored = {"weight_packed": found.qdata, "weight_global_scale": 1 / scale[None]}
        tensors |= {f"{stem}.{end}": t for end, t in (stored | {"weight_scale": found.scale}).items()}
    save_file(tensors, folder / "model.safetensors")
    save_file(values, dequantised / "model.safetensors", {"format": "pt"})
    if producer == "compressed-tensors":
        edit_json(
            folder / "config.json",
            quantization_config={"quant_method": producer, "format": "nvfp4-pack-quantized"},
        )
    else:
        declared = (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
            if experts_only
            else {"quant_algo": "NVFP4"}
        )
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": declared}))


@pytest.mark.parametrize(
    ("name", "producer", "formats"),
    [
        ("minimax_m3_vl", "modelopt", {("mxfp8", 0), ("nvfp4", 8)}),
        ("qwen3_moe", "compressed-tensors", {("nvfp4", 0), ("nvfp4", 8)}),
        ("qwen3", "modelopt", {("nvfp4", 0)}),
    ],
)
@torch.no_grad()
def test_nvfp4_checkpoints_give_the_model_that_torchao_reads(name, producer, formats, checkpoints, copy_of):
    folder, dequantised = copy_of(name), copy_of(name, "dequantised")
    quantise_with_torchao(folder, dequantised, producer, experts_only=("mxfp8", 0) in formats)
    expected = reference_model(dequantised)(IDS).logits
    assert ModelSource(str(folder)).stored_as == "nvfp4"
    assert {
        (shape.weights, shape.experts) for shape in load(folder, CPU, quantized="nvfp4").gemms()
    } == formats
    for quantized in ("nvfp4", "none"):
        assert_close(logits(load(folder, CPU, quantized=quantized))[0], expected)
    if producer == "modelopt":  # torchao multiplies where ModelOpt divides, which can move a rare code
        on_load = logits(load(checkpoints(name), CPU, quantized="nvfp4"))[0]
        assert (on_load - expected).norm() < 1e-3 * expected.norm()
    with pytest.raises(BadInput, match="is stored as nvfp4"):
        load(folder, CPU, quantized="mxfp8")


@pytest.mark.parametrize(
    ("layout", "gigabytes", "expert"),
    [
        (Layout(), 442, (6144, 128, 4)),
        (Layout(4, 4), 110.7, (6144, 32, 1)),
        (Layout(4, 2), 110.7, (3072, 64, 2)),
        (Layout(4, 4, True), 122.6, (6144, 32, 4)),
    ],
)
def test_a_rank_of_minimax_m3_holds_its_share_and_the_240_gemms(layout, gigabytes, expert):
    source = ModelSource("MiniMaxAI/MiniMax-M3", random_weights=True)
    model, size = source.outline(source.placement(torch.bfloat16, META, "mxfp8", Ranks(layout)))
    gemms, expected = model.gemms(), {}
    for n, k, count in minimax_m3(layout.split):
        expected[Shape(1, n, k)] = expected.get(Shape(1, n, k), 0) + count
    assert {shape: count for shape, count in gemms.items() if not shape.experts} == expected
    assert gemms[Shape(1, expert[0], 6144, "mxfp8", *expert[1:])] == 57
    assert size / 1e9 == pytest.approx(gigabytes, rel=0.005)
