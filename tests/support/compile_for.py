"""Compiles what the real launchers would launch on a named GPU, with none present. Prints JSON Lines.

A script, because kernels that were defined for the interpreter cannot be compiled in the same process.
"""

import json
import random
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from servetune.kernels.attention import paged as attention
from servetune.kernels.attention import sparse
from servetune.kernels.formats import fp8_input, matrix, mxfp8, nvfp4
from servetune.kernels.formats.fp8 import Scaling
from servetune.kernels.fused import activation, ngram, norm, penalties, rope, routing, sampling
from servetune.kernels.gemm import dense as gemm
from servetune.kernels.gemm import grouped
from servetune.kernels.gemm.fp8 import plain, ring
from servetune.kernels.gemm.fp8.launch import compile_tile
from servetune.kernels.gemm.hopper import gemm as hopper_gemm
from servetune.kernels.gemm.rules import default_tile, legal_tiles, shared_bytes
from servetune.kernels.gemm.tiles import HOPPER_DESIGNS
from servetune.kernels.shapes.gemm import Shape
from some_gpus import GPUS

GPU = GPUS[sys.argv[1]]
THOROUGH = "thorough" in sys.argv  # adds attention's other tiles, and the MoE kernels on every GPU
FACTS = {}


class NoDevice:
    def get_current_target(self):
        return GPUTarget("cuda", GPU.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching():
    run = triton.JITFunction.run

    def compile_only(self, *args, **options):
        kernel = run(self, *args, **options | {"warmup": True})
        ptx = kernel.asm["ptx"]
        features = [word for word in ("mma", "cp.async", "griddepcontrol.wait", "block_scale") if word in ptx]
        found = {"name": kernel.name, "shared": kernel.metadata.shared, "cubin": len(kernel.asm["cubin"])}
        print(json.dumps(FACTS | found | {"features": features}))

    triton.runtime.driver.set_active(NoDevice())
    triton.JITFunction.run = compile_only
    hopper_gemm.describe_gpu = ring.describe_gpu = lambda _: GPU
    plain._element_type = lambda _: torch.float8_e4m3fn if GPU.capability >= 89 else torch.uint8
    fused = activation, ngram, norm, penalties, rope, routing, sampling
    for module in (*fused, attention, gemm, grouped, fp8_input, plain, mxfp8, nvfp4, sparse):
        module.chaining = lambda _: {"CHAINED": GPU.capability >= 90}


def bf16(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def launch_gemms():
    """The default tile of each shape, and one tile of each design that is offered."""
    rng, seen = random.Random(0), set()
    for shape in (Shape(1, 6144, 8192), Shape(16, 960, 576), Shape(64, 70, 384), Shape(256, 6144, 3072)):
        weight = mxfp8.Mxfp8(
            torch.empty(shape.n, shape.k, dtype=torch.float8_e4m3fn),
            torch.empty(shape.n, shape.k // 32, dtype=torch.uint8),
        )
        default, *others = legal_tiles(shape, "mxfp8", GPU)
        rng.shuffle(others)
        for tile in [default, *{t.design: t for t in others if t.design not in seen}.values()]:
            seen.add(tile.design)
            FACTS.update(design=tile.design, rule=shared_bytes(tile, shape) * (tile.design in HOPPER_DESIGNS))
            gemm.gemm_triton(bf16(shape.m, shape.k), weight, "mxfp8", tile)
    FACTS.clear()
    mxfp8.widen_triton(weight, torch.bfloat16)


def launch_fp8():
    shapes = [Shape(8, 6144, 4096, "fp8"), Shape(16, 960, 576, "fp8_block")]
    shapes += [Shape(128, 4096, 4096, "fp8_block"), Shape(2048, 1536, 2048, "fp8", 128, 8)] * THOROUGH
    for shape in shapes:
        tile = default_tile(shape, GPU)
        FACTS.update(design=tile.design, rule=shared_bytes(tile, shape))
        compile_tile(shape, tile, torch.device("cpu"))
    FACTS.clear()
    fp8_input.quantize_input_triton(bf16(2, 4096), Scaling(fixed=0.5))
    norm.add_rms_norm_to_fp8_triton(bf16(2, 576), None, bf16(576), 1e-5, Scaling(by_block=True))
    activation.silu_and_mul_to_fp8_triton(bf16(2, 3072), Scaling())


def launch_layer_ops():
    fp8 = torch.float8_e4m3fn if GPU.capability >= 89 else torch.bfloat16
    for tokens, cache_dtype in [(2, fp8), *[(100, torch.bfloat16), (600, torch.bfloat16)] * THOROUGH]:
        keys, values = bf16(2, 4, 16, 8, 128).to(cache_dtype)
        index = torch.zeros(tokens, dtype=torch.int32)
        places = rope.TokenPlaces(*torch.zeros(2, tokens, 64), index, index)
        norms = rope.HeadNorms(bf16(128), bf16(128), 1e-6) if tokens == 2 else None
        queries = rope.rope_and_store_triton(bf16(tokens, 6 * 8 * 128), keys, values, places, norms)
        rows = attention.PagedRows(index.new_zeros(3), index.new_zeros(2), index.new_zeros(2, 64))
        tile = attention.attention_tile(queries, keys, rows, GPU)
        attention.paged_attention_triton(queries, keys, values, rows, tile, to_mxfp8=tokens == 2)
    if attention.suits_hopper_kernel(keys := bf16(4, 16, 8, 128), torch.bfloat16, GPU):
        attention.prefill_attention_hopper(bf16(600, 32, 128), keys, keys, rows)
    norm.add_rms_norm_triton(bf16(2, 576), None, bf16(576), 1e-5)
    norm.add_rms_norm_triton(bf16(2, 4096), bf16(2, 4096), bf16(4096), 1e-5, to_mxfp8=True)
    activation.silu_and_mul_triton(bf16(2, 3072), to_mxfp8=True)


def launch_sampling():
    index = torch.zeros(2, 8, dtype=torch.int32)
    choice, penalty = torch.zeros(2, 8).chunk(2, dim=1)
    scores = penalties.penalize_triton(bf16(2, 151936), penalty, penalties.History(index, *index[:, :2]))
    sampling.choose_tokens_triton(scores, choice, torch.zeros(2))
    ngram.look_up_triton(penalties.History(index, *index[:, :2]), 2, 8, 5)


def launch_moe_ops():
    routes = routing.route_triton(torch.zeros(2, 128), routing.Router(4, torch.zeros(128), True, 2.0, 0, 128))
    groups = routing.group_triton(routes.experts, 128)
    routing.combine_triton(bf16(8, 6144), routes, bf16(2, 6144))
    for rows, form in ((8, "nvfp4"), (8, "mxfp8"), (2048, "bf16")):
        weight = matrix.empty(128 * 16, 3072, form, torch.bfloat16, torch.device("cpu"))
        grouped.grouped_triton(
            bf16(2, 3072), weight, groups, default_tile(Shape(rows, 6144, 3072, form, 128, 4), GPU)
        )
    nvfp4.widen_triton(matrix.empty(16, 64, "nvfp4", torch.bfloat16, torch.device("cpu")), torch.bfloat16)
    zeros, keys = torch.zeros(2, 512, dtype=torch.int32), bf16(4, 16, 4, 128)
    rows, tokens = attention.PagedRows(zeros[0, :3], zeros[0, :2], zeros), sparse.Tokens(*zeros[:, :2])
    index = sparse.Index(bf16(2, 4, 128), bf16(4, 16, 1, 128), sparse.Sparsity(128, 16, 1))
    chosen = sparse.choose_blocks_triton(rows, tokens, index, GPU)
    sparse.attend_blocks_triton(bf16(2, 64, 128), keys, keys, rows, tokens, chosen, 128, GPU)


if __name__ == "__main__":
    compile_instead_of_launching()
    launch_gemms()
    launch_fp8()
    launch_layer_ops()
    launch_sampling()
    if THOROUGH or GPU.capability == 90:
        launch_moe_ops()
