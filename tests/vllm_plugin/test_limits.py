"""The plugin's own rules. test_real_vllm.py holds them to vLLM itself."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from mock_scheduler import scheduler_of
from servetune.vllm_plugin import route
from servetune.vllm_plugin.limits import DRAFT_LENGTH, LONG_PREFILL, SEQUENCES, TOKENS, Limits, Refused
from servetune.vllm_plugin.names import LIVE_PATH, SECRET_HEADER


def test_nothing_is_imported_unless_it_is_asked_for():
    code = "import sys, servetune.vllm_plugin.entry as p; p.register(); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    loaded = {name for name in imported if name.startswith(("servetune.", "torch", "vllm"))}
    assert loaded == {f"servetune.vllm_plugin{name}" for name in ("", ".entry", ".names")}


@pytest.mark.parametrize(("release", "running"), [("0.26.0", 8), ("0.36.0", 1024)])
def test_limits_are_lowered_and_go_back(release, running):
    scheduler = scheduler_of(release)
    limits, before = Limits(scheduler, release), str(scheduler)
    limits.set({SEQUENCES: 8, TOKENS: 512, LONG_PREFILL: 256})
    assert (scheduler.max_num_running_reqs, getattr(scheduler, "max_num_active_reqs", 8)) == (running, 8)
    assert (scheduler.max_num_scheduled_tokens, scheduler.scheduler_config.long_prefill_token_threshold) == (
        512,
        256,
    )
    limits.set({})
    assert str(scheduler) == before


@pytest.mark.parametrize(
    "wanted", [{TOKENS: 8193}, {SEQUENCES: 0}, {SEQUENCES: "8"}, {"x": 1}, {DRAFT_LENGTH: 2}], ids=str
)
def test_what_needs_a_restart_is_refused_and_changes_nothing(wanted):
    scheduler = scheduler_of("0.36.0", drafts=3)
    before = str(scheduler)
    with pytest.raises(Refused):
        Limits(scheduler, "0.36.0").set({LONG_PREFILL: 64} | wanted)
    assert str(scheduler) == before


def test_other_internals_and_a_busy_scheduler_are_noticed():
    with pytest.raises(Refused, match="not as expected"):
        Limits(scheduler_of("0.26.0"), "0.36.0")
    with pytest.raises(Refused, match="still serving"):
        Limits(scheduler_of("0.26.0", unfinished=lambda: 1), "0.26.0").set({SEQUENCES: 1})
    assert DRAFT_LENGTH not in Limits(scheduler_of("0.26.0", drafts=3), "0.26.0").started


def test_the_route_is_there_only_with_its_secret(monkeypatch):
    async def echo(method, request):
        return request

    monkeypatch.setattr(FastAPI, "build_middleware_stack", FastAPI.build_middleware_stack)  # to be put back
    route.install("open sesame")
    app = FastAPI()
    app.state.engine_client = SimpleNamespace(engine_core=SimpleNamespace(call_utility_async=echo))
    answers = [
        TestClient(app).post(LIVE_PATH, json={"a": 1}, headers=headers)
        for headers in ({}, {SECRET_HEADER: "guess"}, {SECRET_HEADER: "open sesame"})
    ]
    assert ([answer.status_code for answer in answers], answers[2].json()) == ([404, 404, 200], {"a": 1})
