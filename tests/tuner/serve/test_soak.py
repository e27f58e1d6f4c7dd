"""Seeded traffic, good and bad together. `make soak` sends 20,000 requests."""

import json
import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from running_server import running_server

REQUESTS = int(os.environ.get("SERVETUNE_TEST_SOAK", 1500))
ROUNDS, CLIENTS, PAGES = 10, 24, 40
WORDS = ("a", "the", "Größe", "漢字", "🦜", "42")
PATH = "/v1/completions"
MOST_GROWTH_MB = 3  # in the second half, once the allocators have settled


def prompt(rng):
    """Prefixes are shared, and there are more of them than the pool holds."""
    return [rng.randrange(30)] * rng.choice((1, 17, 33)) + rng.choices(range(256), k=rng.randrange(8))


def good(server, rng):
    tokens, n, is_chat = rng.randint(1, 12), rng.choice((1, 1, 1, 2)), rng.random() < 0.3
    body = {"max_tokens": tokens, "n": n, "ignore_eos": True, "temperature": rng.choice((0, 1))}
    if is_chat:
        # The words are few, or the tokenizer's cache of them would still be filling at the end.
        body["messages"] = [{"role": "user", "content": " ".join(rng.choices(WORDS, k=rng.randint(1, 9)))}]
    else:
        body |= {"prompt": prompt(rng)} | rng.choice(({}, {}, {"echo": True, "logprobs": 2}, {"top_k": 3}))
    if rng.random() < 0.5:
        body |= {"stream": True, "stream_options": {"include_usage": True}, "cache_salt": str(rng.random())}
    status, reply = server.call("/v1/chat/completions" if is_chat else PATH, body)
    assert status == 200, reply
    assert (reply[-1] if body.get("stream") else reply)["usage"]["completion_tokens"] == n * tokens


def leaves_mid_stream(server, rng):
    body = {"prompt": prompt(rng), "max_tokens": 200, "ignore_eos": True, "stream": True}
    with closing(server.send(PATH, body)) as connection, connection.getresponse() as response:
        assert response.readline().startswith(b"data: {")


def leaves_at_once(server, rng):
    server.send(PATH, {"prompt": prompt(rng), "max_tokens": 200, "ignore_eos": True}).close()


def leaves_mid_body(server, rng):
    server.send(PATH, b'{"prompt": ', {"Authorization": "Bearer key", "Content-Length": "99"}).close()


def oversized(server, rng):
    assert server.call(PATH, {"prompt": "a" * rng.randint(100_000, 300_000)})[0] == 413


def too_many_tokens(server, rng):
    assert server.call(PATH, {"prompt": "a" * rng.randint(256, 5000)})[0] == 400


def malformed(server, rng):
    whole = json.dumps({"prompt": prompt(rng)}).encode()
    body = rng.choice((whole[: rng.randrange(len(whole))], rng.randbytes(50), {f"field{rng.random()}": 1}))
    assert server.call(PATH, body)[0] == 400


def wrong_key(server, rng):
    assert server.call(PATH, {"prompt": "a"}, {"Authorization": f"Bearer {rng.random()}"})[0] == 401


BAD = [leaves_mid_stream, leaves_at_once, leaves_mid_body, oversized, too_many_tokens, malformed, wrong_key]


@pytest.mark.thorough
def test_memory_stays_flat_every_page_comes_back_and_no_good_request_fails(checkpoints, heads, tmp_path):
    arguments = f"model.path={checkpoints('llama')}", f"draft.path={heads}/gqa", f"kv.pages={PAGES}"
    limits = "engine.max_batch=16", "serve.context=256", "serve.max_body_mb=0.1"
    with (
        running_server(tmp_path, *arguments, *limits, key="key") as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):

        def send(number):
            rng = random.Random(number)
            kind = good if rng.random() < 0.6 else rng.choice(BAD)
            kind(server, rng)
            return kind.__name__

        processes = {name: server.child(name) for name in ("main", "server_front")}
        sent, memory_mb, size = Counter(), {name: [] for name in processes}, REQUESTS // ROUNDS
        for start in range(0, REQUESTS, size):
            sent.update(pool.map(send, range(start, start + size)))
            server.wait_until_empty()
            for name, process in processes.items():
                memory_mb[name].append(round(process.memory_info().rss / 1e6, 1))
        print(f"\n{dict(sent)}\nMB after each {size}: {memory_mb}")

        assert server.metric("prefix_cache_hits_total") > 0
        assert server.metric("num_preemptions_total") > 0
        assert (
            server.metric("request_success_total", finished_reason="abort") >= sent["leaves_mid_stream"] / 2
        )
        assert processes["server_front"].num_fds() < 30
        assert "Traceback" not in server.stderr
    for readings in memory_mb.values():
        assert readings[-1] - readings[ROUNDS // 2 - 1] < MOST_GROWTH_MB
