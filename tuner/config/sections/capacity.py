"""How the highest arrival rate is searched, and what turns it into replicas and money."""

from servetune.tuner.base.fields import Frozen, number, whole
from servetune.tuner.traffic.settings import MAX_REQUESTS


class CapacityConfig(Frozen):
    attainment: float = number("a share from 0.5 to 0.999", ge=0.5, le=0.999)
    demand: float | None = number("requests a second, above 0 and up to 1e9, or null", gt=0, le=1e9)
    width: float = number("a share of the rate, from 0.01 to 1", ge=0.01, le=1)
    max_requests: int = whole(30, MAX_REQUESTS)
    trial_requests: int = whole(10, MAX_REQUESTS)


class CostConfig(Frozen):
    gpu_hour: float | None = number("a price from 0 to 1e9, or null", ge=0, le=1e9)
    gpus: int = whole(1, 1 << 16)
