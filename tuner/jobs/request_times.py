"""request-times.jsonl: one row for each request of the run that a job ends on."""

from collections.abc import Iterator
from typing import Any

from servetune.tuner.trials.measurement import Measurement


def request_times(run: Measurement) -> Iterator[dict[str, Any]]:
    for request in run.requests:
        is_served = not request.failure
        yield {
            "conversation": request.conversation,
            "prompt_tokens": len(request.prompt_token_ids),
            "output_tokens": request.output_length,
            "sent_s": request.sent_s,
            "ttft_ms": request.ms("ttft_ms") if is_served else None,
            "tpot_ms": request.ms("tpot_ms") if is_served and request.output_length > 1 else None,
            "latency_ms": request.ms("latency_ms") if is_served else None,
            "good": request.is_good(run.goodput),
            "failure": request.failure,
        }
