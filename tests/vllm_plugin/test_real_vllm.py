"""A real vLLM 0.36 on the CPU, started from our export. `make test-vllm` installs it and runs this."""

import json
import os
import urllib.error
import urllib.request
from contextlib import closing
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from prometheus_client.parser import text_string_to_metric_families

from folders import SUPPORT
from servetune.runtime.base.errors import BadInput
from servetune.tuner.analysis.acceptance import pooled
from servetune.tuner.backends.base import BackendRequest
from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.backends.servers.backend import ServerBackend
from servetune.tuner.backends.table import capabilities_of
from servetune.tuner.processes.worker import Worker
from servetune.tuner.search.engine.graph_limit import with_its_servers_graphs
from servetune.tuner.search.engine.knobs import engine_knobs
from servetune.tuner.search.serving.knobs import default_settings
from servetune.tuner.trials.measurement import Measurement
from servetune.tuner.trials.trial import SharedServer, Trial
from servetune.vllm_plugin.limits import DRAFT_LENGTH, LONG_PREFILL, SEQUENCES, TOKENS
from servetune.vllm_plugin.names import LIVE_PATH
from tiny_heads import PROMPTS

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("vllm")]

ON_A_CPU = {
    "PYTHONPATH": str(SUPPORT / "vllm_on_cpu"),
    **dict.fromkeys(("TORCHDYNAMO_DISABLE", "OMP_NUM_THREADS", "VLLM_NO_USAGE_STATS", "HF_HUB_OFFLINE"), 1),
    **{"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"},
}
FLAGS = {
    "enforce-eager": True,
    "kv-cache-memory-bytes": 50_000_000,
    "compilation-config.custom_ops": ["none"],
}


@pytest.fixture
def config(configs, tmp_path):
    Path("p.jsonl").write_text(
        "".join(json.dumps({"prompt_token_ids": (p * 9)[:40]}) + "\n" for p in PROMPTS[:2])
    )
    (config,) = configs(
        *(
            "backend=vllm",
            f"backend.command={os.environ['SERVETUNE_TEST_VLLM']} serve",
            "backend.version=0.36.0",
        ),
        *("workload.path=p.jsonl", "workload.max_tokens=6", "workload.ignore_eos=true", "workload.warm_up=0"),
        *("engine.max_batch=4", "engine.prefill_chunk=240", "kv.page_size=32", "kv.memory_fraction=0.2"),
        *("graphs.batch_sizes=[]", "out=run"),
    )
    snapshot_download(config.model.path, allow_patterns=["*.json", "*.safetensors"])  # vLLM runs offline
    flags = FLAGS | {"dtype": "float32", "max-model-len": 256}
    return config.changed(
        {"backend.args": flags, "backend.env": ON_A_CPU | {"VLLM_CACHE_ROOT": str(tmp_path)}}
    )


@pytest.fixture
def backend(config):
    with closing(ServerBackend(BackendRequest(config, "cpu"), capabilities_of(config.backend))) as opened:
        opened.load_once(config)
        yield opened


def test_its_own_argument_code_refuses_what_cannot_start(backend, config):
    assert backend.refusal(config) is None
    assert "max_num_seqs" in backend.refusal(config.changed({f"backend.args.{TOKENS}": 2}))
    assert "fp7" in backend.refusal(config.changed({"backend.args.kv-cache-dtype": "fp7"}))
    with pytest.raises(BadInput, match="Did you mean stream-interval"):
        backend.check_flags(config.changed({"backend.args.stream-intervall": 2}), "backend.args")
    assert backend.starts == 0


def test_a_live_trials_export_has_the_largest_graph_of_its_server(config):
    environment = config.backend.env | {"STAND_IN_PLATFORM": "h100.H100"}
    stock = config.changed(
        {"backend.base": "stock", "backend.args": {}, "backend.env": environment}
        | {"draft.name": "none", "model.dtype": "bfloat16", "kv.dtype": "bfloat16"}
    )
    with closing(ServerBackend(BackendRequest(stock, "cpu"), capabilities_of(stock.backend))) as backend:
        backend.load_once(stock)

        def exported(flags, **knobs):
            """Its largest graph without and with what is pinned, and whether anything is."""
            started = stock.changed({"backend.args": flags})
            settings = default_settings(started, engine_knobs(started)).with_values(knobs)
            whole = with_its_servers_graphs(settings, started, SharedServer(started, knobs), backend)
            sizes = (backend.graph_tokens(each.applied_to(started)) for each in (settings, whole))
            return (*sizes, bool(whole.pinned))

        assert exported({}, max_batch=21, prefill_chunk=512) == (40, 512, True)
        assert exported({}, max_batch=8, prefill_chunk=256) == (16, 256, True)
        assert exported({SEQUENCES: 64}, max_batch=8) == (16, 128, True)
        assert exported({}, max_batch=256) == (512, 512, False)
        assert exported({}, prefill_chunk=256) == (256, 256, False)
        listed = {"cudagraph-capture-sizes": [8, 512, 2048]}
        assert exported(listed, max_batch=8, prefill_chunk=1024) == (512, 512, False)
        assert exported({"enforce-eager": True}, max_batch=8) == (0, 0, False)


