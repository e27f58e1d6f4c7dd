"""Every serving metric, derived here and nowhere else. The definitions are those of `vllm bench serve`."""

import math

import numpy as np

from servetune.tuner.analysis.acceptance import pooled
from servetune.tuner.analysis.accuracy import wilson_interval
from servetune.tuner.trials.findings import Metrics
from servetune.tuner.trials.measurement import Measurement


def derive(*measurements: Measurement) -> Metrics:
    """Repeats are pooled. TPOT is None when no request produced a second token.

    A failed request gives no tokens, and counts as never ending: a percentile that it reaches is None.
    """
    requests = [request for measurement in measurements for request in measurement.requests]
    served = [request for request in requests if not request.failure]
    output_tokens = sum(request.output_length for request in served)
    prompt_tokens, asked = (sum(len(r.prompt_token_ids) for r in group) for group in (served, requests))
    # What a server refuses costs it no time, so rates fall by the share that it refused.
    share = min(len(served) / len(requests), prompt_tokens / asked)
    seconds = sum(map(duration_s, measurements)) / share if served else math.inf
    read_tokens = prompt_tokens - sum(request.unread_tokens for request in served)
    failed = len(requests) - len(served)
    latencies = {
        "ttft": [request.first_token_s - request.sent_s for request in served],
        "tpot": [request.tpot_s for request in served if request.output_length > 1],
    }
    metrics: Metrics = {
        "output_tok_s": output_tokens / seconds,
        "output_tok_s_per_gpu": output_tokens / seconds / measurements[0].gpus,
        "total_tok_s": (read_tokens + output_tokens) / seconds,
        **{
            f"{name}_ms_p{rank}": _percentile_ms(values, failed, rank)
            for name, values in latencies.items()
            for rank in (50, 99)
        },
        **({"failed_requests": failed} if measurements[0].is_of_a_server else {}),
    }
    tpot_ms, limits, kv = metrics["tpot_ms_p50"], measurements[0].goodput, measurements[0].kv
    metrics["user_tok_s"] = 1e3 / tpot_ms if tpot_ms else None
    if limits.is_set:
        good = sum(request.is_good(limits) for request in served)
        metrics |= {"goodput_req_s": good / seconds, "good_share": good / len(requests)}
    if draft_length := measurements[0].draft_length:
        acceptance = pooled(requests, draft_length)
        metrics["acceptance_length"] = acceptance.length if acceptance else None
        metrics["acceptance_rate"] = acceptance.rate if acceptance else None
        metrics["draft_kv_bytes_per_token"] = kv.draft_bytes_per_token if kv else None
    if marks := [request.correct for request in requests if request.correct is not None]:
        metrics["gsm8k_accuracy"] = sum(marks) / len(marks)
    if answers := measurements[0].answers:  # repeats answer the same rows, so they are not pooled
        metrics["eval_accuracy"] = share = sum(answer.correct for answer in answers) / len(answers)
        metrics["eval_accuracy_low"], metrics["eval_accuracy_high"] = wilson_interval(share, len(answers))
    if told := [request for request in served if request.cached_tokens is not None]:
        cached = sum(request.cached_tokens or 0 for request in told)
        metrics["prefix_hit_rate"] = cached / sum(len(request.prompt_token_ids) for request in told)
    # A server's counters may not tell in every repeat.
    return metrics | {
        name: float(np.mean([m.figures[name] for m in measurements if name in m.figures]))
        for name in measurements[0].figures
    }


def duration_s(measurement: Measurement) -> float:
    return max(request.finished_s for request in measurement.requests)


def _percentile_ms(seconds: list[float], failed: int, rank: int) -> float | None:
    if not seconds or (len(seconds) + failed - 1) * rank / 100 > len(seconds) - 1:
        return None
    return 1e3 * float(np.percentile(seconds + [max(seconds)] * failed, rank))
