"""Cards of each generation. Shared memory is the most for one block, from NVIDIA's programming guide."""

from servetune.kernels.launch.gpu import Gpu

H100 = Gpu("H100", 90, 132, 227 << 10)
GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("A100", 80, 108, 163 << 10),
        Gpu("L4", 89, 58, 99 << 10),
        H100,
        Gpu("B200", 100, 148, 227 << 10),
    )
}
