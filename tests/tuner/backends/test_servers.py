"""The external backend, against tests/support/mock_engine.py."""

import json
import os
import socket
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import forked
import mock_engine
import tiny_heads
from server_fixtures import PROMPTS, TOKENS, started
from servetune.tuner.analysis.acceptance import paired_units
from servetune.tuner.analysis.metrics import derive
from servetune.tuner.config.sections.limits import GoodputConfig
from servetune.tuner.trials.measurement import DraftCounts, Measurement, RequestRecord

pytestmark = pytest.mark.thorough


def assert_all_ended(starts):
    pids = Path("pids").read_text().split()
    assert len(pids) == 2 * starts
    forked.wait_until(lambda: not any(map(forked.is_alive, pids)), 20)


def true_rounds(prompts=PROMPTS, drafts=3):
    return [n for prompt in prompts for n in mock_engine.accepted_by_round(prompt, TOKENS, drafts, 0.7)]


def length_of(rounds):
    return pytest.approx(1 + sum(rounds) / len(rounds))


@pytest.mark.parametrize(
    ("name", "by_request"), [("vllm", False), ("vllm", True), ("sglang", True), ("trtllm", False)]
)
def test_tokens_and_acceptance_are_exact_with_several_tokens_in_a_chunk(
    name, by_request, ask, engine, result
):
    server = engine(engine=name, by_request=by_request)
    server.counts.update({"rounds": 777})  # from before
    ask("measure", *server.at)
    found, rounds = result("run"), true_rounds()
    assert found["metrics"]["acceptance_length"] == length_of(rounds)
    assert found["metrics"]["acceptance_rate"] == pytest.approx(sum(rounds) / len(rounds) / 3)
    assert found["acceptance"]["by_position"] == pytest.approx(
        [sum(n > i for n in rounds) / len(rounds) for i in range(3)]
    )
    assert found["acceptance"]["overall"]["length_interval"]
    assert found["metrics"]["total_tok_s"] / found["metrics"]["output_tok_s"] == pytest.approx(1 + 3 / TOKENS)
    assert (len(server.bodies), server.most_live) == (24 if by_request else 48, 4)
    assert (found["environment"]["backend"], found["environment"]["versions"][name]) == (name, "9.8.7")
    assert any("acceptance_length/SIZE" in note for note in found["notes"])
    outputs = [json.loads(line) for line in Path("run/outputs.jsonl").read_text().splitlines()]
    assert [row["prompt_token_ids"] for row in outputs] == PROMPTS
    assert outputs[0]["output_token_ids"] == (None if name == "trtllm" else list(range(100, 100 + TOKENS)))
    assert outputs[0]["text"].split() == [str(token) for token in range(100, 100 + TOKENS)]


def test_sglangs_counters_give_the_length_of_what_it_sent_and_its_gauge_is_not_used(ask, engine, result):
    ask("measure", *engine(engine="sglang").at)
    assert result("run")["metrics"]["acceptance_length"] == pytest.approx(
        24 * (TOKENS - 1) / len(true_rounds())
    )


def test_a_plain_openai_server_gets_plain_fields_and_its_key(ask, engine, result, monkeypatch):
    server = engine(key="s3cret")
    ask("measure", f"backend.url={server.url}", code=2).assert_refused("HTTP 401", "SERVETUNE_API_KEY")
    monkeypatch.setenv("SERVETUNE_API_KEY", "s3cret")
    ask("measure", f"backend.url={server.url}/v1/", "workload.temperature=0.5")
    assert not {"return_token_ids", "cache_salt"} & server.bodies[0].keys()
    assert server.bodies[0]["seed"] != server.bodies[1]["seed"]
    assert "acceptance_length" not in result("run")["metrics"]
    assert not any(b"s3cret" in file.read_bytes() for file in Path().rglob("*") if file.is_file())


def test_a_server_that_is_absent_or_has_another_model_is_refused(ask, engine):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        url = f"backend.url=http://127.0.0.1:{unlistening.getsockname()[1]}"
        ask("measure", url, code=2).assert_refused("backend.url:", "cannot be used")
    server = engine(model="org/other")
    ask("measure", *server.at, code=2).assert_refused("model.path:", "backend.model=org/other")
    ask("measure", *server.at, "backend.model=typo", code=2).assert_refused("Use one of org/other")
    assert not (server.bodies or Path("run").exists())


