"""The device that this process runs on."""

import platform
from functools import cache
from importlib import metadata

import torch

import servetune
from servetune.kernels.gemm.identity import kernel_identities
from servetune.kernels.launch.chaining import describe_gpu
from servetune.runtime.base.errors import BadInput
from servetune.tuner.processes.services import DeviceService
from servetune.tuner.trials.measurement import Environment


class Devices(DeviceService):
    def claim(self, wanted: str) -> Environment:
        on_gpu = wanted != "cpu" and torch.cuda.is_available()
        if wanted == "cuda" and not on_gpu:
            raise BadInput(f"device: torch {torch.__version__} finds no CUDA GPU. Use device=cpu.")
        return environment_of("cuda" if on_gpu else "cpu")

    def gpu_ids(self) -> list[str]:
        return [str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count())]


@cache
def environment_of(device: str) -> Environment:
    gpu = describe_gpu(torch.device("cuda")) if device == "cuda" else None
    if gpu and gpu.capability < 80:
        raise BadInput(f"device: {gpu.name} is older than compute capability 8.0. Use device=cpu.")
    versions = {
        "servetune": servetune.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": metadata.version("triton"),
        "transformers": metadata.version("transformers"),
        **kernel_identities(),
    }
    name = gpu.name if gpu else f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)"
    return Environment("builtin", device, name, gpu, versions)
