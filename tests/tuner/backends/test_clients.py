"""Clients in several processes, and the warning when they cannot keep up."""

import asyncio
import json
import time
from pathlib import Path

import pytest

from server_fixtures import PROMPTS
from servetune.tuner.backends.servers.client_load import ClientLoad, client_warnings, watched

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("arrivals", [[], ["workload.rate=200"]], ids=len)
def test_processes_share_one_queue_and_one_limit_on_clients(arrivals, ask, engine, result):
    server = engine(by_request=True, step_s=0.005)
    ask("measure", *server.at, *arrivals, "backend.client_processes=3")
    outputs = [json.loads(line) for line in Path("run/outputs.jsonl").read_text().splitlines()]
    assert (
        [row["prompt_token_ids"] for row in outputs]
        == sorted(body["prompt"] for body in server.bodies)
        == PROMPTS
    )
    assert (server.most_live, result("run")["metrics"]["failed_requests"]) == (4, 0)


def test_a_server_that_fails_everything_ends_all_processes(ask, engine):
    Path("p.jsonl").write_text(Path("p.jsonl").read_text() * 9)
    outcome = ask("measure", *engine(faults={"all": "refuse"}).at, "backend.client_processes=2", code=1)
    assert "requests failed in a row" in outcome.stderr


def test_a_client_that_is_kept_from_its_core_is_noticed():
    async def starved():
        async with watched() as load:
            for _ in range(12):
                await asyncio.sleep(0.015)
                time.sleep(0.1)
            await asyncio.sleep(0.015)
        return load

    (warning,) = client_warnings([asyncio.run(starved())], ttft_s=0.1)
    assert (warning.code, "waited for a core" in warning.text) == ("busy_client", True)


@pytest.mark.parametrize(
    ("load", "is_warned"),
    [(ClientLoad(9, 8.5, 0), True), (ClientLoad(9, 4, 0.001), False), (ClientLoad(0.5, 0.5, 0.1), False)],
)
def test_only_a_client_that_limits_a_run_is_warned_of(load, is_warned):
    assert bool(list(client_warnings([ClientLoad(9, 1, 0), load], ttft_s=0.02))) == is_warned
