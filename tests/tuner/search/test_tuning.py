"""Whole studies on a modelled worker: what they try, the objectives and limits, and faults."""

import json
from pathlib import Path

import optuna
import pytest
import yaml

from modelled_host import GEMMS
from servetune.kernels.gemm.tiles import Tile
from servetune.kernels.shapes.gemm import Shape
from servetune.tuner.config.graph_lists import sglang_sizes
from servetune.tuner.search.tiles.space import shapes_to_tune, share_out
from servetune.tuner.stores.sqlite import sqlite_url

pytestmark = pytest.mark.thorough

QUICK = ["search.confirm_repeats=2", "search.finalists=1"]
MXFP8 = ["model.quantization=mxfp8", "search.tile_trials=8", "search.trials=2", *QUICK]
ONE_SHAPE = ["bench.shapes=[[4096,4096,1]]", "bench.rows=[16]", "gemm.tiles=null"]


def best(folder="run", name="best"):
    return yaml.safe_load(Path(folder, f"{name}.yaml").read_text())


def test_the_known_lists_come_first_and_the_winner_keeps_to_the_space(modelled, result):
    modelled("tune", "search.trials=14", "search.max_graphs=3", "search.finalists=3", "out=run")
    stored = result("run")
    lists = [trial["graphs"]["batch_sizes"] for trial in stored["trials"]]
    assert lists[:3] == [
        stored["config"]["graphs"]["batch_sizes"],
        stored["graphs"]["proposed"],
        sglang_sizes(64, 0),
    ]
    assert {trial["prefill_chunk"] for trial in stored["trials"]} == {512, 2048, 8192}
    assert {trial["max_batch"] for trial in stored["trials"]} == {6, 64}
    assert not stored["trials"][2]["in_space"]
    assert (stored["verdict"], best()["graphs"]["batch_sizes"][-1]) == ("improved", 12)
    assert len(best()["graphs"]["batch_sizes"]) <= 3
    searched = modelled.calls("measure")[:14]
    assert len(set(searched)) == 14
    assert len(modelled.calls("measure")) == 14 + 3 * 2 + 2 * 4


def test_limits_on_graphs_shape_the_list_and_rule_out_the_default(modelled, result):
    modelled("tune", "search.banned_sizes=[1,12]", "gates.max_graph_memory_mb=15.5", *QUICK, "out=run")
    stored, sizes = result("run"), best()["graphs"]["batch_sizes"]
    assert stored["confirmation"]["default"]["failed_gates"] == ["max_graph_memory_mb", "max_banned_sizes"]
    assert stored["graphs"]["proposed"] == sizes == [6, 13]


def test_a_limit_on_latency_wins_over_throughput(modelled, result):
    modelled(
        "tune", "gates.max_tpot_ms_p99=2", "gates.max_ttft_ms_p50=2", "search.trials=12", *QUICK, "out=run"
    )
    fastest = max(result("run")["trials"], key=lambda trial: trial["metrics"]["output_tok_s"])
    assert (fastest["feasible"], result("run")["verdict"]) == (False, "improved")
    assert (best()["engine"]["max_batch"], best()["engine"]["prefill_chunk"]) == (6, 512)


def test_when_nothing_is_feasible_it_says_which_limit_binds(modelled, result):
    outcome = modelled("tune", "gates.max_tpot_ms_p99=1.4", "gates.max_ttft_ms_p50=2", "out=run", code=3)
    binding = result("run")["binding"]
    assert (result("run")["verdict"], Path("run/best.yaml").exists()) == ("infeasible", False)
    assert (binding["name"], binding["value"], binding["miss"]) == (
        "max_tpot_ms_p99",
        pytest.approx(1.75),
        pytest.approx(0.25),
    )
    records = {limit["name"]: limit["failed"] == limit["trials"] for limit in binding["limits"]}
    assert records == {"max_tpot_ms_p99": True, "max_ttft_ms_p50": False}
    assert "max_tpot_ms_p99 binds" in outcome.stdout
    assert "has 1.75 against 1.4" in outcome.stderr


