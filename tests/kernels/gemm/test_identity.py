"""A kernel's identity follows its code, and nothing else about its files."""

import ast
import shutil
from pathlib import Path

import pytest

from servetune.kernels.gemm import identity
from servetune.kernels.gemm.identity import kernel_identities

ALL = {"gemm_kernel", "grouped_kernel", "fp8_kernel"}


@pytest.fixture
def sources(tmp_path):
    return shutil.copytree(Path(identity.__file__).parents[1], tmp_path / "kernels")


def edit(sources, old, new):
    files = [file for file in sources.rglob("*.py") if old in file.read_text()]
    assert files, old
    for file in files:
        file.write_text(file.read_text().replace(old, new))


def changed(sources):
    return {
        name for name, digest in kernel_identities(sources).items() if digest != kernel_identities()[name]
    }


def test_comments_docstrings_layout_and_order_are_no_part_of_it(sources):
    for file in sources.rglob("*.py"):
        tree = ast.parse(file.read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                node.body.insert(0, ast.Expr(ast.Constant("Other words.")))
        tree.body.reverse()
        file.write_text(f"# A new comment.\n{ast.unparse(tree)}")
    assert changed(sources) == set()


def test_files_and_definitions_may_move_and_change_their_names(sources):
    (hopper,) = sources.rglob("hopper")
    dotted = ".".join(("servetune", *hopper.relative_to(sources.parent).parts))
    hopper.rename(sources / "elsewhere")
    edit(sources, dotted, "servetune.kernels.elsewhere")
    edit(sources, "arrives_last", "is_last_to_arrive")
    (sources / "constants.py").write_text("COUNTERS = 1 << 14")
    edit(sources, "_SHARED_COUNTERS = 1 << 14", "from servetune.kernels import constants")
    edit(sources, "_SHARED_COUNTERS", "constants.COUNTERS")
    assert changed(sources) == set()


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('sem="acq_rel"', 'sem="relaxed"', ALL),
        ("_SHARED_COUNTERS = 1 << 14", "_SHARED_COUNTERS = 1 << 15", ALL),
        ("(CHAINED: tl.constexpr)", "(CHAINED: bool)", ALL),
        ("grid=(rows, columns, tile.split_k)", "grid=(columns, rows, tile.split_k)", {"gemm_kernel"}),
        ("return columns * self.split_k", "return columns", {"gemm_kernel", "fp8_kernel"}),
        ("(tile.block_m - 1)) // tile.block_m", "tile.block_m) // tile.block_m", ALL - {"gemm_kernel"}),
        ("use_fast_accum=not by_block", "use_fast_accum=False", {"fp8_kernel"}),
        ("design needs MXFP8 activations", "design wants other activations", set()),
        ('f"M={self.m} {self.matrix_name}"', 'f"{self.m} rows"', set()),
        ("return x.double() @", "return x.float() @", set()),  # the reference, which is never timed
    ],
)
def test_an_edit_changes_just_the_kernels_that_run_it(sources, old, new, expected):
    edit(sources, old, new)
    assert changed(sources) == expected
