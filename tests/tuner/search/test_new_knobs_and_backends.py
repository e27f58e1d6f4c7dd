"""A knob and a backend that only this file knows of are searched and reported like the others."""

import math
from contextlib import nullcontext
from pathlib import Path

import pytest
import yaml

from servetune.runtime.base.errors import BadInput
from servetune.tuner.backends.base import Backend
from servetune.tuner.backends.pool import Pool
from servetune.tuner.backends.table import BACKENDS, BackendEntry
from servetune.tuner.config.capabilities import Capabilities
from servetune.tuner.search.serving import knobs
from servetune.tuner.trials.measurement import Environment, Measurement, RequestRecord
from servetune.tuner.trials.trial import Loaded

PAGES = knobs.Knob("page_size", "kv.page_size", lambda *_: [8, 32, 64], "graphs", "page size")
KV_TYPE = knobs.Knob("kv_dtype", "kv.dtype", lambda *_: ["fp8"], "graphs", "KV type")
PRECISION = knobs.Knob(
    "precision", "model.quantization", lambda *_: ["mxfp8", "nvfp4"], "reload", "precision"
)


class FormulaBackend(Backend):
    """It is fastest with pages of 32 tokens and MXFP8 weights, and cannot load NVFP4."""

    capabilities = Capabilities(varies=("kv.page_size", "model.*"), varies_live=("kv.*",))
    environment = Environment("formula", "cpu", "Modelled CPU", None, {"formula": "1.0"})

    def __init__(self):
        self.loads, self.configs = [], []

    def load(self, config):
        self.loads.append(config.model.quantization)
        if config.model.quantization == "nvfp4":
            raise BadInput("no NVFP4 here")
        return Loaded(prompts_digest="prompts")

    def measure(self, trial, progress, give_up_after_s=math.inf):
        config = trial.config
        self.configs.append(config)
        seconds = 1 + abs(math.log2(config.kv.page_size / 32)) + 1e-4 * (len(self.configs) % 3)
        seconds /= 2 if trial.loaded_config.model.quantization == "mxfp8" else 1
        requests = (RequestRecord([1] * 9, [2] * 9, 0, 0.1, seconds),) * config.workload.requests
        return Measurement(0, requests, None, None, None, self.environment, {}, 1, config.goodput)


@pytest.fixture
def declared():
    shipped = list(knobs.KNOBS)
    knobs.KNOBS += [PAGES, KV_TYPE, PRECISION]
    yield
    knobs.KNOBS[:] = shipped


@pytest.fixture
def formula(monkeypatch):
    backend = FormulaBackend()
    entry = BackendEntry(lambda _: backend.capabilities, lambda _: nullcontext(Pool([backend])))
    monkeypatch.setitem(BACKENDS, "formula", entry)
    return backend


def test_tune_finds_reports_and_exports_the_best_values(declared, formula, servetune, result):
    outcome = servetune("tune", "backend.name=formula", "draft=none", "search.trials=12", "out=run")
    assert outcome.code == 0, outcome.stderr
    found = result("run")
    assert found["space"] == {"page_size": [8, 16, 32, 64], "precision": ["none", "mxfp8", "nvfp4"]}
    assert (found["verdict"], found["best"]["page_size"], found["best"]["precision"]) == (
        "improved",
        32,
        "mxfp8",
    )
    assert "no NVFP4 here" in outcome.stderr
    assert "nvfp4" not in {trial["precision"] for trial in found["trials"]}
    assert (formula.loads.count("none"), formula.loads.count("mxfp8")) == (1, 1)
    assert len({(config.kv.dtype, config.graphs, config.engine) for config in formula.configs}) == 1
    best = yaml.safe_load(Path("run/best.yaml").read_text())
    assert (best["kv"]["page_size"], best["model"]["quantization"]) == (32, "mxfp8")

    # What reads the result needs neither declaration.
    del knobs.KNOBS[-3:], BACKENDS["formula"]
    assert servetune("report", "report.from=run", "out=again").code == 0
    page = Path("again/report.html").read_text()
    for text in (outcome.stdout, page, Path("again/report.md").read_text()):
        assert "page size 32; KV type float32; precision mxfp8" in " ".join(text.split())
        assert "Served by formula 1.0" in text
    assert '<th scope="col">page size</th>' in page
    assert servetune("export", "export.from=run", "export.target=vllm", "out=x").code == 0
    exported = yaml.safe_load(Path("x/vllm.yaml").read_text())
    assert (exported["block-size"], exported["quantization"]) == (32, "mxfp8")


def test_what_a_backend_does_not_declare_is_refused(formula, servetune):
    named = ["backend.name=formula", "draft=none"]
    servetune("measure", *named, "gates.max_memory_gb=1").assert_refused(
        "gates.max_memory_gb is not supported"
    )
    servetune("diagnose", *named).assert_refused("needs the counters")
    servetune("bench", "engine", *named).assert_refused("built-in runtime only")
    sides = ["compare.key=engine.max_batch", "compare.values=[4,8]"]
    servetune("compare", *named, *sides).assert_refused("backend=formula cannot vary engine.max_batch")


def test_our_own_runtime_runs_each_new_value(declared, servetune, checkpoints, result):
    small = [f"model.path={checkpoints('llama')}", "workload.max_tokens=4", "workload.requests=2"]
    only_new = ["search.max_batches=[]", "search.prefill_chunks=[]", "search.prune=false"]
    small += ["workload=synthetic", "workload.prompt_tokens=8"]
    outcome = servetune("tune", *small, *only_new, "search.trials=12", "search.confirm_repeats=2", "out=run")
    assert outcome.code == 0, outcome.stderr
    measured = [trial for trial in result("run")["trials"] if "metrics" in trial]
    assert {trial["page_size"] for trial in measured} == {8, 16, 32, 64}
    assert {trial["kv_dtype"] for trial in measured} == {"float32", "fp8"}
    assert {trial["precision"] for trial in measured} == {"none", "mxfp8", "nvfp4"}