def test_goodput_is_the_objective_once_it_has_a_limit_even_if_the_default_has_none(modelled, result):
    modelled("tune", "goodput.ttft_ms=2", *QUICK, "out=run")
    stored = result("run")
    assert (stored["objective"], stored["verdict"]) == (["goodput_req_s"], "improved")
    assert [stored["confirmation"][side]["metrics"]["good_share"] for side in ("default", "tuned")] == [0, 1]
    assert best()["engine"]["prefill_chunk"] == 512


def test_the_pareto_front_is_measured_again_and_each_point_has_a_config(modelled, result, configs):
    outcome = modelled("tune", "search.objective=pareto", "search.trials=12", *QUICK, "out=run")
    front = result("run")["pareto"]
    totals, each = (
        [point["metrics"][name] for point in front] for name in ("output_tok_s_per_gpu", "user_tok_s")
    )
    assert (totals, each) == (sorted(set(totals), reverse=True), sorted(set(each)))
    assert {point["concurrency"] for point in front} == {1, 2, 4, 8, 12}
    assert not set(totals) & {t["metrics"]["output_tok_s_per_gpu"] for t in result("run")["trials"]}
    (last,) = configs("--config-dir", "run", "--config-name", front[-1]["config"])
    assert (last.workload.concurrency, best()["workload"]["concurrency"]) == (1, 12)
    assert "Pareto front" in outcome.stdout


def test_a_front_is_written_even_if_the_configured_load_is_infeasible(modelled, result):
    modelled.set(device="Modelled GPU")
    modelled("tune", "search.objective=pareto", "gates.max_tpot_ms_p99=1.3", *QUICK, "out=run", code=3)
    assert {point["concurrency"] for point in result("run")["pareto"]} == {1, 2}
    assert Path("run", best(name="pareto-1")["gemm"]["tiles"]).is_file()


def test_a_clear_loser_is_pruned(modelled, result, mlflow_runs):
    space = ["search.max_batches=[1]", "search.prefill_chunks=[]", "search.trials=4"]
    modelled("tune", *space, *QUICK, "out=run")
    assert result("run")["trials"][3]["pruned"] == "too slow"
    assert [run.info.status for run in mlflow_runs() if "pruned" in run.data.tags] == ["KILLED"]
    modelled("tune", *space, *QUICK, "search.prune=false", "out=whole")
    assert result("whole")["trials"][3]["metrics"]["output_tok_s"] > 0


@pytest.mark.parametrize(
    ("fault", "reason"), [("abort", "Aborted"), ("hang", "no progress"), ("raise", "ZeroDiv")]
)
def test_a_fault_costs_one_trial_and_its_reason_is_recorded(fault, reason, modelled, result, mlflow_runs):
    modelled.set(faults={"chunk 512": fault})
    modelled("tune", "search.trials=6", "worker.timeout_s=2", *QUICK, "out=run")
    (failure,) = (trial["failure"] for trial in result("run")["trials"] if "failure" in trial)
    assert reason in failure
    assert len(result("run")["trials"]) == 6
    assert [run.data.tags["failure"] for run in mlflow_runs() if run.info.status == "FAILED"] == [failure]
    storage = sqlite_url(Path("servetune-home/studies.db").resolve())
    study = optuna.load_study(study_name=f"{result('run')['study']['name']}/serving", storage=storage)
    assert [t.user_attrs["failure"] for t in study.trials if t.state.name != "COMPLETE"] == [failure]


def test_a_shape_is_timed_at_its_commonest_m_and_counts_all_of_its_launches():
    launches = shapes_to_tune([(Shape(1, 64, 32), 2)], {1: 1, 4: 5, 9: 3, 12: 1, 17: 0})
    assert launches == {Shape(4, 64, 32): 12, Shape(9, 64, 32): 8, Shape(17, 64, 32): 0}


