"""A server that speaks as vLLM, SGLang or TensorRT-LLM does, and that can be told to go wrong.

It has no model. A request's tokens and accepted drafts follow from its prompt, so a test can work them out.
Run as a program, it takes an exported config, as the engines do. `--behave` sets the fields of Behaviour.
"""

import argparse
import asyncio
import heapq
import json
import math
import os
import random
import ssl
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

if __name__ == "__main__":  # aiohttp would spend a third of each start on reading certificates
    ssl.SSLContext.set_default_verify_paths = lambda _: None

import yaml
from aiohttp import web
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from mock_arguments import answer_questions, graph_tokens
from mock_cache import MockCache
from mock_quirks import with_quirk
from mock_scheduler import MockScheduler
from servetune.vllm_plugin.names import GEMM_MARK, GEMM_VARIABLE, QUESTIONS_VARIABLE, TILES_VARIABLE

# Some of each engine's, and one that servetune has never heard of.
FLAGS = """tensor-parallel-size gpu-memory-utilization max-num-seqs max-num-batched-tokens
long-prefill-token-threshold model-path mem-fraction-static max-running-requests max_beam_width max_seq_len
max_batch_size max-cudagraph-capture-size compilation-config gear hf-token kv-cache-dtype"""
_TRTLLM_FIELDS = """model prompt max_tokens temperature top_p top_k min_p repetition_penalty presence_penalty
frequency_penalty seed ignore_eos stop stop_token_ids min_tokens logit_bias stream stream_options"""


@dataclass
class Behaviour:
    engine: str = "vllm"
    model: str = "model"
    drafts: int = 3
    by_request: bool = False  # sends each request's counts
    accepts: float = 0.7
    step_s: float = 0.001
    key: str | None = None
    faults: dict = field(default_factory=dict)  # by a prompt's first token, as text
    start_s: float = 0
    loading_s: float = 0  # in which it listens, and answers 503
    crash_at: int | None = None  # this one and the next two count requests
    reset_at: tuple = ()
    stranger_at: tuple = ()
    collapses_up_to: int = 0  # batch, in a graph no larger than that
    graph_sizes: tuple = (1, 2, 4, 64)
    pid_file: str | None = None
    quirk: str | None = None  # of mock_quirks.py
    most_at_once: int | None = None  # it turns further requests away, with this status
    busy_status: int = 429
    # By "flag=value" or "VARIABLE=value": a factor on step_s, or what the start fails with.
    effects: dict = field(default_factory=dict)
    release: str | None = None  # of the vLLM whose scheduler it has, behind our plugin's route
    answers_differ: bool = False  # their first token follows from the prompt's length
    garbles: dict = field(default_factory=dict)  # under these settings, its answers are other ones
    cache_block: int | None = None  # the tokens in a block of its prefix cache, if it has one
    cache_shows_in: str | None = "usage"  # or "counters"
    heeds_salt: bool = True
    can_reset_cache: bool = False
    slots: int | None = None  # it serves this many at once, in order, and each token takes step_s


def accepted_by_round(prompt, max_tokens, drafts, accepts):
    """The last round is counted in full, as the engines count it."""
    rng, rounds, tokens = random.Random(str(prompt)), [], 1
    while tokens < max_tokens:
        rounds.append(next((i for i in range(drafts) if rng.random() > accepts), drafts))
        tokens += 1 + rounds[-1]
    return rounds


