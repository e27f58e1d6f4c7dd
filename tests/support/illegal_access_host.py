"""The real worker, but for the third tile that any of its kind times, which writes far outside its memory."""

import os
from pathlib import Path

import torch
import triton
import triton.language as tl

from servetune.tuner.processes.loop import answer_calls
from servetune.tuner.worker.services import all_services
from servetune.tuner.worker.tiles import TileOperands, TileTiming


@triton.jit
def write_astray(pointer):
    tl.store(pointer + (1 << 42), 1.0)


class Astray(TileTiming):
    def time(self, *arguments):
        with Path(os.environ["TILES_TIMED"]).open("a") as tally:
            tally.write(".")
            if tally.tell() == 3:
                write_astray[(1,)](torch.zeros(1, device="cuda"))
        return super().time(*arguments)


if __name__ == "__main__":
    answer_calls(lambda report, link: [Astray(report, TileOperands()), *all_services(report, link)])
