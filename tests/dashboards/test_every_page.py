"""Every verdict and kind of report: a phone shows it in both themes, and each command on it runs."""

import json
import os
import re
import shlex
import signal
from html import unescape
from io import StringIO
from pathlib import Path
from types import SimpleNamespace
from urllib.request import urlopen

import pytest

import forked
from browser import watched_page
from folders import SUPPORT
from long_series import extend_series
from servetune.tuner.jobs.given_tiles import TileSource
from tiny_heads import PROMPTS, TOKENS

pytestmark = pytest.mark.thorough

QUICK = ["search.confirm_repeats=2", "search.finalists=1", "search.trials=2"]
BATCHES = ["compare.key=engine.max_batch", "compare.repeats=2"]
TOO_TIGHT = "gates.max_ttft_ms_p99=1"
ON_A_GPU = ["device=cuda", "search.tile_trials=2"]
FORMATS = ["+search.space.model.quantization=[none,fp8,mxfp8]", "gates.min_logit_agreement=0.95"]
SIZED = ["goodput.ttft_ms=55", "capacity.max_requests=300", "capacity.demand=900", "cost.gpu_hour=2.5"]
WORKERS = {
    "saving": {"request_s": 0.1},
    "precision": {"precisions": {"none": (1, 1.0), "fp8": (0.7, 0.94), "mxfp8": (0.8, 0.98)}},
    "schedule": {"drafting": {"ngram": 2}},
}
# A command on the modelled worker, and how its page's decision starts.
MODELLED = {
    "measured": (["measure"], r"[\d,.]+ output tokens/s"),
    "failed": (["measure", TOO_TIGHT], "Do not deploy this config: it fails"),
    "faulty": (["measure", "fault=drop_draft_kv"], "Do not deploy this config: it ran with a fault"),
    "improved": (
        ["tune", *QUICK, *ON_A_GPU, "model.quantization=mxfp8", "graphs.batch_sizes=[64]"],
        "Deploy",
    ),
    "front": (
        [
            "tune",
            *QUICK,
            "search.objective=pareto",
            "search.only_space=true",
            "+search.space.workload.concurrency=[2]",
        ],
        "Deploy|Keep",
    ),
    "precision": (["tune", *QUICK, *FORMATS, "search.trials=3"], "Deploy"),
    "schedule": (["tune", *QUICK, "draft=ngram", "workload.concurrency=24", "search.trials=3"], "Deploy"),
    "kept": (
        ["tune", *QUICK, "search.trials=1", "graphs.batch_sizes=[1,2,3,4,6,8,9,12]"],
        "Keep the default",
    ),
    "infeasible": (["tune", *QUICK, TOO_TIGHT], "Infeasible"),
    "interrupted": (
        [
            "tune",
            *QUICK,
            "search.trials=4",
            "search.only_space=true",
            "+search.space.engine.prefill_chunk=[512,8192]",
        ],
        "Interrupted",
    ),
    "capacity": (["capacity", *SIZED], r"One replica holds [\d,.]+ requests/s, so your demand needs"),
    "no rate": (["capacity", *SIZED, "goodput.latency_ms=1"], "No rate keeps the limits"),
    "saving": (
        [
            "tune",
            *SIZED,
            "search.objective=capacity",
            "engine.max_batch=4",
            "search.max_batches=[4,16]",
            "search.prefill_chunks=[2048]",
            "capacity.trial_requests=200",
            "search.trials=4",
            "search.confirm_repeats=3",
        ],
        "Deploy",
    ),
    "misses": (
        ["tune", *SIZED[:1], "goodput.latency_ms=1", "search.objective=throughput"],
        "100% of the requests miss",
    ),
    "won": (["compare", *BATCHES, "compare.values=[2,12]"], "Deploy engine.max_batch=12"),
    "lost": (["compare", *BATCHES, "compare.values=[12,2]"], "Keep engine.max_batch=12"),
    "no side": (["compare", *BATCHES, "compare.values=[2,12]", TOO_TIGHT, *QUICK], "No side"),
    "sweep": (
        ["measure", "-m", "workload.concurrency=2,12", "gates.max_tpot_ms_p50=2", *QUICK],
        "Fastest that",
    ),
    "bench gemm": (["bench gemm", *ON_A_GPU, "bench.rows=[1]", "bench.shapes=[[4096,4096,1]]"], "."),
}
SERVED = ["workload.path=p.jsonl", f"workload.max_tokens={TOKENS}", "workload.ignore_eos=true", *QUICK]
BROKEN = [*SERVED, "arm=disaggregated", "fault=drop_draft_kv"]
TRAINING = ["train.prompts=p.jsonl", "train.max_tokens=8", "train.kv_heads=[2]", "train.epochs=1"]
SMALL_BENCH = [
    *(
        "bench.batches=[1]",
        "bench.quantizations=[none]",
        "bench.decode_prompt=8",
        "bench.decode_outputs=[2,99]",
    ),
    *("bench.mixed_requests=2", "bench.mixed_concurrency=2", "bench.mixed_prompt=8", "bench.mixed_output=2"),
]
# These need a real model, and HEAD stands for its head.
REAL = {
    "served": (["measure", "HEAD", *SERVED, "search.trials=1"], r"[\d,.]+ output tokens/s"),
    "low acceptance": (["measure", "HEAD", *SERVED, "gates.min_acceptance_length=4.5"], "Do not deploy"),
    "diagnosed": (["diagnose", "HEAD", *BROKEN], "Acceptance drops: change"),
    "healthy": (["diagnose", "HEAD", *SERVED, "search.trials=1"], "Acceptance has not dropped"),
    "trained": (["train-draft", *SERVED, *TRAINING], "."),
    "bench engine": (["bench", "engine", *SMALL_BENCH], "."),
}

