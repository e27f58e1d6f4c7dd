import json
import os
import subprocess
import sys

import pytest

from folders import SUPPORT
from some_gpus import GPUS

DESIGNS = {
    "A100": {"skinny", "widen"},
    "L4": {"skinny", "widen", "diagonal"},
    "H100": {"skinny", "widen", "diagonal", "ring", "stream"},
    "B200": {"skinny", "widen", "diagonal", "scaled"},
}
LAYER_OPS = {
    "widen",
    "round_trip",
    "quantize_input",
    "rope_and_store",
    "add_rms_norm",
    "silu_and_mul",
    "penalize",
    "look_up",
    "choose_tokens",
}
MOE_OPS = {"route", "group", "combine", "widen_nvfp4"}
WITH_PRODUCTS = {"attention_kernel", "block_scores_kernel", "sparse_attention_kernel", "grouped_gemm"}
ONLY_ON_HOPPER = {"direct_gemm", "prefill_kernel"}


@pytest.mark.parametrize("name", GPUS)
@pytest.mark.thorough("A100", "L4", "B200")
@pytest.mark.exhaustive("A100")
def test_every_kernel_compiles_for_the_gpus_that_it_is_offered_on(name, tmp_path, request):
    thorough = request.config.getoption("--thorough")
    gpu, script = GPUS[name], SUPPORT / "compile_for.py"
    paths = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "TRITON_DISABLE_LINE_INFO": "1",
        "DISABLE_PTXAS_OPT": "0" if thorough else "1",
        "TRITON_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": paths,
    }
    done = subprocess.run(
        [sys.executable, script, name, *["thorough"] * thorough],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    expected = {"attention_kernel", *(f"_{op}_kernel" for op in LAYER_OPS)}
    if thorough or gpu.capability == 90:
        expected |= WITH_PRODUCTS | {f"_{op}_kernel" for op in MOE_OPS}
    assert {kernel["name"] for kernel in kernels} >= expected | (ONLY_ON_HOPPER if name == "H100" else set())
    gemms = [kernel for kernel in kernels if "design" in kernel and not kernel["name"].startswith("_")]
    assert {kernel["design"] for kernel in gemms} == DESIGNS[name] | {"plain"}
    assert "cp.async" in gemms[0]["features"]
    for kernel in kernels:
        assert kernel["cubin"] > 0
        assert kernel["shared"] <= ((kernel in gemms and kernel["rule"]) or gpu.shared_bytes), kernel
        assert ("griddepcontrol.wait" in kernel["features"]) == (gpu.capability >= 90), kernel
        assert ("mma" in kernel["features"]) == (
            kernel in gemms or kernel["name"] in WITH_PRODUCTS | ONLY_ON_HOPPER
        ), kernel
        assert ("block_scale" in kernel["features"]) == (kernel["name"] == "scaled"), kernel
