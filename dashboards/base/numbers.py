"""Figures as people read them: their names, units and digits."""

from servetune.tuner.trials.findings import Gain

# A unit follows the comma.
METRICS = {
    "capacity_req_s": "capacity, requests/s",
    "cost_per_million_output_tokens": "cost of a million output tokens",
    "output_tok_s": "output tokens/s",
    "total_tok_s": "total tokens/s",
    "user_tok_s": "tokens/s for each user",
    "goodput_req_s": "goodput, requests/s",
    "good_share": "share of good requests",
    "ttft_ms_p50": "TTFT p50, ms",
    "ttft_ms_p99": "TTFT p99, ms",
    "tpot_ms_p50": "TPOT p50, ms",
    "tpot_ms_p99": "TPOT p99, ms",
    "acceptance_length": "acceptance length",
    "acceptance_rate": "acceptance rate",
    "prefix_hit_rate": "prefix cache hit rate",
    "gsm8k_accuracy": "GSM8K exact match",
    "eval_accuracy": "eval accuracy",
    "choice_accuracy": "multiple-choice accuracy",
    "logit_agreement": "top-1 logit agreement",
    "logit_kl": "logit KL, nats",
    "failed_requests": "failed requests",
    "memory_gb": "memory in use, GB",
}
# These are shown only where a gate or an objective is about them.
_OTHER_METRICS = {
    "output_tok_s_per_gpu": "output tokens/s for each GPU",
    "capacity_req_s_per_gpu": "capacity for each GPU, requests/s",
    "attainment": "best share of good requests at any rate",
    "graph_memory_mb": "graph memory, MB",
    "capture_s": "capture time, s",
}


def label_of(metric: str) -> str:
    return (METRICS | _OTHER_METRICS).get(metric, metric.replace("_", " "))


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, int):
        return f"{value:,}"
    if 0 < abs(value) < 0.01:
        return f"{value:.2g}"
    return f"{value:,.3f}" if abs(value) < 10 else f"{value:,.1f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def bounds(gain: Gain) -> str:
    return f"{gain.low:+.1%} to {gain.high:+.1%}"


def with_interval(gain: Gain) -> str:
    return f"{gain.mean:+.1%} (95% interval {bounds(gain)})"
