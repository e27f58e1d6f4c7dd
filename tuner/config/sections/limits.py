"""What a run is held to: latency limits, accuracy probes and gates."""

from pydantic import Field

from servetune.tuner.base.fields import AbsolutePath, Frozen, Limit, Share, number, whole
from servetune.tuner.traffic.scorers import ScorerName
from servetune.tuner.traffic.settings import MAX_REQUESTS

SPEED_GATES = ("max_throughput_drop", "max_latency_rise")


class GoodputConfig(Frozen):
    ttft_ms: Limit
    tpot_ms: Limit
    latency_ms: Limit

    @property
    def is_set(self) -> bool:
        return any((self.ttft_ms, self.tpot_ms, self.latency_ms))


class ProbesConfig(Frozen):
    logit_requests: int = whole(0, MAX_REQUESTS)
    multiple_choice: AbsolutePath | None = Field(description="the path of a CSV or JSON Lines file, or null")
    eval: AbsolutePath | None = Field(description="the path of a file of prompts and answers, or null")
    scorer: ScorerName
    eval_max_tokens: int = whole(1, 1 << 24)


class GatesConfig(Frozen):
    min_acceptance_length: float | None = number("a number from 1 up, or null", ge=1)
    min_acceptance_rate: Share
    min_gsm8k_accuracy: Share
    min_choice_accuracy: Share
    min_eval_accuracy: Share
    min_logit_agreement: Share
    max_ttft_ms_p50: Limit
    max_ttft_ms_p99: Limit
    max_tpot_ms_p50: Limit
    max_tpot_ms_p99: Limit
    max_memory_gb: Limit
    max_graph_memory_mb: Limit
    max_capture_s: Limit
    max_failed_requests: int = whole(0, 2 * MAX_REQUESTS)
    max_throughput_drop: float | None = number("a fraction such as 0.03, below 1, or null", ge=0, lt=1)
    max_latency_rise: float | None = number("a fraction such as 0.1, up to 10, or null", ge=0, le=10)
    max_runs: int = whole(1, 100)
    reference: AbsolutePath | None = Field(description="a finished run's folder, or null")
    record: AbsolutePath | None = Field(description="the path of a folder, or null")
    tolerance: float = number("a number from 0 to 0.5", ge=0, le=0.5)
    alpha: float = number("a number above 0, up to 0.5", gt=0, le=0.5)

    @property
    def speed_limits(self) -> dict[str, float]:
        return {key: limit for key, limit in self if key in SPEED_GATES and limit is not None}

    @property
    def fixed_limits(self) -> dict[str, float]:
        """A key is min_ or max_, and then the name of its metric."""
        limits = {key: limit for key, limit in self if key.startswith(("min_", "max_")) and limit is not None}
        return {key: limit for key, limit in limits.items() if key not in (*SPEED_GATES, "max_runs")}
