"""The real worker, but for the third tile that any of its kind times, which writes far outside its memory."""

import os
from pathlib import Path

import torch
import triton
import triton.language as tl

from servetune.tuner.processes.loop import answer_calls
from servetune.tuner.worker.host import Host


@triton.jit
def write_astray(pointer):
    tl.store(pointer + (1 << 42), 1.0)


class Astray(Host):
    def time_tile(self, *arguments):
        with Path(os.environ["TILES_TIMED"]).open("a") as tally:
            tally.write(".")
            if tally.tell() == 3:
                write_astray[(1,)](torch.zeros(1, device="cuda"))
        return super().time_tile(*arguments)


if __name__ == "__main__":
    answer_calls(Astray)