def test_every_kind_of_failure_is_counted_and_fails_the_gate(ask, engine, result, servetune):
    kinds = ["refuse", "stall", "error", "garbage", "cut", "drop", "abort", "uncounted"]
    server = engine(by_request=True, faults={str(3 + 2 * n): kind for n, kind in enumerate(kinds)})
    ask("measure", *server.at, "backend.timeout_s=1.5", "goodput.ttft_ms=1e6", code=3)
    metrics = result("run")["metrics"]
    assert (metrics["failed_requests"], metrics["good_share"]) == (8, pytest.approx(16 / 24))
    assert (metrics["ttft_ms_p99"], metrics["tpot_ms_p99"]) == (None, None)
    assert metrics["acceptance_length"] == length_of(
        true_rounds([p for p in PROMPTS if str(p[0]) not in server.behaviour.faults])
    )
    rows = [json.loads(line) for line in Path("run/outputs.jsonl").read_text().splitlines()]
    causes = [
        "HTTP 500",
        "no token came for 1.5 s",
        "preempted",
        "not a completion",
        "ended before",
        "",
        "'abort'",
        "no usage",
    ]
    assert all(cause in rows[2 + 2 * n]["failure"] for n, cause in enumerate(causes))
    assert "Do not deploy" in Path("run/report.md").read_text()


@pytest.mark.parametrize("failing", [[0], [1, 2, 3], [9], list(range(9))])
def test_a_failure_improves_no_metric_even_if_it_spares_the_server_its_longest_prompt(failing):
    """One client, and a request takes a millisecond for each token of its prompt and its output."""

    def metrics(failed):
        records, now = [], 0.0
        for index, prompt in enumerate([5000, *range(10, 19)]):
            first, end = now + prompt / 1e3, now + (prompt + 10) / 1e3
            served = RequestRecord([1] * prompt, [2] * 10, now, first, end, index, correct=True)
            records.append(
                replace(
                    served,
                    output_token_ids=[],
                    first_token_s=now,
                    finished_s=now,
                    correct=False,
                    failure="no",
                )
                if index in failed
                else served
            )
            now = records[-1].finished_s
        limits = GoodputConfig(ttft_ms=100, tpot_ms=None, latency_ms=None)
        return derive(Measurement(0, tuple(records), None, None, None, None, {}, 1, limits))

    healthy, broken = metrics([]), metrics(failing)
    for name in (
        "output_tok_s",
        "total_tok_s",
        "user_tok_s",
        "goodput_req_s",
        "good_share",
        "gsm8k_accuracy",
    ):
        assert (broken[name] or 0) <= healthy[name] * (1 + 1e-9), name
    for name in ("ttft_ms_p50", "ttft_ms_p99", "tpot_ms_p50", "tpot_ms_p99"):
        assert broken[name] is None or broken[name] >= healthy[name] * (1 - 1e-9), name


def test_a_server_that_fails_everything_ends_the_run(ask, engine):
    server = engine(faults={"all": "refuse"})
    assert "every request failed: HTTP 500" in ask("measure", *server.at, code=1).stderr
    many = ["workload=synthetic", "workload.path=null", "workload.requests=500"]
    assert "32 requests failed in a row" in ask("measure", *server.at, *many, code=1).stderr
    assert len(server.bodies) < 24 + 40


# The timed pass is requests 1 to 24, and each block has three.
@pytest.mark.parametrize("trouble", ["reset_at", "stranger_at"])
def test_counters_that_reset_or_count_others_cost_a_retry_or_a_block(trouble, ask, engine, result):
    ask("measure", *engine(**{trouble: (10, 32)}).at)
    assert result("run")["metrics"]["acceptance_length"] == length_of(true_rounds())
    ask("measure", *engine(**{trouble: (32, 35)}).at, out="twice")
    assert result("twice")["metrics"]["acceptance_length"] == length_of(
        true_rounds(PROMPTS[:6] + PROMPTS[9:])
    )
    assert any("leaves out 1 of 8 blocks" in note for note in result("twice")["notes"])
    # From zero, a reset leaves no counter lower than it was at the start.
    ask(
        "measure",
        *engine(**{trouble: (14,)}).at,
        "backend.blocks=1",
        "gates.min_acceptance_length=1",
        out="one",
        code=3,
    )
    assert result("one")["gates"][0]["value"] is None


def test_blocks_are_paired_with_a_reference_that_counts_by_request(ask, engine, result):
    ask("measure", *engine(by_request=True).at, out="reference")
    ask("measure", *engine().at, "gates.reference=reference")
    gate = result("run")["gates"][-1]
    assert (gate["name"], gate["value"], result("run")["provisional"]) == (
        "acceptance_length",
        gate["reference"],
        False,
    )
    ask("measure", *engine(accepts=0.5).at, "gates.reference=reference", out="worse", code=3)
    other = ask("measure", *engine(drafts=2).at, "gates.reference=reference", out="other", code=3)
    assert "draft_length is 2.000, and its limit is 3.000" in other.stderr