_LAYOUT_FAULTS = (SUPPORT / "layout_faults.js").read_text()


def assert_a_phone_shows(folder, headline, is_tracked=True):
    with watched_page(folder.as_uri()) as page:
        page.set_viewport_size({"width": 390, "height": 800})
        page.goto((folder / "report.html").as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        for theme in ("light", "dark"):
            page.emulate_media(color_scheme=theme)
            assert page.evaluate(_LAYOUT_FAULTS) == []
        assert re.match(headline, page.locator("main .decision h2").inner_text())
        run_id = r"MLflow run \w{32}" if is_tracked else ""
        assert re.match(rf"\d{{4}}-\d\d-\d\d .*{run_id}", page.locator("main .identity").inner_text())
        assert "`" not in page.locator("main").inner_text()
        if (folder / "sweep.json").exists():
            page.locator("main table a").last.click()
            assert page.evaluate(_LAYOUT_FAULTS) == []
            assert page.locator("article:target .decision h2").inner_text().startswith("Do not deploy")
            page.get_by_text("This job's own file").last.click()
            page.get_by_text("The report of its sweep").click()
            assert page.url == (folder / "report.html").as_uri()


def offered_commands(folder, terminal):
    html = (folder / "report.html").read_text()
    on_the_page = list(map(unescape, re.findall(r'<pre class="command">(.*?)</pre>', html)))
    of_the_run = list(map(unescape, re.findall(r'"command">(.*?)</pre>', html.partition("</main>")[0])))
    assert of_the_run == re.findall(r"```sh\n(.*)\n```", (folder / "report.md").read_text()) != []
    headers = [
        command.replace("THIS_FOLDER", shlex.quote(str(file.parent)))
        for file in folder.rglob("*.yaml")
        for command in re.findall(r"^# Run this with: (.*)", file.read_text(), re.MULTILINE)
    ]
    return dict.fromkeys([*on_the_page, *re.findall(r": +(servetune .*)", terminal), *headers])


def stop_once_healthy(server):
    urlopen(f"{server.url}/health").close()
    raise KeyboardInterrupt


@pytest.fixture
def check(servetune, monkeypatch):
    monkeypatch.setattr("servetune.tuner.jobs.server.Server.wait", stop_once_healthy)
    monkeypatch.setattr("servetune.tuner.commands.ui.serve_ui", lambda home, port: None)
    monkeypatch.setattr(
        "servetune.tuner.commands.ui.socket", SimpleNamespace(create_server=lambda _: StringIO())
    )

    def check_page_and_commands(terminal, headline):
        folder = Path("it's a run").resolve()
        assert_a_phone_shows(folder, headline)
        commands = offered_commands(folder, terminal)
        if headline.startswith(("Deploy", "Keep")):
            assert any(command.startswith("servetune serve ") for command in commands)
        Path("elsewhere").mkdir()
        monkeypatch.chdir("elsewhere")
        for command in commands:
            words = shlex.split(command)[1:]
            outcome = servetune(*words, *(["serve.port=0"] if words[0] == "serve" else []))
            assert outcome.code in (0, 3), f"{command}\n{outcome.stderr}"

    return check_page_and_commands


@pytest.mark.services
@pytest.mark.parametrize("kind", MODELLED)
def test_a_modelled_run(kind, modelled, check, monkeypatch):
    # This worker has no model to serve, so `serve` ends once it has read its config and tiles.
    monkeypatch.setattr("servetune.tuner.commands.serve.run", lambda i: TileSource(i.given.provisional))
    (command, *arguments), headline = MODELLED[kind]
    arguments = [*QUICK, *arguments, "out=it's a run"]
    modelled.set(
        device="Modelled GPU" if "device=cuda" in arguments else "Modelled CPU", **WORKERS.get(kind, {})
    )
    if kind != "interrupted":
        check(modelled(command, *arguments, code=None).stdout, headline)
        return
    modelled.set(faults={"chunk 8192": "hang"})
    running = forked.start(command, *modelled.arguments, *arguments)
    forked.wait_until(lambda: any("chunk 8192" in call for call in modelled.calls("measure")))
    os.kill(running.pid, signal.SIGINT)
    running.join()
    modelled.set()
    check(Path("output.txt").read_text(), headline)


@pytest.mark.services
@pytest.mark.parametrize("kind", REAL)
def test_a_real_run(kind, servetune, check, checkpoints, heads):
    arguments, headline = REAL[kind]
    Path("p.jsonl").write_text("".join(json.dumps({"prompt_token_ids": prompt}) + "\n" for prompt in PROMPTS))
    arguments = [f"draft.path={heads / 'gqa'}" if word == "HEAD" else word for word in arguments]
    outcome = servetune(*arguments, f"model.path={checkpoints('llama')}", "out=it's a run")
    assert outcome.code in (0, 3), outcome.stderr
    check(outcome.stdout, headline)


@pytest.mark.services
@pytest.mark.parametrize(
    ("levels", "headline"),
    [([1], "Too early"), ([1] * 40 + [0.95] * 20, "Output tokens/s fell"), ([1] * 5000, "Steady")],
    ids=["one", "step", "long"],
)
def test_a_trend(levels, headline, modelled, servetune):
    modelled("measure", "tracking.series=seed")
    extend_series(levels, "nightly")
    assert servetune("trend", "tracking.series=nightly", "out=trend").code == 0
    assert_a_phone_shows(Path("trend").resolve(), headline, is_tracked=False)


@pytest.mark.services
def test_a_failed_speed_gate(modelled, check):
    modelled("measure", "gates.record=ref")
    modelled.set(slowdown=2)
    gates = (
        "gates.reference=ref",
        "gates.max_throughput_drop=0.03",
        "gates.max_latency_rise=0.1",
        "tracking.series=it's",
    )
    check(modelled("measure", *gates, "out=it's a run", code=3).stdout, "Do not deploy")
