"""What a server did is held against what it was asked."""

import json
from pathlib import Path

import pytest

from server_fixtures import TOKENS, started
from servetune.runtime.scheduling.request import Request
from servetune.tuner.backends.servers.audit import audit
from servetune.tuner.backends.servers.clients import Exchange
from servetune.tuner.backends.servers.reply import Reply
from servetune.tuner.trials.measurement import RequestRecord

pytestmark = pytest.mark.thorough

FEW = ["workload.requests=4", "workload.ignore_eos=true"]


def codes(found):
    """The mock shares this process, and other tests its cores, so the client may really be starved."""
    return [warning["code"] for warning in found["warnings"] if warning["code"] != "busy_client"]


def streamed(chunks, tokens=32):
    """`chunks` are times in ms with the tokens that came then. It gives the reply and its warnings' codes."""
    reply = Reply(tokens)
    for number, (ms, count) in enumerate(chunks, 1):
        choice = {"text": " word" * count, "finish_reason": "length" if number == len(chunks) else None}
        reply.take({"choices": [choice]}, ms / 1e3)
    reply.take({"usage": {"completion_tokens": tokens, "prompt_tokens": 1}}, 1)
    exchange = Exchange(Request([1], tokens), 0, reply, RequestRecord([1], [], 0, 0, 0))
    return reply, [warning.code for warning in audit([exchange], "the server", caches_by_design=False)]


TRUE = [(100 + 10 * n, 1) for n in range(32)]


@pytest.mark.parametrize(
    "chunks",
    [
        TRUE,
        [(1, 0), *TRUE],  # an empty chunk opens the stream
        [*TRUE, (900, 0)],  # the finish reason comes by itself
        [(ms, int(ms >= 300)) for ms, _ in TRUE],  # hidden tokens, each in an empty chunk
        [(100, 1), *((140 + 40 * n, 4) for n in range(7)), (410, 3)],  # accepted drafts
    ],
)
def test_a_stream_that_shows_its_tokens_gives_the_true_times(chunks):
    reply, warned = streamed(chunks)
    assert (reply.first_token_at, reply.last_token_at, warned) == (0.1, 0.41, [])


@pytest.mark.parametrize(
    ("chunks", "code"),
    [
        ([(410, 32)], "buffered_stream"),
        ([(410 + n / 100, 1) for n in range(32)], "buffered_stream"),
        ([(250, 16), (410, 16)], "buffered_stream"),
        ([(100, 0), (200, 0), (250, 0), *TRUE[20:]], "hidden_tokens"),
    ],
)
def test_a_stream_that_hides_when_tokens_were_made_is_flagged(chunks, code):
    assert streamed(chunks)[1] == [code]


@pytest.mark.parametrize(
    ("quirk", "warned", "read", "made"),
    [
        ("none", [], 3, TOKENS),
        ("held-open", [], 3, TOKENS),
        ("finish eos_token", [], 3, TOKENS),
        ("finish MAX_TOKENS", [], 3, TOKENS),
        ("usage prompt_tokens 4", [], 3, TOKENS),  # a start token
        ("never-done", ["stream_left_open"], 3, TOKENS),
        ("one-chunk", ["buffered_stream"], 3, TOKENS),
        ("short stop", ["short_output"], 3, 8),
        ("short length", ["short_output"], 3, 8),
        ("usage completion_tokens 0", ["wrong_usage"], 3, TOKENS),
        ("usage completion_tokens 2", ["wrong_usage"], 3, TOKENS),
        ("usage prompt_tokens 1", ["prompt_changed"], 1, TOKENS),
        ("usage prompt_tokens 30", ["prompt_changed"], 3, TOKENS),
        ("cached", ["prefix_cached"], 3, TOKENS),
    ],
)
def test_figures_are_of_the_work_that_was_done(quirk, warned, read, made, ask, engine, result):
    ask("measure", f"backend.url={engine(drafts=0, quirk=quirk).url}", *FEW)
    found = result("run")
    metrics = found["metrics"]
    assert (codes(found), metrics["failed_requests"]) == (warned, 0)
    assert metrics["total_tok_s"] / metrics["output_tok_s"] == pytest.approx(1 + read / made)


@pytest.mark.parametrize(("status", "most_at_once"), [(429, 1), (503, 1), (429, 0)])
def test_a_refusal_is_a_failed_request_and_the_gate_decides(status, most_at_once, ask, engine, result):
    Path("p.jsonl").write_text(Path("p.jsonl").read_text() * 3)
    server = engine(drafts=0, step_s=0.02, most_at_once=most_at_once, busy_status=status)
    ask("measure", *server.at, code=3)
    assert (result("run")["metrics"]["failed_requests"] > 32, codes(result("run"))) == (
        True,
        ["failed_requests"],
    )
    ask("measure", *server.at, "gates.max_failed_requests=72", out="allowed")


@pytest.mark.parametrize(("name", "is_salted"), [("vllm", True), ("sglang", True), ("trtllm", False)])
def test_a_prefix_cache_cannot_learn_the_timed_prompts_from_the_warm_up(name, is_salted, ask, engine, result):
    server = engine(engine=name, drafts=0)
    ask("measure", *server.at, *FEW, "workload.warm_up=4")
    starts = [(body.get("cache_salt"), body["prompt"][0]) for body in server.bodies]
    assert not set(starts[:4]) & set(starts[4:])
    assert ("enable_block_reuse: false" in str(result("run")["notes"])) != is_salted
    assert codes(result("run")) == []


def test_a_started_server_is_warned_of_a_heads_short_context(ask, result):
    Path("head/config.json").write_text(json.dumps({"max_position_embeddings": 16}))
    ask("measure", *started(), "draft.path=head", *FEW)
    assert "head_context" in codes(result("run"))
