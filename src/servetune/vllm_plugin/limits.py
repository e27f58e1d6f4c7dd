"""Changes the limits of a running scheduler. All of this is private to vLLM, so it checks before it acts."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

SEQUENCES, TOKENS, LONG_PREFILL = "max-num-seqs", "max-num-batched-tokens", "long-prefill-token-threshold"
DRAFT_LENGTH = "speculative-config.num_speculative_tokens"

# By release, the attribute that limits admission. 0.36 still has the older one, but only asserts on it.
_ADMISSION = {"0.26": "max_num_running_reqs", "0.36": "max_num_active_reqs"}
_DRAFTS_AS_SCHEDULED = ("0.36",)  # 0.26's model runner drafts its whole length, whatever is scheduled


class Refused(Exception):
    pass


class Limits:
    """One scheduler's. It remembers them as they were at the start, which is as high as they can go."""

    def __init__(self, scheduler: Any, version: str) -> None:
        release = ".".join(version.split(".")[:2])
        if release not in _ADMISSION:
            raise Refused(f"its scheduler is known only in releases {' and '.join(_ADMISSION)}")
        self._scheduler, self._admission = scheduler, _ADMISSION[release]
        try:
            self.started = {
                SEQUENCES: getattr(scheduler, self._admission),
                TOKENS: scheduler.scheduler_config.max_num_batched_tokens,
                LONG_PREFILL: scheduler.scheduler_config.long_prefill_token_threshold,
            }
            self._drafting_slots = self.started[TOKENS] - scheduler.max_num_scheduled_tokens
            self._schedule, self.needs_room = scheduler.dynamic_sd_lookup, []
            if scheduler.num_spec_tokens and release in _DRAFTS_AS_SCHEDULED:
                self.started[DRAFT_LENGTH] = scheduler.num_spec_tokens
                # Decode graphs exist only for the lengths that a schedule named at the start.
                if not (self._schedule or scheduler.vllm_config.model_config.enforce_eager):
                    self.needs_room = [DRAFT_LENGTH]
        except AttributeError as error:
            raise Refused(f"its scheduler is not as expected: {error}") from None

    def set(self, wanted: Mapping[str, int]) -> None:
        """Those that are not named go back to their values at the start."""
        scheduler, limits = self._scheduler, {**self.started, **wanted}
        for name, value in wanted.items():
            self._check(name, value)
        if scheduler.get_num_unfinished_requests():
            raise Refused("it is still serving requests")
        setattr(scheduler, self._admission, limits[SEQUENCES])
        scheduler.max_num_scheduled_tokens = limits[TOKENS] - self._drafting_slots
        scheduler.scheduler_config.long_prefill_token_threshold = limits[LONG_PREFILL]
        scheduler.dynamic_sd_lookup = self._schedule
        if DRAFT_LENGTH in wanted and DRAFT_LENGTH not in self.needs_room:
            scheduler.dynamic_sd_lookup = [wanted[DRAFT_LENGTH]] * (scheduler.max_num_running_reqs + 1)

    def _check(self, name: str, value: object) -> None:
        if name not in self.started or type(value) is not int:
            raise Refused(f"{name} cannot be set to {value!r}")
        least = {SEQUENCES: 1, TOKENS: self._drafting_slots + 1}.get(name, 0)
        most = value if name == LONG_PREFILL else self.started[name]
        if not (most if name in self.needs_room else least) <= value <= most:
            raise Refused(f"{name} cannot go from {self.started[name]} to {value} without a restart")


def _set_limits(core: Any, request: str) -> str:
    """A method of vLLM's EngineCore, which calls it between two steps."""
    from vllm import __version__

    answer: dict[str, Any] = {}
    try:
        if not hasattr(core, "servetune_limits"):
            answer["gemms"] = core.collective_rpc("servetune_gemms")[0]
            core.servetune_limits = Limits(core.scheduler, __version__)
        limits = core.servetune_limits
        limits.set(json.loads(request))
        answer |= {"started": limits.started, "needs_room": limits.needs_room}
    except Refused as refusal:
        answer["refusal"] = str(refusal)
    return json.dumps(answer)


def _gemms(worker: Any) -> list[list[int]]:
    """A method of vLLM's workers. It gives N, K and the count of each shape of MXFP8 linear layer."""
    shapes: Counter[tuple[int, int]] = Counter()
    for layer in worker.get_model().modules():
        method = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
        kernel_classes = type(getattr(method, "kernel", None)).__mro__
        if any(kind.__name__ == "Mxfp8LinearKernel" for kind in kernel_classes):
            shapes[layer.output_size_per_partition, layer.input_size_per_partition] += 1
    return [[*shape, count] for shape, count in shapes.items()]


def install() -> None:
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.worker.worker_base import WorkerBase

    EngineCore.servetune_set_limits = _set_limits
    WorkerBase.servetune_gemms = _gemms
