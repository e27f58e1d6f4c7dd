"""An H100's answers, for vLLM's argument code on a machine without a GPU."""

import sys
from types import SimpleNamespace

import torch

for library in ("_C", "_C_stable_libtorch", "vllm_flash_attn._vllm_fa3_C"):  # they link to the driver
    sys.modules.setdefault(f"vllm.{library}", SimpleNamespace())
torch.ops._C.cutlass_scaled_mm_supports_fp8 = lambda _: True
torch.ops._C.cutlass_scaled_mm_supports_block_fp8 = lambda _: True

from vllm.platforms.cuda import NonNvmlCudaPlatform  # noqa: E402
from vllm.platforms.interface import DeviceCapability  # noqa: E402


class H100(NonNvmlCudaPlatform):
    get_device_capability = classmethod(lambda *_, **__: DeviceCapability(9, 0))
    get_device_name = classmethod(lambda *_, **__: "NVIDIA H100 80GB HBM3")
    get_device_total_memory = classmethod(lambda *_, **__: 80 << 30)
    device_count = classmethod(lambda _: 8)
