from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from servetune.runtime.scheduling.request import Round
from servetune.tuner.analysis.comparison import config_difference, metric_changes
from servetune.tuner.commands import compare
from servetune.tuner.config.sections.serving import BACKEND_VARIABLE
from servetune.tuner.trials.measurement import RequestRecord

pytestmark = pytest.mark.thorough

SMALL = ["workload=synthetic", "workload.requests=4", "workload.max_tokens=8", "compare.repeats=2"]


@pytest.fixture
def sides(servetune, monkeypatch):
    """The configs that a `compare` command line would set against each other."""

    def compose(*arguments):
        seen = []
        monkeypatch.setattr(compare, "run", lambda invocation: seen.extend(compare._variants(invocation)))
        outcome = servetune("compare", *arguments)
        assert outcome.code == 0, outcome.stderr
        return {name: variant.settled("cuda", "none") for name, variant in seen}

    return compose


def test_sides_take_turns_on_their_own_weights(servetune, checkpoints, heads, result, mlflow_runs, device):
    model = [f"model.path={checkpoints('llama')}", f"draft.path={heads / 'gqa'}"]
    variable = ["compare.key=model.quantization", "compare.values=[none,mxfp8]"]
    outcome = servetune("compare", *model, *SMALL, *variable, "gates.min_acceptance_length=1", "out=run")
    assert outcome.code == 0, outcome.stderr
    stored = result("run")
    plain, quantized = stored["sides"]
    assert quantized["config_difference"] == {"model.quantization": ["none", "mxfp8"]}
    assert 'model.quantization: "none" -> "mxfp8"' in outcome.stdout
    assert (plain["gemm"]["eager"], quantized["gemm"]["eager"]) == ("none", "native")
    assert (stored["metrics"], plain["change"], len(stored["gates"])) == (plain["metrics"], {}, 2)
    assert {"output_tok_s", "ttft_ms_p50", "tpot_ms_p50", "acceptance_length"} <= set(quantized["change"])
    speeds = [[repeat["output_tok_s"] for repeat in side["repeats"]] for side in (plain, quantized)]
    change = quantized["change"]["output_tok_s"]
    assert change["mean"] == pytest.approx(np.sqrt(np.prod(speeds[1]) / np.prod(speeds[0])) - 1)
    assert change["low"] < change["mean"] < change["high"]
    children = sorted((r for r in mlflow_runs() if "stage" in r.data.tags), key=lambda r: r.info.start_time)
    in_turns, for_memory = ["none", "mxfp8", "mxfp8", "none"], ["none", "mxfp8"]
    assert [run.data.params["model.quantization"] for run in children] == in_turns + for_memory


def test_a_group_is_a_variable_and_a_failed_floor_exits_with_3(servetune, checkpoints, heads, result):
    model = [f"model.path={checkpoints('llama')}", f"draft.path={heads / 'gqa'}"]
    variable = ["compare.key=arm", "compare.values=[aggregated,disaggregated]"]
    outcome = servetune("compare", *model, *SMALL, *variable, "gates.min_acceptance_length=5", "out=run")
    assert outcome.code == 3, outcome.stderr
    other = result("run")["sides"][1]
    assert other["config_difference"] == {"arm.name": ["aggregated", "disaggregated"]}
    assert other["metrics"]["transfer_bytes"] > 0
    assert other["change"]["acceptance_length"] == pytest.approx({"mean": 0, "low": 0, "high": 0})
    assert "arm=disaggregated: min_acceptance_length" in outcome.stderr


def test_the_backend_switch_preset(sides):
    (name, native), (_, tuned) = sides("experiment=backend_switch").items()
    assert (name, config_difference(native, tuned)) == (
        "gemm.backend=native",
        {"gemm.backend": ("native", "auto")},
    )
    assert (tuned.model.path, tuned.kv.dtype, tuned.workload.prompt_tokens) == ("Qwen/Qwen3-8B", "fp8", 8192)
    other = next(iter(sides("experiment=backend_switch", "model=llama3_1_8b").values()))
    assert "Llama" in other.model.path


def test_values_of_every_kind(sides):
    lists = sides(
        "compare.key=graphs.batch_sizes", "compare.values=[[1,2],[],auto]", "graphs.batch_sizes=[9]"
    )
    assert [config.graphs.batch_sizes[:3] for config in lists.values()] == [(1, 2), (), (1, 2, 4)]
    drafts = sides("compare.key=draft", "compare.values=[none,mha]", "draft=gqa")
    assert [config.draft.name for config in drafts.values()] == ["none", "mha"]
    schedules = sides("compare.key=draft.schedule", "compare.values=[null,[[4,5],[64,0]],[[64,2]]]")
    assert [config.draft.schedule for config in schedules.values()] == [None, ((4, 5), (64, 0)), ((64, 2),)]
    Path("conf").mkdir()
    Path("conf/mine.yaml").write_text(
        'defaults: [config, _self_]\ncompare: {key: gemm.tiles, values: [null, shipped, "l\'été (1).json"]}'
    )
    tables = sides("--config-dir", "conf", "--config-name", "mine")
    expected = [None, "shipped", Path("conf/l'été (1).json").resolve()]
    assert [config.gemm.tiles for config in tables.values()] == expected