def test_units_are_the_smallest_that_both_sides_counted():
    def side(*spans):
        tallies = {first: DraftCounts(count, 2 * count, 0, (), count) for first, count in spans}
        return [RequestRecord([], [], 0, 0, 0, n, tally=tallies.get(n)) for n in range(10)]

    units = paired_units(
        side((0, 2), (2, 2), (4, 2), (8, 2)), side((0, 3), (3, 1), (4, 1), (5, 1), (6, 2), (8, 2))
    )
    assert {unit: list(counts) for unit, counts in units.items()} == {
        0: [12, 4, 12, 4],
        4: [6, 2, 6, 2],
        8: [6, 2, 6, 2],
    }


@pytest.mark.parametrize("name", ["vllm", "sglang", "trtllm"])
def test_a_slow_server_is_started_from_the_export_waited_for_and_stopped(name, ask, result):
    behaviour = {"start_s": 0.5, "loading_s": 0.5, "by_request": name == "sglang"}
    ask("measure", *started(name, **behaviour), "draft.path=head", "draft.length=2", "backend.version=1.4")
    assert result("run")["metrics"]["acceptance_length"] == length_of(true_rounds(drafts=2))
    assert sorted(file.name for file in Path("run/servers/0").iterdir()) == sorted(
        ["server.log", f"{name}.yaml"]
    )
    assert_all_ended(1)


@pytest.mark.parametrize(
    ("behaviour", "limit", "message"),
    [
        ({"start_s": 600}, 2, "not ready after 2 s (backend.start_timeout_s)"),
        ({"start_s": "no number"}, 600, "ended with status 1 (TypeError"),
        ({"crash_at": 9}, 600, "ended with status 70 (RuntimeError: CUDA error: an illegal memory access)"),
    ],
    ids=["never ready", "crash at start", "crash in mid-run"],
)
def test_a_started_server_that_fails_is_explained_and_leaves_no_process(behaviour, limit, message, ask):
    outcome = ask("measure", *started(**behaviour), f"backend.start_timeout_s={limit}", code=1)
    assert message in outcome.stderr
    assert outcome.stderr.strip().endswith("run/servers/0/server.log")
    assert not Path("run/result.json").exists()
    assert_all_ended(1)


@pytest.mark.parametrize("signal", [9, 15])
def test_a_server_does_not_outlive_a_tuner_that_is_killed(signal, ask):
    command = forked.start("measure", *ask.shared, *started(faults={"all": "stall"}))
    forked.wait_until(lambda: Path("pids").exists() and Path("pids").read_text())
    os.kill(command.pid, signal)
    command.join()
    assert_all_ended(1)


def test_compare_starts_a_server_for_each_run_and_refuses_what_the_engine_cannot_tell_apart(ask, result):
    shared = [*started(), "draft.path=head", "compare.repeats=2"]
    for key, values in (("draft.kv", "[separate,unified]"), ("graphs.padding", "[true,false]")):
        refused = ask("compare", *shared, f"compare.key={key}", f"compare.values={values}", code=2)
        refused.assert_refused("vLLM gets the same settings for both")
    ask("compare", *shared, "compare.key=draft.length", "compare.values=[1,3]")
    lengths = [side["metrics"]["acceptance_length"] for side in result("run")["sides"]]
    assert lengths == [length_of(true_rounds(drafts=1)), length_of(true_rounds())]
    assert result("run")["sides"][1]["change"]["acceptance_length"]["low"] > 0.2
    assert_all_ended(4)


def test_of_two_running_servers_the_one_that_fails_requests_is_never_the_choice(ask, engine):
    slow, hasty = engine(drafts=0, step_s=0.004), engine(drafts=0, step_s=0, faults={"3": "refuse"})
    refused = ask("compare", *slow.at, "compare.key=engine.max_batch", "compare.values=[8,16]", code=2)
    refused.assert_refused("keeps the settings that it was started with")
    values = f"compare.values=['{slow.url}','{hasty.url}']"
    ask("compare", *slow.at, "compare.key=backend.url", values, "compare.repeats=2", code=3)
    assert Path("run/report.md").read_text().startswith(f"**Keep backend.url={slow.url}")


