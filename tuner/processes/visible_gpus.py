"""The GPUs that a started server will see, without importing torch."""

import os
import shutil
import subprocess
from typing import NamedTuple


class VisibleGpu(NamedTuple):
    id: str  # as torch gives it, so that both backends take the same lock
    name: str


def visible_gpus() -> list[VisibleGpu]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    listing = subprocess.run(query, capture_output=True, text=True, check=False)
    rows = [line.split(", ", 2) for line in listing.stdout.splitlines()] if listing.returncode == 0 else []
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None:
        names = filter(None, map(str.strip, chosen.split(",")))
        rows = [row for name in names for row in rows if row[0] == name or row[1].startswith(name)]
    return [VisibleGpu(uuid.removeprefix("GPU-"), name) for _, uuid, name in rows]
