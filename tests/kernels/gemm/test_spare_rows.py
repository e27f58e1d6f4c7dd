"""The MXFP8 GEMM may read the rows behind its input, and they change nothing."""

import pytest
import torch

from servetune.kernels.formats import mxfp8
from servetune.kernels.gemm.checks import random_matrix
from servetune.kernels.gemm.routes import TritonGemm
from servetune.kernels.launch.chaining import describe_gpu
from servetune.kernels.launch.spare_rows import empty_input, in_whole_blocks


@pytest.mark.parametrize(
    ("rows", "block", "read"), [(20, 32, 20), (33, 64, 64), (40, 16, 48), (64, 64, 64), (130, 128, 256)]
)
def test_an_input_made_with_room_is_read_in_whole_blocks(rows, block, read):
    x = empty_input(torch.empty(0), (rows, 2, 4)).normal_().flatten(1)
    whole = in_whole_blocks(x, block)
    assert whole.shape == (read, 8)
    assert torch.equal(whole[:rows], x)


def test_any_other_input_is_read_as_it_is():
    for x in (torch.zeros(40, 8), torch.zeros(70, 8)[30:], torch.zeros(64, 16)[:40, :8]):
        assert in_whole_blocks(x, 64) is x


@pytest.mark.gpu
@pytest.mark.parametrize("activations", ["bf16", "mxfp8"])
@pytest.mark.parametrize("rows", [33, 47, 70, 200])
def test_what_lies_behind_the_input_changes_no_bit(rows, activations, device):
    gemm, weight = TritonGemm(activations, {}, describe_gpu(device)), random_matrix(1024, 2048, device)
    roomy = torch.full((256, 2048), torch.nan, dtype=torch.bfloat16, device=device)[:rows].normal_()
    assert torch.equal(gemm(roomy, mxfp8.quantize(weight)), gemm(roomy.clone(), mxfp8.quantize(weight)))
