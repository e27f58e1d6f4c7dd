"""Without --gpu, Triton kernels run in the interpreter. With it, the tests that take `device` run on CUDA."""

import gc
import os
import signal

import pytest
from filelock import FileLock

pytest_plugins = ["command_fixtures", "server_fixtures"]

# Before torch is imported. Processes whose threads compete for cores slow each other a hundredfold.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the device tests, and only those, on CUDA")
    parser.addoption("--services", action="store_true", help="add the tests that need with_services.sh")
    parser.addoption("--vllm", action="store_true", help="run the tests on a real vLLM, and only those")
    parser.addoption("--clients", action="store_true", help="run lm-eval and GuideLLM, and only those")
    parser.addoption(
        "--thorough", action="store_true", help="add the slow tests, as --gpu or a named file does"
    )
    parser.addoption("--exhaustive", action="store_true", help="add the slow tests, and what CI leaves out")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore it
    gc.set_threshold(50_000)  # with torch and MLflow loaded, collections take a tenth of the time
    config.option.thorough |= config.option.exhaustive
    os.environ.pop("SERVETUNE_GEMM_BACKEND", None)
    if not config.getoption("--gpu"):
        os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _is_marked(item, name):
    """A mark with words covers only the cases whose ids hold one of them."""
    mark, case = item.get_closest_marker(name), item.name.partition("[")[2]
    return mark and (not mark.args or any(word in case for word in mark.args))


def pytest_collection_modifyitems(config, items):
    names_files = all(".py" in argument for argument in config.args)
    runs_every_case = names_files or config.getoption("--exhaustive") or config.getoption("--gpu")
    runs_slow_tests = runs_every_case or config.getoption("--thorough")

    def wanted(item):
        for name in ("vllm", "clients"):
            if bool(item.get_closest_marker(name)) != config.getoption(f"--{name}"):
                return False
        if item.get_closest_marker("services") and not config.getoption("--services"):
            return False
        if _is_marked(item, "thorough") and not runs_slow_tests:
            return False
        if _is_marked(item, "exhaustive") and not runs_every_case:
            return False
        needs_gpu = item.get_closest_marker("gpu") is not None
        return needs_gpu or "device" in item.fixturenames if config.getoption("--gpu") else not needs_gpu

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = [item for item in items if wanted(item)]


@pytest.fixture(autouse=True)
def own_gpu_locks(tmp_path_factory, monkeypatch):
    """Tests time nothing, so they need not wait for each other's GPU."""
    monkeypatch.setenv("SERVETUNE_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))


@pytest.fixture
def device(request):
    import torch

    torch.manual_seed(0)
    if not request.config.getoption("--gpu"):
        return torch.device("cpu")
    assert torch.cuda.is_available(), "--gpu was given, but torch finds no CUDA device"
    return torch.device("cuda", 0)


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Saves each tiny checkpoint once: `checkpoints("qwen3")` is its folder."""
    from functools import cache

    from tiny_models import save_tiny_checkpoint

    return cache(lambda name: save_tiny_checkpoint(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def trained(checkpoints, tmp_path_factory):
    """Trains a tiny checkpoint's heads once. xdist's workers share them."""
    from tiny_heads import train_tiny_heads

    def folder(name, kv_heads):
        base = tmp_path_factory.getbasetemp()
        shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / f"heads-of-{name}"
        with FileLock(f"{shared}.lock"):
            if not shared.exists():
                train_tiny_heads(checkpoints(name), tmp_path_factory.mktemp("heads"), kv_heads).rename(shared)
        return shared

    return folder


@pytest.fixture(scope="session")
def heads(trained):
    """Holds the folders of a GQA and an MHA head for the tiny llama."""
    return trained("llama", (2, 6))


@pytest.fixture(scope="session")
def moe_heads(trained):
    return lambda name: trained(name, (4,)) / "gqa"