def test_trials_are_shared_out_by_time_spent():
    assert share_out(
        26, {"a": 60, "b": 30, "c": 10, "unused": 0}, dict.fromkeys(["a", "b", "c", "unused"], 99)
    ) == {"a": 60, "b": 30, "c": 10, "unused": 4}
    assert share_out(10, {"a": 9, "b": 1}, {"a": 5, "b": 99}) == {"a": 5, "b": 15}


def test_tiles_get_effort_where_the_time_goes_and_are_never_timed_twice(modelled, result):
    modelled.set(device="Modelled GPU")
    modelled("tune", *MXFP8, "out=first")
    trials = {Shape(**found["shape"]).bucket(): found["trials"] for found in result("first")["tiles"]}
    assert set(trials) == {shape.at(m) for m in (8, 16) for shape, _ in GEMMS}
    assert (sum(trials.values()), max(trials, key=trials.get).n) == (4 * 8, 24576)
    assert trials[Shape(16, 24576, 4096)] > 2 * trials[Shape(16, 4096, 4096)]
    timed = modelled.calls("tile")
    assert len(set(timed[:32])) == 32
    modelled("tune", *MXFP8, "out=second")
    assert (modelled.calls("tile"), result("second")["tiles"]) == (timed, result("first")["tiles"])


def test_experts_are_tuned_stored_and_served_beside_linear_layers(modelled, result):
    modelled.set(device="Modelled GPU")
    settings = ["model.quantization=nvfp4", "bench.shapes=model", "bench.rows=[16]", "search.tile_trials=4"]
    assert "_grouped_mm" in modelled("bench gemm", *settings, "parallel.ep=4", "out=rank").stdout
    stored, timed = result("rank"), len(modelled.calls("tile"))
    assert (stored["shapes"], len(stored["grouped"]), timed > 8) == ([[4096, 4096, 1]], 1, True)
    shapes = [entry["shape"] for entry in json.loads(Path("rank/tiles.json").read_text())["entries"]]
    assert shapes == [
        {"m": 16, "n": 3072, "k": 2048, "weights": "nvfp4", "experts": 32, "picks": 0.5},
        {"m": 16, "n": 4096, "k": 4096},
    ]
    modelled("bench gemm", *settings, "gemm.tiles=rank/tiles.json", "out=again")
    assert (len(modelled.calls("tile")), result("again")["notes"]) == (timed, [])
    modelled("tune", *settings, "search.trials=1", "search.confirm_repeats=2", "out=tuned")
    assert {found["shape"]["experts"] for found in result("tuned")["tiles"]} == {0, 32}


def test_winners_that_slow_a_whole_step_are_not_kept(modelled, result):
    modelled.set(device="Modelled GPU", tuned_tiles_slow_a_step=True)
    assert "the given tiles stay" in modelled("tune", *MXFP8, "out=run").stderr
    assert json.loads(Path("run/tiles.json").read_text())["entries"] == []
    assert {found["kept"] for found in result("run")["tiles"]} == {False}


@pytest.mark.parametrize("change", [{"versions": {"triton": "4"}}, {"versions": {"gemm_kernel": "new"}}])
def test_under_other_versions_a_winner_is_only_a_starting_point(change, modelled, result):
    modelled.set(device="Modelled GPU")
    modelled("bench gemm", *ONE_SHAPE, "search.tile_trials=24", "out=old")
    modelled.set(device="Modelled GPU", **change)
    modelled("bench gemm", *ONE_SHAPE, "search.tile_trials=2", "out=new")
    (old,), (new,) = result("old")["tiles"], result("new")["tiles"]
    assert (new["trials"], new["tile"]) == (2, old["tile"])
    assert new["tuned_us"] < new["default_us"]
    modelled("bench gemm", "bench.shapes=[[6144,4096,1]]", *ONE_SHAPE[1:], "search.tile_trials=2", "out=near")
    assert result("near")["tiles"][0]["tile"] == old["tile"]


