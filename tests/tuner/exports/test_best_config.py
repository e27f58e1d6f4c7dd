from pathlib import Path
from types import SimpleNamespace

import pytest

from servetune.tuner.config.sections.serving import GraphsConfig
from servetune.tuner.config.tree import Tree
from servetune.tuner.exports.native import best_yaml

BEST = ["--config-dir", "run", "--config-name", "best"]
GRAPHS = GraphsConfig(batch_sizes=(3, 7), padding=False)


@pytest.fixture
def saved(configs):
    Path("run").mkdir()
    Path("my ${model}").mkdir()
    Path("p.jsonl").write_text('{"prompt": "hi"}\n' * 5)
    (config,) = configs("model.path=my \\${model}", "workload.path=p.jsonl", "engine.max_batch=7")
    given = {"device": "auto", "model": {"dtype": "auto", "quantization": "mxfp8"}}
    given |= {"draft": {"name": "auto"}, "kv": {"dtype": "auto"}, "engine": {"prefill_graphs": "auto"}}
    given["search"] = dict.fromkeys(("objective", "max_batches", "prefill_chunks", "concurrencies"), "auto")
    given["workload"] = dict.fromkeys(("replay", "warm_up"), "auto")
    given |= {"context": dict.fromkeys(("tp", "ep", "attention_dp"), "auto"), "backend": {"name": "auto"}}
    given["search"] |= dict.fromkeys(("paddings", "where", "live"), "auto")
    given["capacity"] = dict.fromkeys(("max_requests", "trial_requests"), "auto")
    config = config.changed({"graphs.batch_sizes": GRAPHS.batch_sizes, "graphs.padding": GRAPHS.padding})
    Path("run/best.yaml").write_text(
        best_yaml(config, SimpleNamespace(as_given=Tree(given).get), "tiles.json")
    )
    return config


def test_it_gives_the_tuned_config_back(saved, configs):
    (config,) = configs(*BEST)
    assert config.model.path == str(Path("my ${model}").resolve())
    assert (config.graphs, config.gemm.tiles) == (GRAPHS, Path("run/tiles.json").resolve())
    assert (config.workload, config.engine, config.model.quantization) == (
        saved.workload,
        saved.engine,
        "mxfp8",
    )


def test_groups_and_keys_on_top_of_it_take_effect(saved, configs):
    groups = ["model=qwen3_8b", "workload=gsm8k", "draft=mha", "arm=disaggregated"]
    jobs = configs(*BEST, *groups, "graphs.batch_sizes=[1],[2,4]", "-m")
    assert [job.graphs.batch_sizes for job in jobs] == [(1,), (2, 4)]
    assert {(job.model.path, job.workload.name, job.engine.max_batch) for job in jobs} == {
        ("Qwen/Qwen3-8B", "gsm8k", 7)
    }
    assert {(job.draft.name, job.arm.name) for job in jobs} == {("mha", "disaggregated")}
    assert configs(*BEST, "experiment=ragged")[0].workload.length_spread == 0.75
    assert configs(*BEST, "goodput.ttft_ms=50")[0].search.objective == "goodput"
