"""Which config of a run is exported, and what the export repeats of that run."""

import json
from pathlib import Path

import yaml


def written(folder, name="vllm.yaml"):
    return yaml.safe_load(Path(folder, name).read_text())


def test_a_comparison_exports_its_winner_or_the_side_that_is_named(modelled, servetune, result):
    modelled("compare", "compare.key=engine.max_batch", "compare.values=[1,12,2]", "out=run")
    export = ["export", "export.from=run", "export.target=vllm"]
    assert "measured engine.max_batch=12" in servetune(*export, "out=best").stdout
    assert servetune(*export, "export.config=side-2", "out=named").code == 0
    assert [written(folder)["max-num-seqs"] for folder in ("best", "named")] == [12, 2]
    source = written("named", "provenance.json")["source"]
    assert source["side"] == "engine.max_batch=2"
    assert source["metrics"]["output_tok_s"] == result("run")["sides"][2]["metrics"]["output_tok_s"]
    servetune(*export, "export.config=side-3", "out=x").assert_refused("has no side-3", "side-0, side-1")


def test_a_side_with_a_fault_is_never_exported(modelled, servetune):
    modelled("compare", "compare.key=fault", "compare.values=[drop_draft_kv,none]", "out=run")
    export = ["export", "export.from=run", "export.target=vllm", "out=x"]
    servetune(*export, "export.config=side-0").assert_refused("fault=drop_draft_kv", "never exported")
    assert "measured fault=none" in servetune(*export).stdout


def test_every_file_repeats_the_runs_warnings_with_unconfirmed_first(modelled, servetune, result):
    modelled("measure", "out=run")
    warnings = [{"code": "short_output", "text": "Too short."}, {"code": "unconfirmed", "text": "A leader."}]
    Path("run/result.json").write_text(json.dumps(result("run") | {"warnings": warnings}))
    outcome = servetune("export", "export.from=run", "export.target=vllm", "out=x")
    for shown in (outcome.stdout, Path("x/vllm.yaml").read_text(), Path("x/launch.sh").read_text()):
        assert shown.index("WARNING: A leader. (unconfirmed)") < shown.index("WARNING: Too short.")
    assert written("x", "provenance.json")["source"]["warnings"] == warnings
