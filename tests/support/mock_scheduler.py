"""The attributes of vLLM's scheduler that our plugin changes, with the plugin's own code before them."""

import os
from types import SimpleNamespace

from aiohttp import web

from servetune.vllm_plugin.limits import LONG_PREFILL, SEQUENCES, TOKENS, Limits, Refused
from servetune.vllm_plugin.names import SECRET_HEADER, SECRET_VARIABLE


def scheduler_of(release, sequences=1024, tokens=8192, threshold=0, drafts=0, unfinished=lambda: 0):
    return SimpleNamespace(
        scheduler_config=SimpleNamespace(
            max_num_batched_tokens=tokens, long_prefill_token_threshold=threshold
        ),
        vllm_config=SimpleNamespace(model_config=SimpleNamespace(enforce_eager=False)),
        max_num_running_reqs=sequences,
        max_num_scheduled_tokens=tokens,
        num_spec_tokens=drafts,
        dynamic_sd_lookup=None,
        get_num_unfinished_requests=unfinished,
        **({"max_num_active_reqs": sequences} if release.startswith("0.36") else {}),
    )


class MockScheduler:
    def __init__(self, settings, release, unfinished):
        self._gemms = [[4096, 4096, 2]] if settings.get("quantization") == "mxfp8" else []
        defaults = {SEQUENCES: 1024, TOKENS: 8192, LONG_PREFILL: 0}
        given = (int(settings.get(flag, default)) for flag, default in defaults.items())
        self._scheduler, self._release, self._limits = (
            scheduler_of(release, *given, 0, unfinished),
            release,
            None,
        )

    def flags(self):
        scheduler = self._scheduler
        return {
            SEQUENCES: getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs),
            TOKENS: scheduler.max_num_scheduled_tokens,
            LONG_PREFILL: scheduler.scheduler_config.long_prefill_token_threshold,
        }

    async def set_limits(self, request):
        assert request.headers[SECRET_HEADER] == os.environ[SECRET_VARIABLE]
        try:
            self._limits = self._limits or Limits(self._scheduler, self._release)
            self._limits.set(await request.json())
        except Refused as refusal:
            return web.json_response({"refusal": str(refusal)})
        return web.json_response({"started": self._limits.started, "gemms": self._gemms})