class Engine:
    def __init__(self, behaviour):
        self.behaviour, self.bodies, self.counts = behaviour, [], Counter()
        self.settings, self.scheduler = {}, None
        self.live, self.most_live, self.born = 0, 0, time.monotonic()
        self.cache = MockCache(behaviour.cache_block) if behaviour.cache_block else None
        self.free_at = [0.0] * (behaviour.slots or 0)
        self.answered = []  # of each whole answer: its request's body, its ids, and when it began and ended

    def app(self):
        @web.middleware
        async def with_key(request, handler):
            wanted = self.behaviour.key and request.path.startswith("/v1")
            if wanted and request.headers.get("Authorization") != f"Bearer {self.behaviour.key}":
                raise web.HTTPUnauthorized
            return await handler(request)

        def answering(content):
            async def answer(_):
                loading = time.monotonic() - self.born < self.behaviour.loading_s
                return web.json_response(content, status=503 if loading else 200)

            return answer

        app, engine = web.Application(middlewares=[with_key], client_max_size=1 << 26), self.behaviour.engine
        app.router.add_get("/health", answering({}))
        app.router.add_get(
            "/server_info" if engine == "sglang" else "/version", answering({"version": "9.8.7"})
        )
        app.router.add_get("/v1/models", answering({"data": [{"id": self.behaviour.model}]}))
        app.router.add_get("/prometheus/metrics" if engine == "trtllm" else "/metrics", self.metrics)
        app.router.add_post("/v1/completions", self.complete)
        if self.behaviour.can_reset_cache:
            app.router.add_post("/reset_prefix_cache", self.reset_cache)
        if self.behaviour.release and os.environ.get("SERVETUNE_VLLM_LIVE_SECRET"):
            self.scheduler = MockScheduler(self.settings, self.behaviour.release, lambda: self.live)
            app.router.add_post("/v1/servetune/limits", self.scheduler.set_limits)
        return app

    def effects(self):
        settings = self.settings | (self.scheduler.flags() if self.scheduler else {}) | dict(os.environ)
        held = {f"{name}={value}" for name, value in settings.items()}
        return [effect for cause, effect in self.behaviour.effects.items() if held.issuperset(cause.split())]

    async def reset_cache(self, _):
        self.cache.prefixes.clear()
        return web.Response()

    async def metrics(self, _):
        counts, positions = self.counts, range(self.behaviour.drafts)
        accepted = {str(i): counts["accepted", i] for i in positions}
        series = {
            "vllm": {
                "vllm:spec_decode_num_drafts_total": counts["rounds"],
                "vllm:spec_decode_num_draft_tokens_total": counts["rounds"] * len(positions),
                "vllm:spec_decode_num_accepted_tokens_total": sum(accepted.values()),
                "vllm:spec_decode_num_accepted_tokens_per_pos_total": ("position", accepted),
            },
            "sglang": {
                "sglang:spec_verify_calls_total": counts["rounds"],
                "sglang:generation_tokens_total": counts["tokens"],
                "sglang:num_requests_total": counts["requests"],
                "sglang:spec_num_steps": len(positions),
                "sglang:spec_accept_length": 9,  # a gauge, which must not be believed
            },
            "trtllm": {
                "trtllm_spec_decode_drafted_tokens_total": (
                    "token_position",
                    dict.fromkeys(accepted, counts["rounds"]),
                ),
                "trtllm_spec_decode_accepted_tokens_total": ("token_position", accepted),
            },
        }[self.behaviour.engine]
        registry, series = CollectorRegistry(), series if positions else {}
        if self.cache and self.behaviour.cache_shows_in == "counters":
            series |= self.cache.series(self.behaviour.engine)
        for name, value in series.items():
            label, values = value if isinstance(value, tuple) else ("kind", {"all": value})
            gauge = Gauge(name, "", ["rank", label], registry=registry)
            for key, count in values.items():  # as two data-parallel ranks would report it
                gauge.labels("0", key).set(count if "steps" in name else count // 2)
                gauge.labels("1", key).set(count if "steps" in name else count - count // 2)
        return web.Response(body=generate_latest(registry), content_type="text/plain")

    async def complete(self, request):
        behaviour, body = self.behaviour, await request.json()
        self.bodies.append(body)
        if body.get("echo"):
            raise web.HTTPBadRequest(text="echo is not supported")
        if len(self.bodies) == behaviour.crash_at:
            print("RuntimeError: CUDA error: an illegal memory access", flush=True)
            os._exit(70)
        if len(self.bodies) in behaviour.reset_at:
            self.counts.clear()
        if len(self.bodies) in behaviour.stranger_at:
            self.counts.update({"rounds": 5000, "tokens": 5000})
        fault = behaviour.faults.get(str(body["prompt"][0]), behaviour.faults.get("all"))
        if fault == "refuse" or (behaviour.engine == "trtllm" and body.keys() - set(_TRTLLM_FIELDS.split())):
            raise web.HTTPInternalServerError(text="out of <b>memory</b>")
        if behaviour.most_at_once is not None and self.live >= behaviour.most_at_once:
            return web.Response(status=behaviour.busy_status, text="slow down")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        self.live += 1
        await response.prepare(request)
        self.most_live = max(self.most_live, self.live)
        try:
            events = self._events(body, fault)
            async for event in with_quirk(behaviour.quirk, body, events) if behaviour.quirk else events:
                await response.write(event.encode() + b"\r\n\r\n")
        except ConnectionError:
            pass
        finally:
            self.live -= 1
        if fault == "drop":
            request.transport.abort()
        return response

    async def _events(self, body, fault):
        behaviour, limit = self.behaviour, body["max_tokens"]
        began, salt = time.perf_counter(), body.get("cache_salt") if behaviour.heeds_salt else None
        cached = self.cache.look_up(body["prompt"], salt) if self.cache else None
        first = 100 + (len(body["prompt"]) % 50 if behaviour.answers_differ else 0)
        first += 50 * any(self.settings.get(flag) == value for flag, value in behaviour.garbles.items())
        step_s = behaviour.step_s * math.prod(self.effects()) if behaviour.effects else behaviour.step_s
        if behaviour.slots:  # by the clock, so that late timers do not slow the queue
            start = max(began, self.free_at[0])
            heapq.heapreplace(self.free_at, end := start + limit * step_s)
            for moment, text, reason in ((start, " 1", None), (end, " 1" * (limit - 1), "length")):
                await asyncio.sleep(moment - time.perf_counter())
                yield f"data: {json.dumps({'choices': [{'text': text, 'finish_reason': reason}]})}"
            yield f"data: {json.dumps({'choices': [], 'usage': {'completion_tokens': limit}})}"
            yield "data: [DONE]"
            return
        await asyncio.sleep(step_s)
        size = next((size for size in behaviour.graph_sizes if size >= self.live), None)
        accepts = 0.1 if size and size <= behaviour.collapses_up_to else behaviour.accepts
        rounds, sent = accepted_by_round(body["prompt"], limit, behaviour.drafts, accepts), 0
        for step, accepted in enumerate([0, *rounds]):
            if step == 2 and fault:
                while fault == "stall":
                    yield ": still here"
                    await asyncio.sleep(0.02)
                events = {
                    "error": ['data: {"error": {"message": "preempted"}}', "data: [DONE]"],
                    "garbage": ["data: {"],
                }
                for event in events.get(fault, ()):
                    yield event
                if fault in ("error", "garbage", "cut", "drop"):
                    return
            ids = [first + token for token in range(sent, min(sent + 1 + accepted, limit))]
            sent += len(ids)
            choice = {"text": "".join(f" {token}" for token in ids), "finish_reason": None}
            choice |= {"finish_reason": "abort" if fault == "abort" else "length"} if sent == limit else {}
            if body.get("return_token_ids") and fault != "uncounted":
                choice |= {"token_ids": ids, "prompt_token_ids": None if step else body["prompt"]}
            self.counts.update({"rounds": step > 0, "tokens": len(ids), "requests": step == 0})
            self.counts.update(("accepted", position) for position in range(accepted))
            yield f"data: {json.dumps({'choices': [choice]})}"
            await asyncio.sleep(0 if behaviour.effects else behaviour.step_s)
        if fault != "uncounted":
            closing = {"choices": [], "usage": {"completion_tokens": sent}, **self._own(rounds)}
            if self.cache and behaviour.cache_shows_in == "usage":
                closing["usage"]["prompt_tokens_details"] = {"cached_tokens": cached}
            self.answered.append((body, list(range(first, first + sent)), began, time.perf_counter()))
            yield f"data:{json.dumps(closing)}"
        yield "data: [DONE]"

    def _own(self, rounds):
        drafts = self.behaviour.drafts
        if not (self.behaviour.by_request and rounds):
            return {}
        values = [rounds.count(n) for n in range(drafts + 1)], len(rounds), sum(rounds), drafts * len(rounds)
        if self.behaviour.engine == "vllm":
            keys = "acceptance_histogram", "num_spec_steps", "num_accepted_draft_tokens", "num_draft_tokens"
            return {"metrics": {"speculative_decoding": dict(zip(keys, values, strict=True))}}
        keys = (
            "spec_correct_drafts_histogram",
            "spec_verify_ct",
            "spec_num_correct_drafts",
            "spec_num_proposed_drafts",
        )
        return {"sglext": {"spec_tokens_details": dict(zip(keys, values, strict=True))}}


@contextmanager
def running(**behaviour):
    """On a thread of this process. Yields the Engine, whose `url` is set."""
    engine, loop = Engine(Behaviour(**behaviour)), asyncio.new_event_loop()
    runner = web.AppRunner(engine.app(), shutdown_timeout=0.1, access_log=None)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    engine.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield engine
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def _settings_of(given):
    named = {flag: getattr(given, flag.replace("-", "_")) for flag in FLAGS.split()}
    config = yaml.safe_load(Path(given.config).read_text())
    return config | {flag: value for flag, value in named.items() if value is not None}


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("model", nargs="?")
    sys.argv = [word.removesuffix("=all") for word in sys.argv]
    for flag in ("--config", "--host", "--port", "--behave", "--api-key"):
        parser.add_argument(flag)
    for flag in FLAGS.split():
        parser.add_argument(f"--{flag}")
    has_graphs = os.environ.get("MOCK_GRAPHS")  # their size is then among the causes of its effects
    if has_graphs and os.environ.get(QUESTIONS_VARIABLE):
        answer_questions(parser, _settings_of)
        return
    given, others = parser.parse_known_args()
    assert not others or os.environ.get("MOCK_RECEIVED"), others
    if others:  # the engines log their arguments
        received = json.dumps({"arguments": sys.argv, "variables": dict(os.environ)})
        Path(os.environ["MOCK_RECEIVED"]).write_text(received)
        print(received, flush=True)
    config = yaml.safe_load(Path(given.config).read_text())
    drafting = config.get("speculative-config") or config.get("speculative_config") or {}
    drafts = drafting.get("num_speculative_tokens") or drafting.get("max_draft_len")
    drafts = drafts or config.get("speculative-num-steps", 0)
    sizes = config.get("compilation-config", {}).get("decode_cudagraph_capture_request_sizes", ())
    from_config = {
        "engine": Path(given.config).stem,
        "drafts": drafts,
        "key": given.api_key,
        "graph_sizes": sizes,
        "by_request": "per-request-spec-decode-metrics" in config,
    }
    behaviour = Behaviour(**from_config | json.loads(given.behave or "{}"))
    if behaviour.pid_file:  # the engines have processes of their own, which hold the GPU
        child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
        with Path(behaviour.pid_file).open("a") as file:
            file.write(f"{os.getpid()} {child.pid}\n")
    engine = Engine(behaviour)
    engine.settings = _settings_of(given)
    if has_graphs:
        engine.settings["graph_tokens"] = graph_tokens(engine.settings)
    for failure in (effect for effect in engine.effects() if isinstance(effect, str)):
        sys.exit(f"(Worker pid=7) ERROR {failure}\nRuntimeError: Failed. See root cause above.")
    if os.environ.get(GEMM_VARIABLE) and engine.settings.get("quantization") == "mxfp8":
        print(GEMM_MARK, Path(os.environ[TILES_VARIABLE]).read_text(), flush=True)
    time.sleep(behaviour.start_s)
    address = {"host": given.host or config["host"], "port": int(given.port or config["port"])}
    web.run_app(engine.app(), **address, shutdown_timeout=0.1)


if __name__ == "__main__":
    main()
