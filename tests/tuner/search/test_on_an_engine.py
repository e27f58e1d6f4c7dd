"""`tune` with every trial on a started engine. The mock's speed follows from its flags and variables."""

import json
import os
import subprocess
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from sqlalchemy import select, update

import forked
from server_fixtures import COMMAND, started
from servetune.tuner.analysis.gain import gain_over_starts
from servetune.tuner.config.schema import Config
from servetune.tuner.stores.database import Database
from servetune.tuner.stores.tables import studies

pytestmark = pytest.mark.thorough

# Each effect is several times the noise of a busy machine.
SMALL = ["workload.requests=4", "workload.max_tokens=2", "search.confirm_repeats=2", "search.finalists=1"]
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory"
GEARS = {"gear=2": 0.4, "gear=3": OUT_OF_MEMORY, "FAST_PATH=1": 0.3}
SPACE = [
    "+search.space.backend.args.gear=[1,3,2]",
    "+search.space.backend.env.FAST_PATH=[1]",
    "search.only_space=true",
]
LIMITS = {"max-num-batched-tokens=1024": 0.3, "max-num-seqs=3": 0.4}


def starts():
    return len(Path("pids").read_text().splitlines())


def best(folder="run"):
    return yaml.safe_load(Path(folder, "best.yaml").read_text())["backend"]


@pytest.mark.parametrize("name", ["vllm", "sglang", "trtllm"])
def test_the_best_flag_and_variable_are_found_and_exported_though_a_start_fails(
    name, ask, result, servetune, tmp_path
):
    ask("tune", *started(name, step_s=1, effects=GEARS), *SMALL, *SPACE, "search.trials=5")
    found = result("run")
    assert (found["verdict"], best()["args"], best()["env"]) == ("improved", {"gear": 2}, {"FAST_PATH": 1})
    (failed,) = (trial for trial in found["trials"] if "failure" in trial)
    assert (failed["backend.args.gear"], OUT_OF_MEMORY in failed["failure"]) == (3, True)
    assert found["server_starts"] == starts() == 5 + 4
    assert found["changes"] == {
        "flags": "--gear 2",
        "variables": {"FAST_PATH": "1"},
        "settings": {},
        "removed": [],
    }
    assert ("Flags to set: --gear 2" in Path("run/report.md").read_text(), found["warnings"]) == (True, [])
    assert {"max_batch", "prefill_chunk", "draft_length", "concurrency", "graphs"} <= found["best"].keys()

    assert servetune("export", "export.from=run", f"export.target={name}", "out=x").code == 0
    for program in ("vllm", "python3", "trtllm-serve"):
        (tmp_path / program).write_text('#!/bin/bash\necho "$FAST_PATH $*"')
        (tmp_path / program).chmod(0o755)
    launched = subprocess.check_output(
        ["x/launch.sh"], env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, text=True
    )
    assert (launched.startswith("1 "), launched.endswith("--gear 2\n")) == (True, True)
    assert not any("max" in key for key in yaml.safe_load(Path(f"x/{name}.yaml").read_text()))


@pytest.fixture
def long_prompts(ask):
    Path("p.jsonl").write_text(f"{json.dumps({'prompt_token_ids': [7] * 3000})}\n" * 4)


def test_live_limits_take_no_start_and_the_winner_is_confirmed_from_its_export(ask, long_prompts, result):
    ask("tune", *started(step_s=1, effects=LIMITS, release="0.26.0"), *SMALL, "search.trials=11")
    found = result("run")
    assert (found["verdict"], len(found["trials"])) == ("improved", 11)
    # Besides the baseline, only n-gram drafts need a start before the four that confirm.
    assert [trial["draft"] for trial in found["trials"]] == ["none"] * 10 + ["ngram"]
    assert found["server_starts"] == starts() == 2 + 4
    assert {"max-num-batched-tokens": 1024, "max-num-seqs": 3}.items() <= best()["args"].items()
    assert [trial["live"] for trial in found["trials"] if "metrics" in trial][:2] == [False, True]
    # A threshold is tried only under a token budget that leaves it something to cut.
    thresholds = {t["long_prefill"]: t["prefill_chunk"] for t in found["trials"] if t["long_prefill"]}
    assert thresholds.keys() == {512, 1024, 2048}
    assert all(budget is None or threshold < budget for threshold, budget in thresholds.items())
    sides = [found["confirmation"][side] for side in ("default", "tuned")]
    assert [(side["live"], side["starts"]) for side in sides] == [(False, 2)] * 2


