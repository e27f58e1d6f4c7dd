"""What every backend in the table must do. Another engine, and any at a URL, is the mock engine."""

import shlex
import sys
from contextlib import ExitStack

import pytest
from pydantic import TypeAdapter

import mock_engine
from servetune.tuner.analysis.metrics import derive
from servetune.tuner.backends.base import BackendRequest
from servetune.tuner.backends.table import BACKENDS, capabilities_of
from servetune.tuner.exports.engines import EXPORTERS
from servetune.tuner.trials.measurement import Measurement
from servetune.tuner.trials.trial import Trial

WORKLOAD = ["workload=synthetic", "workload.requests=4", "workload.prompt_tokens=9", "workload.max_tokens=12"]
WAYS = [
    pytest.param(name, has_url, id=f"{name}-{'running' if has_url else 'own'}")
    for name, entry in BACKENDS.items()
    for has_url in (False, True)
    if entry.capabilities(has_url).needs_url == has_url
]


@pytest.mark.parametrize(("name", "has_url"), WAYS)
def test_a_backend_does_what_it_declares(name, has_url, configs, checkpoints, heads):
    arguments = [
        f"backend={name}",
        f"model.path={checkpoints('llama')}",
        f"draft.path={heads / 'gqa'}",
        *WORKLOAD,
    ]
    with ExitStack() as stack:
        if has_url:
            # Our own server tells a request's drafts as vLLM does.
            speech = {"engine": "vllm", "by_request": True} if name == "servetune" else {"engine": name}
            server = stack.enter_context(mock_engine.running(**speech, drafts=3))
            arguments += [f"backend.url={server.url}", "backend.model=model"]
        elif name in EXPORTERS and not EXPORTERS[name].is_ours:
            arguments.append(f"backend.command={shlex.join([sys.executable, mock_engine.__file__])}")
        (config,) = configs(*arguments)
        declared = capabilities_of(config.backend)
        BACKENDS[name].check(config)
        (backend,) = stack.enter_context(BACKENDS[name].open(BackendRequest(config, "cpu"))).backends
        assert (backend.capabilities, backend.environment.backend) == (declared, name)
        assert backend.checkpoint(config.model).stored_as == "none"
        assert backend.load_once(config).prompts_digest
        run = backend.measure(Trial(config), lambda _: None)

        assert [(len(r.prompt_token_ids), r.output_length, r.failure) for r in run.requests] == [
            (9, 12, None)
        ] * 4
        assert all(0 <= r.sent_s <= r.first_token_s <= r.finished_s for r in run.requests)
        assert len(backend.texts(config.model, run)) == 4
        stored = TypeAdapter(Measurement)
        assert stored.validate_json(stored.dump_json(run)) == run
        metrics = derive(run)
        assert bool(metrics.get("acceptance_length")) == declared.counts_drafts
        assert ("memory_gb" in metrics) == declared.measures_memory
        costs = backend.size_costs(
            Trial(config.changed({"graphs.batch_sizes": [2]}), base=config), lambda _: None
        )
        assert bool(run.steps) == isinstance(costs, dict) == declared.times_graphs
        for key, value in {
            "engine.max_batch": 3,
            "workload.concurrency": 2,
            "arm.name": "disaggregated",
        }.items():
            assert (backend.cannot_vary(config, config.changed({key: value})) is None) == declared.can_vary(
                key
            )
            assert declared.can_vary(key) or declared.restarts_for(key)
