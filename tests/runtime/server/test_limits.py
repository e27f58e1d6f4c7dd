"""The key, the limits, and clients and engines that misbehave. The engine is scripted."""

import gzip
import json
import socket
from contextlib import closing
from functools import partial

import pytest

from running_server import eventually, read
from scripted_server import ScriptedEngine, scripted_server
from servetune.runtime.scheduling.request import Request
from servetune.runtime.server.engine_loop import EngineLoop
from servetune.runtime.server.wire import Frames, Submit, framed

PATH, BODY = "/v1/completions", {"prompt": "a"}


@pytest.fixture
def serving(checkpoints):
    return partial(scripted_server, checkpoints("llama"))


def held(server, *bodies):
    """Connections whose requests are in an engine that does not advance."""
    server.engine.is_paused = True
    connections = [server.send(PATH, BODY | body) for body in bodies]
    eventually(lambda: len(server.engine.running) == sum(body.get("n", 1) for body in bodies))
    return connections


def test_only_v1_needs_the_key(serving):
    import openai

    with serving(key="s3cret") as server:
        for given in ("", "Bearer", "Bearer s3cre", "Bearer s3cret2", "Basic s3cret", "s3cret", "Bearer é"):
            for path, body in ((PATH, BODY), ("/v1/models", None), ("/%761/models", None)):
                assert server.call(path, body, {"Authorization": given})[0] == 401
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="wrong").models.list()
        assert not server.engine.seen
        assert server.call(PATH, BODY, {"Authorization": "bearer s3cret"})[0] == 200
        assert [server.call(path, headers={})[0] for path in ("/health", "/metrics")] == [200, 200]


def test_a_large_body_gets_a_413_however_it_comes(serving):
    large, small = (json.dumps(BODY | {"user": "x" * size}).encode() for size in (1000, 900))
    with serving(max_body_bytes=1000) as server:
        assert server.call(PATH, small)[0] == 200
        assert server.call(PATH, large)[0] == 413
        assert server.call(PATH, iter([large[:600], large[600:]]))[0] == 413
        assert server.call(PATH, gzip.compress(large), {"Content-Encoding": "gzip"})[0] == 413
        assert server.call(PATH, b"{", {"Content-Length": str(10**12)})[0] == 413  # without waiting for it


def test_bad_http_gets_a_400_and_leaves_no_traceback(serving, caplog):
    with serving() as server:
        for headers in ({"Content-Encoding": "gzip"}, {"Bad Name": "x"}):
            assert server.call(PATH, BODY, headers)[0] == 400
    assert not [record for record in caplog.records if record.exc_info]


def test_a_full_server_answers_503_until_clients_leave(serving):
    with serving(most_sequences=4) as server:
        connections = held(server, {"n": 2}, {"stream": True})
        assert server.call(PATH, BODY | {"n": 2})[0] == 503
        connections.append(server.send(PATH, BODY))
        eventually(lambda: len(server.engine.running) == 4)
        assert (server.call(PATH, BODY)[0], server.call("/health")[0]) == (503, 200)
        for connection in connections:
            connection.close()
        server.wait_until_empty()
        assert [request.cancelled for request in server.engine.seen] == [True] * 4
        server.engine.is_paused = False
        assert len(server.complete("a", n=4)["choices"]) == 4
        assert server.metric("request_success_total", finished_reason="abort") == 4
        assert server.metric("http_errors_total", status="503") == 2


def test_a_body_that_never_comes_gives_its_place_up(serving, monkeypatch):
    monkeypatch.setattr("servetune.runtime.server.api.CLIENT_PATIENCE_S", 0.2)
    with serving(most_sequences=1) as server:
        assert server.call(PATH, b"{", {"Content-Length": "100"})[0] == 408
        assert server.call(PATH, BODY)[0] == 200


def test_too_many_messages_or_prompt_logprobs_are_refused(serving):
    with serving(most_sequences=100) as server:
        status, reply = server.call("/v1/chat/completions", {"messages": [{}] * 10_001})
        assert (status, "at most 10000" in reply["error"]["message"]) == (400, True)
        status, reply = server.call(PATH, {"prompt": "a" * 1000, "echo": True, "logprobs": 20, "n": 48})
        assert (status, reply["error"]["param"]) == (400, "logprobs")


# Some 20 MB, which is more than the sockets hold.
LONG_STREAM = {"messages": [{"role": "user", "content": "a"}], "stream": True, "n": 20, "max_tokens": 1000}
LONG_STREAM |= {"logprobs": True, "top_logprobs": 20}


def test_a_client_that_reads_late_holds_nobody_up_and_loses_nothing(serving):
    with (
        serving(most_sequences=21) as server,
        closing(server.send("/v1/chat/completions", LONG_STREAM)) as late,
    ):
        eventually(lambda: len(server.engine.seen) == 20 and server.engine.idle)
        assert server.call(PATH, BODY)[0] == 200
        assert server.call(PATH, BODY | {"n": 2})[0] == 503  # its places are held, which bounds memory
        _, chunks = read(late)
        assert sum(len(chunk["choices"][0]["logprobs"]["content"]) for chunk in chunks) == 20_000


def test_a_client_that_never_reads_is_dropped(serving, monkeypatch):
    monkeypatch.setattr("servetune.runtime.server.front.CLIENT_PATIENCE_S", 1)
    with serving(most_sequences=20) as server, closing(server.send("/v1/chat/completions", LONG_STREAM)):
        eventually(lambda: len(server.engine.seen) == 20)
        eventually(lambda: server.call(PATH, BODY)[0] == 200)


def test_the_engine_never_waits_for_a_front_that_reads_nothing():
    engine, (front, theirs), frames, tokens = ScriptedEngine(), socket.socketpair(), Frames(), []

    def read_at_last():
        if len(tokens) == 3000:
            front.close()
        else:
            tokens.extend(
                t for report in frames.completed_by(front.recv(1 << 20)) for g in report.grown for t in g[1]
            )

    front.sendall(framed(Submit(0, Request([1], max_tokens=3000))))
    with theirs:
        EngineLoop(engine, theirs).run(while_idle=read_at_last)
    assert tokens == engine.seen[0].output


def test_draining_finishes_the_requests_in_flight_and_takes_no_more(serving):
    with serving() as server:
        whole, stream = held(server, {}, {"stream": True})
        server.drain()
        eventually(lambda: server.call("/health")[0] == 503)
        assert server.call(PATH, BODY)[0] == 503
        server.engine.is_paused = False
        assert read(whole)[1]["usage"]["completion_tokens"] == 16
        assert read(stream)[1][-1]["choices"][0]["finish_reason"] == "length"
        assert server.ending.result() is None


@pytest.mark.parametrize("cause", ["drain_s", "stall_s"])
def test_requests_that_cannot_finish_get_an_error(serving, cause):
    with serving(**{cause: 1}) as server:
        whole, stream = held(server, {}, {"stream": True})
        if cause == "drain_s":
            server.drain()
        else:
            server.engine.is_hung = True
        assert read(whole)[0] == 503
        assert read(stream)[1][-1]["error"]["type"] == "server_error"
        assert ("unfinished" if cause == "drain_s" else "no progress") in server.ending.result()