def with_graphs(*batch_limits):
    """A batch limit of 3 gains, unless the graphs end at twice that, as they do by vLLM's own rule."""
    effects = {"max-num-seqs=3": 0.3, "graph_tokens=6": 8}
    space = f"+search.space.backend.args.max-num-seqs={json.dumps(batch_limits, separators=(',', ':'))}"
    engine = [*started(step_s=1, effects=effects, release="0.26.0"), "+backend.env.MOCK_GRAPHS=1"]
    return [*engine, *SMALL, space, "search.only_space=true"]


def test_a_lower_batch_limit_is_exported_with_the_graphs_that_its_live_trial_had(ask, result, servetune):
    arguments = [*with_graphs(3, 300), "search.study=mine", "search.trials=3"]
    for out in ("first", "run"):  # the second only recalls the trials
        ask("tune", *arguments, out=out)
        found = result(out)
        assert (found["verdict"], found["server_starts"], found["warnings"]) == ("improved", 5, [])
        assert found["changes"]["flags"] == "--max-cudagraph-capture-size 512 --max-num-seqs 3"
        assert {trial["max_batch"] for trial in found["trials"] if "pinned" in trial} == {3}
        assert best(out)["args"] == {"max-num-seqs": 3, "max-cudagraph-capture-size": 512}
    assert "max-num-seqs 3; max-cudagraph-capture-size 512" in Path("run/report.md").read_text()
    assert "would capture fewer CUDA graphs" in Path("run/report.html").read_text()
    assert servetune("export", "export.from=run", "export.target=vllm", "out=x").code == 0
    assert "--max-cudagraph-capture-size 512" in Path("x/launch.sh").read_text()


def test_the_graphs_are_those_of_the_server_that_was_started_with_room(ask, result):
    ask("tune", *with_graphs(3, 16), "+backend.args.max-num-seqs=2", "search.trials=3")
    assert result("run")["verdict"] == "improved"
    assert best()["args"] == {"max-num-seqs": 3, "max-cudagraph-capture-size": 32}


@pytest.mark.parametrize(
    "graphs",
    [
        "+backend.args.compilation-config={cudagraph_capture_sizes:[4,512]}",
        "+backend.args.max-cudagraph-capture-size=512",
        "+backend.args.gear=1",
    ],
)
@pytest.mark.exhaustive("max-cudagraph")
def test_no_graph_flag_is_added_where_it_is_refused_or_changes_nothing(graphs, ask, result):
    budget = "+search.space.backend.args.max-num-batched-tokens=[256]"
    ask("tune", *with_graphs(200 if "gear" not in graphs else 300), budget, graphs, "search.trials=4")
    found = result("run")
    assert [(trial["live"], "pinned" in trial) for trial in found["trials"][1:]] == [(True, False)] * 3
    assert "CUDA graphs" not in str(found["notes"])


@pytest.mark.parametrize(
    ("release", "more", "said"),
    [
        ("0.99.0", [], "known only in releases"),
        ("0.36.0", ["search.live=false"], ""),
    ],
)
def test_without_live_limits_every_trial_is_a_start(release, more, said, ask, long_prompts, result):
    ask("tune", *started(release=release), *SMALL, *more, "search.trials=2", "search.prune=false")
    found = result("run")
    assert (found["server_starts"], any(trial["live"] for trial in found["trials"])) == (2 + 4, False)
    assert said in str(found["notes"])


def test_trials_are_grouped_by_restart_and_a_higher_limit_shares_the_second_start(ask, result):
    space = ["+search.space.backend.args={max-num-seqs:[3,2,2048],gear:[2]}", "search.only_space=true"]
    ask(
        "tune",
        *started(step_s=1, effects=GEARS | LIMITS, release="0.36.0"),
        *SMALL,
        *space,
        "search.trials=7",
    )
    assert (best()["args"], result("run")["server_starts"]) == ({"gear": 2, "max-num-seqs": 3}, 2 + 4)
    assert 2048 in [trial["max_batch"] for trial in result("run")["trials"]]


def test_a_killed_study_leaves_no_server_and_resumes(ask, result):
    arguments = [
        *started(step_s=1, effects=GEARS),
        *SMALL,
        *SPACE,
        "search.trials=5",
        "workload.concurrency=4",
    ]
    command = forked.start("tune", *ask.shared, *arguments, "out=run")
    forked.wait_until(lambda: Path("pids").exists() and starts() == 4)
    command.kill()
    command.join()
    forked.wait_until(lambda: not any(map(forked.is_alive, Path("pids").read_text().split())), 20)
    ask("tune", *arguments)
    assert (result("run")["study"]["resumed"], best()["args"], starts()) == (True, {"gear": 2}, 5 + 4 + 1)


