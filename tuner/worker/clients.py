"""Closed-loop clients: each sends its next request the moment that its last one ends."""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from servetune.runtime.engine import Engine
from servetune.runtime.request import Request
from servetune.tuner.trial import RequestRecord
from servetune.tuner.worker.loop import Report


def run_closed_loop(
    engine: Engine, templates: Sequence[Request], concurrency: int, report: Report
) -> tuple[RequestRecord, ...]:
    requests = [replace(template, output=[]) for template in templates]
    unsent = iter(requests)
    sent: dict[Request, float] = {}
    first_token: dict[Request, float] = {}
    finished: dict[Request, float] = {}
    start = time.perf_counter()

    def send(count: int) -> None:
        for request in islice(unsent, count):
            sent[request] = time.perf_counter() - start
            engine.submit(request)

    send(concurrency)
    while not engine.idle:
        grown = engine.step()
        now = time.perf_counter() - start
        for request in grown:
            first_token.setdefault(request, now)
            if request.finished:
                finished[request] = now
                send(1)
        report(len(finished) / len(requests))
    return tuple(RequestRecord(r.prompt, r.output, sent[r], first_token[r], finished[r]) for r in requests)