def test_diagnose_finds_the_graph_sizes_of_a_started_engine(ask, result):
    ask("diagnose", *started(collapses_up_to=2), "draft.path=head", "workload.concurrency=2")
    found = result("run")
    assert (found["cause"], found["remedy"][0]) == (
        "graphs.batch_sizes",
        "graphs.batch_sizes=[4,8,16,24,32,40,48,56,64]",
    )
    assert set(found["untested"]) == {"padded or exact", "draft KV path", "arm"}


def test_on_a_running_server_diagnose_and_tune_vary_the_clients(ask, engine, result):
    server = engine(by_request=True, collapses_up_to=2, step_s=0.002)
    ask("diagnose", *server.at, "workload.concurrency=1", "workload.requests=12")
    assert result("run")["remedy"] == ["workload.concurrency=64"]
    assert "graph or eager" in result("run")["untested"]
    ask("tune", *server.at, "workload.rate=5", out="open", code=2).assert_refused("keeps its settings")
    ask("tune", *server.at, "workload.concurrency=8", "workload.requests=16", out="front")
    feasible = {trial["concurrency"]: trial["feasible"] for trial in result("front")["trials"]}
    assert (feasible[8], feasible[2], feasible[1]) == (True, False, False)
    assert {point["concurrency"] for point in result("front")["pareto"]} <= {4, 8}


@pytest.mark.parametrize("shortlist", ["search.where=shortlist", "format=1"])
def test_our_runtime_makes_the_shortlist_and_the_engine_decides(
    shortlist, ask, modelled, result, mlflow_runs, servetune
):
    """The modelled worker gains from another graph list, and the engine holds the contest between them."""
    arguments = ["model.path=model", "search.trials=5", "search.finalists=1", "search.confirm_repeats=2"]
    arguments.append(shortlist)
    modelled(
        "tune", *arguments, "graphs.batch_sizes=[64]", *started(), "gates.max_tpot_ms_p50=1e5", "out=run"
    )
    found = result("run")
    assert (found["environment"]["backend"], found["environment"]["shortlist"]) == ("vllm", "builtin")
    assert len(modelled.calls("measure")) == 5
    assert found["metrics"]["failed_requests"] == 0
    backends = {(run.data.tags.get("stage"), run.data.tags["environment.backend"]) for run in mlflow_runs()}
    assert backends == {(None, "vllm"), ("default", "builtin"), ("serving", "builtin"), ("confirm", "vllm")}
    lists = [
        yaml.safe_load(Path(f"run/servers/{n}/vllm.yaml").read_text())["compilation-config"] for n in range(4)
    ]
    tuned = found["confirmation"]["tuned"]["graphs"]["batch_sizes"]
    assert [sizes["decode_cudagraph_capture_request_sizes"] for sizes in lists] == [[64], tuned, tuned, [64]]
    assert_all_ended(4)
    assert servetune("export", "export.from=run", "export.target=vllm").code == 0


def test_an_engine_that_accepts_fewer_drafts_than_our_runtime_is_infeasible(
    servetune, checkpoints, heads, result
):
    paths = [
        f"model.path={checkpoints('llama')}",
        f"draft.path={heads / 'gqa'}",
        "workload.path=learnt.jsonl",
    ]
    paths += [
        "search.where=shortlist",
        "workload.ignore_eos=true",
        f"workload.max_tokens={tiny_heads.TOKENS}",
    ]
    Path("learnt.jsonl").write_text(
        "".join(json.dumps({"prompt_token_ids": p}) + "\n" for p in tiny_heads.PROMPTS)
    )
    outcome = servetune(
        "tune", *paths, *started(accepts=0), "search.trials=1", "search.draft_lengths=[]", "out=run"
    )
    assert (outcome.code, result("run")["verdict"]) == (3, "infeasible"), outcome.stderr
    assert (result("run")["binding"]["name"], result("run")["metrics"]["acceptance_length"]) == (
        "acceptance_length",
        1,
    )
    assert result("run")["trials"][0]["feasible"]
    assert_all_ended(1)


def test_a_second_turn_holds_the_first_answer_even_from_a_server_that_sends_only_text(
    servetune, engine, checkpoints
):
    from transformers import AutoTokenizer

    server = engine(engine="trtllm", drafts=0, model=checkpoints("llama").name)
    small = ["workload=mt_bench", "workload.requests=2", "workload.max_tokens=5", "workload.concurrency=1"]
    outcome = servetune(
        "measure", f"model.path={checkpoints('llama')}", *server.at, *small, "workload.warm_up=0"
    )
    assert outcome.code == 0, outcome.stderr
    second = AutoTokenizer.from_pretrained(checkpoints("llama")).decode(server.bodies[1]["prompt"])
    assert (len(server.bodies), " 100 101 102 103 104" in second) == (4, True)
