"""A wheel, and an install from a git URL, each run `tune` outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def sources(tmp_path):
    """The working tree as a fresh repository, so that no stale build output can slip in."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "servetune-home")
    copy = shutil.copytree(ROOT, tmp_path / "sources", symlinks=True, ignore=ignored)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]):
        run("git", *command, cwd=copy)
    return copy


def test_the_checkout_kept_its_symlinks():
    for name in ("conf", "tuner", "runtime", "kernels", "dashboards"):
        assert (ROOT / "src/servetune" / name).resolve() == ROOT / name, "clone with core.symlinks=true"
    assert not (ROOT / "kernels/__init__.py").exists(), "it would shadow Hugging Face's `kernels`"


def test_no_module_lies_loose_beside_the_layers():
    loose = [file for name in ("tuner", "runtime", "kernels") for file in (ROOT / name).glob("*.py")]
    assert sorted(loose) == [ROOT / "runtime/__init__.py", ROOT / "tuner/__init__.py"]


@pytest.mark.parametrize("route", ["wheel", "git"])
@pytest.mark.thorough
@pytest.mark.exhaustive("git")
def test_an_install_runs_tune(route, sources, checkpoints, tmp_path):
    requirement = f"git+{sources.as_uri()}"
    if route == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", sources)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    packaged = run(
        "git", "ls-files", "conf", "tuner", "runtime", "kernels", "dashboards", cwd=sources
    ).split()
    shutil.rmtree(sources)
    # The dependencies are borrowed. A path in a .pth file does not bring that folder's editable installs.
    (site,) = (tmp_path / "env/lib").glob("*/site-packages")
    assert [name for name in packaged if not (site / "servetune" / name).is_file()] == []
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = {
        "cwd": tmp_path,
        "env": {key: value for key, value in os.environ.items() if key != "PYTHONPATH"},
    }
    assert str(site) in run(python, "-c", "import servetune; print(servetune.__file__)", **options)
    budget = ["search.trials=2", "search.confirm_repeats=2", "workload.max_tokens=4"]
    run(
        python.with_name("servetune"),
        "tune",
        f"model.path={checkpoints('llama')}",
        *budget,
        "out=o",
        **options,
    )
    assert len(json.loads((tmp_path / "o/result.json").read_text())["trials"]) == 2
