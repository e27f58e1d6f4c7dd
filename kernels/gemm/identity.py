"""What names a tunable kernel in tile tables, stored timings and studies. No torch here."""

from functools import cache
from pathlib import Path

from servetune.kernels.launch.code_digest import code_digest
from servetune.kernels.shapes.gemm import Shape

_PACKAGE = "servetune.kernels"
# Each kernel's launcher, under the name that the kernel has among an environment's versions.
_LAUNCHERS = {
    "gemm_kernel": ("servetune.kernels.gemm.dense", "gemm_triton"),
    "grouped_kernel": ("servetune.kernels.gemm.grouped", "grouped_triton"),
    "fp8_kernel": ("servetune.kernels.gemm.fp8.launch", "fp8_tiled"),
}
KERNEL_NAMES = tuple(_LAUNCHERS)
# Format 1 named both kernels by the bytes of their files. A kernel keeps that name, and with it all that
# users have stored, until a change of its code can change a tile's time.
_FORMAT_1_NAMES = {"44c105b266f1": "150d0c720f60", "13146c1e5ff1": "150d0c720f60"}


def kernel_of(shape: Shape) -> str:
    return "fp8_kernel" if shape.is_fp8 else "grouped_kernel" if shape.is_grouped else "gemm_kernel"


@cache
def kernel_identities(folder: Path = Path(__file__).parents[1]) -> dict[str, str]:
    """Each changes with the code that its tiles' times depend on, and with nothing else."""
    digests = {name: code_digest(_PACKAGE, folder, *launcher) for name, launcher in _LAUNCHERS.items()}
    return {name: _FORMAT_1_NAMES.get(digest, digest) for name, digest in digests.items()}
