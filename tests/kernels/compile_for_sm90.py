"""Compiles what the real launchers would launch on an H100, with no GPU, and prints a JSON line for each.

A script, because kernels that were defined for the interpreter cannot be compiled in the same process.
"""

import json
import random

import torch
import triton
from triton.backends.compiler import GPUTarget

from servetune.kernels import activation, attention, gemm, mxfp8, norm, rope
from servetune.kernels.gemm_tiles import Gpu, Shape, legal_tiles

H100 = Gpu("H100", 90, 132, 232448)


class NoDevice:
    def get_current_target(self):
        return GPUTarget("cuda", H100.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching():
    run = triton.JITFunction.run

    def compile_only(self, *args, **options):
        kernel = run(self, *args, **options | {"warmup": True})
        ptx = kernel.asm["ptx"]
        facts = {"name": kernel.name, "shared": kernel.metadata.shared, "cubin": len(kernel.asm["cubin"])}
        print(json.dumps(facts | {"tensor_cores": "mma" in ptx, "pipelined": "cp.async" in ptx}))

    triton.runtime.driver.set_active(NoDevice())
    triton.JITFunction.run = compile_only


def bf16(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def launch_gemms():
    rng = random.Random(0)
    for shape in (Shape(1, 6144, 8192), Shape(16, 960, 576), Shape(32, 70, 96), Shape(256, 6144, 3072)):
        weight = mxfp8.Mxfp8(
            torch.empty(shape.n, shape.k, dtype=torch.float8_e4m3fn),
            torch.empty(shape.n, shape.k // 32, dtype=torch.uint8),
        )
        default, *others = legal_tiles(shape, "mxfp8", H100)
        gemm.gemm_triton(bf16(shape.m, shape.k), weight, "bf16", default)
        for design in ("widen", "skinny", "diagonal"):
            if tiles := [tile for tile in others if tile.design == design]:
                gemm.gemm_triton(bf16(shape.m, shape.k), weight, "mxfp8", rng.choice(tiles))
    mxfp8.widen_triton(weight, torch.bfloat16)


def launch_layer_ops():
    for tokens, kv_heads, group, dim in ((2, 3, 3, 64), (100, 8, 4, 128)):
        keys, values = bf16(2, 4, 16, kv_heads, dim).to(torch.float8_e4m3fn if dim == 64 else torch.bfloat16)
        index = torch.zeros(tokens, dtype=torch.int32)
        places = rope.TokenPlaces(*torch.zeros(2, tokens, dim // 2), index, index)
        norms = rope.HeadNorms(bf16(dim), bf16(dim), 1e-6) if dim == 128 else None
        qkv = bf16(tokens, (group + 2) * kv_heads * dim)
        queries = rope.rope_and_store_triton(qkv, keys, values, places, norms)
        rows = attention.PagedRows(index.new_zeros(3), index.new_zeros(2), index.new_zeros(2, 4))
        attention.paged_attention_triton(queries, keys, values, rows)
    norm.add_rms_norm_triton(bf16(2, 576), None, bf16(576), 1e-5)
    norm.add_rms_norm_triton(bf16(2, 4096), bf16(2, 4096), bf16(4096), 1e-5)
    activation.silu_and_mul_triton(bf16(2, 3072))


if __name__ == "__main__":
    compile_instead_of_launching()
    launch_gemms()
    launch_layer_ops()