def test_live_changes_show_in_its_counters(backend, config):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def url():
        (port,) = (
            line.split()[1]
            for line in Path("run/servers/0/vllm.yaml").read_text().splitlines()
            if line.startswith("port")
        )
        return f"http://127.0.0.1:{port}"

    def counter(name):
        families = text_string_to_metric_families(opener.open(f"{url()}/metrics").read().decode())
        return sum(
            sample.value for family in families for sample in family.samples if sample.name == f"vllm:{name}"
        )

    def run(limits):
        outcome = backend.measure(Trial(config, server=SharedServer(config, limits)), lambda _: None)
        assert isinstance(outcome, Measurement), outcome
        return outcome

    def rise(limits, *names):
        before = list(map(counter, names))
        assert [request.output_token_ids for request in run(limits).requests] == answers
        return [counter(name) - was for name, was in zip(names, before, strict=True)]

    first = run({})
    answers = [request.output_token_ids for request in first.requests]
    assert first.server.limits.started == {SEQUENCES: 4, TOKENS: 256, LONG_PREFILL: 0, DRAFT_LENGTH: 3}
    with pytest.raises(urllib.error.HTTPError, match="404"):
        opener.open(url() + LIVE_PATH, b"{}")

    drafts = "spec_decode_num_drafts_total", "spec_decode_num_draft_tokens_total"
    rounds, drafted = rise({DRAFT_LENGTH: 1}, *drafts)
    assert drafted == rounds > 0
    rounds, drafted = rise({}, *drafts)
    assert drafted > 2 * rounds

    # Without drafts a step makes one token of each running request, and a prompt's chunks come before it.
    plain = {DRAFT_LENGTH: 0}
    (together,), (in_turn,) = (
        rise(plain | more, "iteration_tokens_total_count") for more in ({}, {SEQUENCES: 1})
    )
    assert (together <= 8, in_turn) == (True, 12)
    assert rise(plain | {TOKENS: 8}, "iteration_tokens_total_count")[0] >= together + 4
    assert backend.starts == 1


def test_it_drafts_ngrams_as_we_do_and_agrees_with_our_logits(config):
    changes = {"draft.name": "ngram", "workload.max_tokens": 24, "probes.logit_requests": 2}
    config = config.changed(changes)
    with closing(ServerBackend(BackendRequest(config, "cpu"), capabilities_of(config.backend))) as backend:
        backend.load_once(config)
        theirs = backend.measure(Trial(config), lambda _: None)
    assert isinstance(theirs, Measurement), theirs
    assert theirs.figures["logit_agreement"] == 1
    config = config.changed({"backend.name": "builtin", "probes.logit_requests": 0})
    with closing(BuiltinBackend(Worker(config.kernel_cache), config.worker.timeout_s)) as backend:
        backend.claim_device("cpu")
        backend.load(config)
        ours = backend.measure(Trial(config), lambda _: None)
    assert [r.output_token_ids for r in ours.requests] == [r.output_token_ids for r in theirs.requests]
    # Its steps without a match count as rounds, so only the accepted tokens compare.
    by_us, by_vllm = (pooled(run.requests, 3) for run in (ours, theirs))
    accepted = by_us.rounds * (by_us.length - 1)
    assert 20 < accepted == pytest.approx(by_vllm.rounds * (by_vllm.length - 1), rel=0.1)


def test_it_starts_with_a_schedule(backend, config):
    scheduled = config.changed({"draft.schedule": [[2, 3], [3, 1], [4, 0]]})
    assert backend.refusal(scheduled) is None
    run = backend.measure(Trial(scheduled, base=config), lambda _: None)
    assert isinstance(run, Measurement), run
    assert "num_speculative_tokens_per_batch_size" in Path("run/servers/0/vllm.yaml").read_text()


def test_bench_engine_times_it_beside_ours(servetune, result, tmp_path):
    """A wrapper gives it the stand-ins, and the settings that a CPU needs."""
    variables = " ".join(f"{name}={value}" for name, value in ON_A_CPU.items())
    python, wrapper = Path(os.environ["SERVETUNE_TEST_VLLM"]).with_name("python"), tmp_path / "python"
    wrapper.write_text(f'#!/bin/sh\nshift\n{variables} exec {python} {SUPPORT}/vllm_on_cpu/as_peer.py "$@"')
    wrapper.chmod(0o755)
    sizes = (
        "bench.batches=[2]",
        "bench.decode_prompt=8",
        "bench.decode_outputs=[2,40]",
        "bench.mixed_requests=3",
    )
    sizes += (
        "bench.mixed_concurrency=2",
        "bench.mixed_prompt=20",
        "bench.mixed_output=3",
        "engine.max_batch=4",
    )
    model = "model.quantization=none", "model.random_weights=true", "kv.memory_fraction=0.2"
    outcome = servetune("bench", "engine", *model, *sizes, f"bench.vllm_python={wrapper}", "out=run")
    stored = result("run")
    assert stored.get("vllm_version") == "0.36.0", outcome.stderr
    assert list(stored["vllm_by_case"]["none"]) == ["batch_2", "mixed"]
    assert min(stored["vllm_by_case"]["none"].values()) > 0