@pytest.mark.parametrize(
    ("arguments", "fragments"),
    [
        ([], ["compare.key=", "compare.values="]),
        (["compare.key=draft", "compare.values=[mha]"], ["two or more"]),
        (["compare.key=draft", "compare.values=mha"], ["compare.values:", "a list"]),
        (["compare.key=gemm.backnd", "compare.values=[native,auto]"], ["Did you mean gemm.backend"]),
        (["compare.key=search.trials", "compare.values=[1,2]"], ["cannot be compared"]),
        (["compare.key=gemm.backend", "compare.values=[native,fast]"], ["gemm.backend: 'fast'"]),
        (["compare.key=draft", "compare.values=[mha,big]"], ["draft: 'big'", "gqa"]),
        (["compare.key=draft", "compare.values=[mha,1]"], ["draft"]),
        (["compare.key=kv.dtype", "compare.values=[fp8,{a:1}]"], ["compare.values:"]),
        (["compare.key=draft.schedule", "compare.values=[null,[[8,1],[4,2]]]"], ["draft.schedule"]),
        (["compare.key=gemm.tiles", "compare.values=[null,absent.json]"], ["absent.json cannot be read"]),
        (["compare.key=draft", "compare.values=[mha,gqa]", "gates.record=here"], ["gates.record"]),
    ],
)
def test_bad_input_is_refused_before_any_work(arguments, fragments, servetune):
    servetune("compare", *arguments).assert_refused(*fragments)
    assert not any(Path().iterdir())


def test_sides_that_cannot_be_matched_or_do_not_differ(servetune, checkpoints, monkeypatch):
    model = f"model.path={checkpoints('llama')}"
    unmatched = ["compare.key=workload.prompt_tokens", "compare.values=[8,9]"]
    servetune("compare", model, *SMALL, *unmatched).assert_refused("different requests", "measure -m")
    monkeypatch.setenv(BACKEND_VARIABLE, "native")
    masked = ["compare.key=gemm.backend", "compare.values=[native,auto]"]
    servetune("compare", model, *SMALL, *masked).assert_refused("the same config", BACKEND_VARIABLE)
    assert not any(Path().iterdir())


def modelled_run(rng, slowness, agreement):
    """Thirty requests that each agree with the head to a degree of their own."""
    requests = [
        RequestRecord(
            [1],
            [1] * 9,
            0,
            0.1 * slowness,
            slowness,
            index,
            tuple(Round(1, int(a), 0) for a in rng.binomial(3, p, 40)),
        )
        for index, p in enumerate(agreement)
    ]
    kv, goodput = SimpleNamespace(draft_bytes_per_token=1), SimpleNamespace(is_set=False)
    facts = {"draft_length": 3, "figures": {}, "gpus": 1, "is_of_a_server": False, "answers": ()}
    return SimpleNamespace(requests=requests, kv=kv, goodput=goodput, **facts)


def test_intervals_cover_the_true_changes_as_often_as_they_claim():
    rng, covered = np.random.default_rng(0), {"output_tok_s": 0, "tpot_ms_p50": 0, "acceptance_rate": 0}
    truth = {"output_tok_s": 0.25, "tpot_ms_p50": -0.2, "acceptance_rate": -0.1}
    for _ in range(100):
        agreement, drift = rng.uniform(0.3, 0.9, 30), rng.lognormal(0, 0.3, 3)
        first, other = (
            [modelled_run(rng, d * pace * rng.lognormal(0, 0.02), share * agreement) for d in drift]
            for pace, share in ((1, 1), (0.8, 0.9))
        )
        changes = metric_changes(first, other)
        for name in covered:
            covered[name] += changes[name].low < truth[name] < changes[name].high
        assert changes["acceptance_rate"].high < 0
    assert all(88 <= count < 100 for count in covered.values()), covered


def test_in_a_sweep_each_job_compares_and_says_if_the_variable_has_no_effect(servetune, checkpoints, result):
    variable = ["compare.key=gemm.backend", "compare.values=[native,auto]"]
    arguments = [f"model.path={checkpoints('llama')}", *SMALL, *variable, "out=sweep"]
    outcome = servetune("compare", "-m", "model.quantization=none,mxfp8", *arguments)
    assert outcome.code == 0, outcome.stderr
    plain, quantized = result("sweep/0"), result("sweep/1")
    assert (len(plain["notes"]), "no quantised layer" in plain["notes"][0], quantized["notes"]) == (
        1,
        True,
        [],
    )
    assert quantized["sides"][1]["config_difference"] == {"gemm.backend": ["native", "auto"]}
    assert quantized["sides"][1]["gemm"]["fallback"] == "the Triton GEMM needs a GPU"
