"""The tuner's end of our plugin's route, which changes a running vLLM's limits."""

import asyncio
from collections.abc import Mapping
from typing import Any

from servetune.tuner.backends.servers.endpoint import Endpoint, ServerFault
from servetune.tuner.trials.measurement import LiveLimits
from servetune.vllm_plugin.names import LIVE_PATH, SECRET_HEADER

_ATTEMPTS, _PAUSE_S = 20, 0.25  # for the requests that a pruned or failed trial has left to end


async def set_limits(endpoint: Endpoint, secret: str, limits: Mapping[str, int]) -> LiveLimits:
    """Those that are not named go back to their values at the start."""
    for _ in range(_ATTEMPTS):
        answer = await _ask(endpoint, secret, limits)
        if "still serving" not in answer.get("refusal", ""):
            break
        await asyncio.sleep(_PAUSE_S)
    if limits and "refusal" in answer:
        raise ServerFault(f"the running server's limits could not be changed: {answer['refusal']}")
    return LiveLimits(
        answer.get("started", {}),
        tuple(answer.get("needs_room", ())),
        answer.get("refusal"),
        tuple(map(tuple, answer.get("gemms", ()))),
    )


async def _ask(endpoint: Endpoint, secret: str, limits: Mapping[str, int]) -> dict[str, Any]:
    status, answer = await endpoint.post(LIVE_PATH, dict(limits), {SECRET_HEADER: secret})
    if status == 200 and isinstance(answer, dict) and answer.keys() & {"started", "refusal"}:
        return answer
    cause = "it has not loaded servetune's plugin" if status < 500 else "servetune's plugin fails in it"
    return {"refusal": f"{cause} (HTTP {status})"}