def test_a_table_from_elsewhere_is_checked_once_and_keeps_its_label(modelled, result):
    modelled.set(device="Other GPU")
    modelled(
        "bench gemm",
        "bench.shapes=[[4096,4096,1]]",
        "bench.rows=[8,16,32]",
        "search.tile_trials=6",
        "out=old",
    )
    table = json.loads(Path("old/tiles.json").read_text())
    wrong = str(Tile(**table["entries"][0]["tile"]))
    modelled.set(device="Modelled GPU", wrong_tile=wrong)
    modelled.log.write_text("")
    using = ["bench.shapes=[[4096,4096,1]]", "bench.rows=[16]", "gemm.tiles=old/tiles.json"]
    modelled("bench gemm", *using, "search.tile_trials=0", "out=checked")
    assert len(modelled.calls("tile")) == 3
    labelled, dropped = result("checked")["notes"]
    assert "3 tiles of gemm.tiles were not tuned here, but with device Other GPU" in labelled
    assert f"M=8 N=4096 K=4096 runs on its default tile, since {wrong} failed: WrongResult" in dropped
    modelled("bench gemm", *using, "search.tile_trials=3", "out=new")
    assert sum("M=32" in call for call in modelled.calls("tile")) == 1
    new = json.loads(Path("new/tiles.json").read_text())
    origins = {entry["shape"]["m"]: entry.get("tuned_with", new)["device"] for entry in new["entries"]}
    assert origins == {16: "Modelled GPU", 32: "Other GPU"}


@pytest.mark.parametrize("sampler", ["model", "tpe", "random"])
def test_a_tile_that_brings_the_worker_down_costs_one_trial(sampler, modelled, result, mlflow_runs):
    modelled.set(device="Modelled GPU", faults={"stream": "abort"})
    modelled("bench gemm", *ONE_SHAPE, "search.tile_trials=10", f"search.tile_sampler={sampler}", "out=run")
    trials = [run for run in mlflow_runs() if run.data.tags.get("stage") == "tile"]
    failed = [run.data.params["tile.design"] for run in trials if run.info.status == "FAILED"]
    assert failed == ["stream"] * sum("stream" in call for call in modelled.calls("tile")) != []
    assert (len(trials), result("run")["tiles"][0]["trials"]) == (10, 10 - len(failed))


def test_the_designs_to_search_can_be_named(modelled):
    modelled.set(device="Modelled GPU")
    modelled("bench gemm", *ONE_SHAPE, "search.tile_trials=5", "search.tile_designs=[stream]")
    assert [call.split()[3] for call in modelled.calls("tile")[:5]] == ["ring", *["stream"] * 4]


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        (["search.objective=goodput"], "goodput needs a limit"),
        (["search.concurrencies=[1,2]"], "search.objective=pareto"),
        (["workload.burstiness=0.5"], "needs workload.rate"),
        (["workload.rate=0"], "workload.rate:"),
        (["search.paddings=[]"], "search.paddings:"),
        (["search.sampler=grid"], "one of tpe, random"),
        (["search.tile_designs=[fast]"], "search.tile_designs:"),
        (["gates.max_memory_gb=-1"], "gates.max_memory_gb:"),
        (["graphs.batch_sizes=tgi"], "trtllm, vllm, sglang, all"),
        (["cluster.workers=2"], "need cluster.address"),
        (["cluster.address=head"], "HOST:PORT"),
        (["search.storage=mysql://db/studies"], "postgresql://"),
        (["tracking.uri=localhost:5000"], "http://HOST:5000"),
    ],
)
def test_bad_search_settings(arguments, fragment, servetune):
    servetune("tune", *arguments).assert_refused(fragment)
    assert not any(Path().iterdir())
