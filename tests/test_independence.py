"""The parts that run inside other programs work with the rest of servetune, and its dependencies, absent."""

import json
import os
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from folders import ROOT
from tiny_models import random_prompts, reference_model, transformers_greedy

USES_OPS = """
import importlib.util, sys, torch
from servetune import ops

assert not any(map(importlib.util.find_spec, ("numpy", "pydantic", "yaml", "transformers")))
model = torch.nn.Sequential(torch.nn.Linear(64, 32))
x = torch.randn(3, 64)
expected = model(x)
assert ops.replace_linears(model, tiles=sys.argv[1]) == ["0"]
assert torch.allclose(model(x), expected, atol=0.2)
assert ops.mxfp8_linear(x, *ops.quantize(torch.randn(8, 64))).shape == (3, 8)
"""
GENERATES = """
import json, sys
from servetune.runtime.engine.builder import build_engine
from servetune.runtime.engine.spec import EngineSettings, EngineSpec, ModelSpec
from servetune.runtime.scheduling.request import Request

engine = build_engine(EngineSpec(ModelSpec(sys.argv[1]), EngineSettings(context=64, graph_sizes=(1,))))
request = Request(json.loads(sys.argv[2]), max_tokens=8)
engine.submit(request)
while not engine.idle:
    engine.step()
print(json.dumps(request.output))
"""


def install_only(folder, *parts):
    """Links these parts of servetune into `folder`."""
    (folder / "servetune").mkdir()
    for part in ("__init__.py", *parts):
        (folder / "servetune" / part).symlink_to(ROOT / "src/servetune" / part)


def with_what_they_need(*names):
    found, waiting = {}, list(names)
    while waiting:
        package = metadata.distribution(waiting.pop())
        if found.setdefault(package.name, package) is package:
            needs = map(Requirement, package.requires or ())
            waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return found.values()


def run_python(*arguments, path):
    """-S leaves out the site's packages, and with them the editable install."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, path))
    command = [sys.executable, "-S", "-P", "-c", *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_ops_needs_only_torch_triton_and_the_kernels(tmp_path):
    install_only(tmp_path, "ops.py", "kernels")
    tops = {p.locate_file(file.parts[0]) for p in with_what_they_need("torch", "triton") for file in p.files}
    for top in (Path(top) for top in tops if top.name not in ("..", "__pycache__")):
        (tmp_path / top.name).symlink_to(top)
    (table,) = (ROOT / "kernels/gemm/shipped_tiles").iterdir()
    run_python(USES_OPS, table, path=[tmp_path])


def test_the_runtime_starts_an_engine_with_no_tuner_installed(tmp_path, checkpoints):
    install_only(tmp_path, "runtime", "kernels")
    folder, prompts = checkpoints("llama"), random_prompts(1)
    output = run_python(
        GENERATES, folder, json.dumps(prompts[0]), path=[tmp_path, sysconfig.get_path("purelib")]
    )
    assert [json.loads(output)] == transformers_greedy(reference_model(folder), prompts, 8)
