import json
import os
import subprocess
import sys
from pathlib import Path


def test_every_kernel_compiles_for_sm90(tmp_path):
    script = Path(__file__).with_name("compile_for_sm90.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    matrix_kernels = {"widen", "diagonal", "_attention_kernel"}
    small_ops = {"quantize", "widen", "round_trip", "rope_and_store", "add_rms_norm", "silu_and_mul"}
    assert {kernel["name"] for kernel in kernels} == matrix_kernels | {f"_{op}_kernel" for op in small_ops}
    assert all(kernel["cubin"] > 0 and kernel["shared"] <= 232448 for kernel in kernels)
    assert all(kernel["tensor_cores"] for kernel in kernels if kernel["name"] in matrix_kernels)
    assert kernels[0]["pipelined"]
