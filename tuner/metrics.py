"""Every serving metric, derived here and nowhere else. The definitions are those of `vllm bench serve`."""

import numpy as np

from servetune.tuner.acceptance import pooled
from servetune.tuner.trial import Measurement

OBJECTIVE = "output_tok_s"

Metrics = dict[str, float | None]


def derive(*measurements: Measurement) -> Metrics:
    """Repeats are pooled. TPOT is None when no request produced a second token."""
    requests = [request for measurement in measurements for request in measurement.requests]
    seconds = sum(max(request.finished_s for request in m.requests) for m in measurements)
    output_tokens = sum(len(request.output_token_ids) for request in requests)
    prompt_tokens = sum(len(request.prompt_token_ids) for request in requests)
    latencies = {
        "ttft": [request.first_token_s - request.sent_s for request in requests],
        "tpot": [
            (request.finished_s - request.first_token_s) / (len(request.output_token_ids) - 1)
            for request in requests
            if len(request.output_token_ids) > 1
        ],
    }
    metrics: Metrics = {
        OBJECTIVE: output_tokens / seconds,
        "total_tok_s": (prompt_tokens + output_tokens) / seconds,
        **{
            f"{name}_ms_p{rank}": 1e3 * float(np.percentile(values, rank)) if values else None
            for name, values in latencies.items()
            for rank in (50, 99)
        },
    }
    if draft_length := measurements[0].draft_length:
        acceptance = pooled(requests, draft_length)
        metrics["acceptance_length"] = acceptance.length if acceptance else None
        metrics["acceptance_rate"] = acceptance.rate if acceptance else None
        metrics["draft_kv_bytes_per_token"] = measurements[0].kv.draft_bytes_per_token
    if marks := [request.correct for request in requests if request.correct is not None]:
        metrics["gsm8k_accuracy"] = sum(marks) / len(marks)
    return metrics | {
        name: float(np.mean([m.figures[name] for m in measurements])) for name in measurements[0].figures
    }


def objective(measurement: Measurement) -> float:
    return derive(measurement)[OBJECTIVE] or 0.0