def test_our_runtimes_keys_make_its_export_the_base(ask, result):
    ask(
        "tune",
        *started(release="0.36.0"),
        *SMALL,
        "draft=none",
        "search.max_batches=[2]",
        "search.trials=2",
        "search.prune=false",
    )
    found = result("run")
    assert (best()["base"], found["server_starts"]) == ("export", 1 + 4)
    assert [(trial["max_batch"], trial["live"]) for trial in found["trials"]] == [(64, False), (2, True)]


def test_our_gemm_contends_on_tiles_for_the_engines_shapes_and_is_exported(
    ask, modelled, result, servetune, monkeypatch
):
    gpu = SimpleNamespace(id="0", name="Modelled GPU")
    monkeypatch.setattr("servetune.tuner.backends.servers.backend.visible_gpus", lambda: [gpu])
    modelled.set(device=gpu.name)
    engine = started(step_s=1, effects={"SERVETUNE_VLLM_GEMM=1": 0.2}, release="0.26.0")
    ask("tune", *engine, *SMALL, "model.quantization=mxfp8", "search.tile_trials=2", "search.trials=3")
    found, table = result("run"), Path("run/tiles.json").read_text()
    assert (best()["env"], found["warnings"]) == ({"SERVETUNE_VLLM_GEMM": 1}, [])
    assert [(tile["shape"]["m"], tile["shape"]["n"]) for tile in found["tiles"]] == [(4, 4096)]
    assert table in Path(f"run/servers/{found['server_starts'] - 2}/server.log").read_text()

    assert (
        "pip install --no-deps"
        in servetune("export", "export.from=run", "export.target=vllm", "out=x").stderr
    )
    assert "SERVETUNE_VLLM_GEMM=1 SERVETUNE_VLLM_TILES=tiles.json " in Path("x/launch.sh").read_text()
    assert Path("x/tiles.json").read_text() == table
    again = ["measure", "--config-dir", "run", "--config-name", "best"]
    assert (servetune(*again, "out=again").code, result("again")["warnings"]) == (0, [])
    servetune(*again, "model.quantization=none", "out=plain")
    assert [warning["code"] for warning in result("plain")["warnings"]] == ["gemm_unused"]


@pytest.mark.parametrize("name", ["mine", "null"])
def test_a_study_from_before_search_where_goes_on_as_a_shortlist(name, ask, modelled, result):
    arguments = ["model.path=model", *started(), "search.trials=2", *SMALL[2:], f"search.study={name}"]
    modelled("tune", *arguments, "format=1")
    with closing(Database(Path("servetune-home").resolve())) as database:
        ((conditions,),) = database.read(select(studies.c.conditions))
        for key in ("search.where", "search.only_space", "backend.base", "the server's environment"):
            del conditions["settings"][key]
        database.write(update(studies).values(conditions=conditions, finished=False))
    calls = modelled.entries(), starts()
    modelled("tune", *arguments, "out=run")
    assert (result("run")["environment"]["shortlist"], (modelled.entries(), starts())) == ("builtin", calls)


@pytest.mark.parametrize(
    ("overrides", "fragments"),
    [
        (["+backend.args.max-num-seq=4"], ["backend.args.max-num-seq:", "Did you mean max-num-seqs?"]),
        (["+search.space.backend.args.geer=[1,2]"], ["search.space.backend.args.geer:", "gear?"]),
        (["+backend.args.max-num-sesq=4", "backend.command=true"], ["looks misspelt"]),
        (["+search.space.backend.args.gear={low:9,high:1}"], ["is empty"]),
        (["+search.space.backend.args.gear=[]"], ["a list of 1 to"]),
        (["+search.space.backend.args.gear=3"], ["a list of 1 to"]),
        (["+search.space.backend.args.gear={low:0,high:9,log:true}"], ["low above 0"]),
        (["+search.space.gemm.backend=[native]"], ["backend=vllm cannot vary it"]),
        (["+search.space.workload.rate=[1,2]"], ["no serving setting"]),
        (["+search.space.kv.dtyp=[fp8]"], ["Did you mean kv.dtype?"]),
        (["+search.space.kv.dtype=[fp7]"], ["holds fp7"]),
        (["+search.space.backend.args.gear=[1]", "search.where=shortlist"], ["search.where=engine"]),
        (["backend.base=stock", "engine.max_batch=8"], ["engine.max_batch has no effect"]),
        (["+backend.args.port=1"], ["cannot be set"]),
        (["search.only_space=true"], ["needs search.space"]),
    ],
    ids=lambda value: value[0][:40],
)
def test_what_can_be_known_is_refused_before_any_start(overrides, fragments, ask):
    ask("tune", *started(), *overrides, code=None).assert_refused(*fragments)
    assert not Path("pids").exists()
    assert not Path("run").exists()


def test_compare_and_a_sweep_vary_the_engines_own_settings(ask, result):
    engine = [*started(step_s=0.5, effects=GEARS), *SMALL]
    ask("compare", *engine, "compare.key=backend.args.gear", "compare.values=[null,2]", "compare.repeats=2")
    assert result("run")["sides"][1]["config_difference"] == {"backend.args.gear": [None, 2]}
    ask("measure", "-m", *engine, "+backend.env.FAST_PATH=0,1", out="sweep")
    assert "Fastest that passes its gates: backend.env.FAST_PATH=1" in Path("sweep/report.html").read_text()


def test_a_secret_among_the_flags_or_variables_is_not_stored(ask):
    secrets = ["+backend.args.hf-token=madeup1", "+backend.env.HF_TOKEN=madeup2"]
    outcome = ask("measure", "-m", "backend=vllm", COMMAND, *secrets, *SMALL)
    assert not any(b"madeup" in file.read_bytes() for file in Path().rglob("*") if file.is_file())
    assert "madeup" not in outcome.stdout + outcome.stderr


@pytest.mark.parametrize(("between", "within"), [(0.05, 0.005), (0.02, 0.02), (0, 0.05)])
def test_the_interval_holds_the_truth_however_starts_and_repeats_vary(between, within):
    rng = np.random.default_rng(0)
    logs = rng.normal(0, between, (1000, 2, 2, 1)) + rng.normal(0, within, (1000, 2, 2, 2))
    gains = [gain_over_starts(one[0].ravel(), 1.1 * one[1].ravel(), 2) for one in np.exp(logs)]
    assert np.mean([gain.low <= 0.1 <= gain.high for gain in gains]) > 0.935
    assert np.mean([gain.mean for gain in gains]) == pytest.approx(0.1, abs=0.01)


def test_a_study_that_counted_other_gpus_is_stale(ask, monkeypatch):
    study = [*started(), *SMALL, "backend.args.tensor-parallel-size=2", *SPACE[:1], "search.trials=2"]
    study += ["search.study=kept"]
    with monkeypatch.context() as earlier:
        earlier.setattr(Config, "replica_gpus", Config.processes)
        ask("tune", *study)
    assert "stale, since gpu_count changed" in ask("tune", *study, out="again").stderr


@pytest.mark.exhaustive
def test_tuning_for_capacity_finds_the_faster_flag(ask, result):
    """A request holds one of four slots for 0.2 s, or for 0.08 s in gear 2."""
    server = started(slots=4, step_s=0.1, drafts=0, effects=GEARS)
    space = ["+search.space.backend.args.gear=[2]", "search.only_space=true", "search.trials=2"]
    goal = ["search.objective=capacity", "goodput.ttft_ms=400", "capacity.max_requests=200"]
    ask("tune", *server, *SMALL, *space, *goal, "capacity.demand=200")
    found = result("run")
    assert (found["verdict"], best()["args"]) == ("improved", {"gear": 2})
    assert found["saving"]["gpus"] > 0
    assert "only rank the trials" in Path("run/report.md").read_text()


@pytest.mark.exhaustive
def test_a_shortlist_for_capacity_is_sized_on_the_engine(ask, modelled, result):
    """Our runtime would hold 80 requests a second, and the engine's four slots serve 20 at most."""
    modelled.set(request_s=0.1)
    work = ["model.path=model", "draft=none", "engine.max_batch=8", *SMALL, "out=run"]
    goal = ["search.objective=capacity", "goodput.ttft_ms=400", "capacity.max_requests=200"]
    search = ["search.where=shortlist", "search.trials=1"]
    outcome = modelled("tune", *started(slots=4, step_s=0.1, drafts=0), *work, *goal, *search)
    found = result("run")
    assert found["capacity"]["rate"] < 40 < found["trials"][0]["metrics"]["capacity_req_s"]
    assert "the engine alone" not in outcome.stdout
