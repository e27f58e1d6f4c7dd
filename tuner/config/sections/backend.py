"""Which backend is measured, and how to reach or start it."""

import re
import shlex
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from servetune.tuner.base.fields import Frozen, Name, Release, Seconds, whole
from servetune.tuner.base.secrets import concealed
from servetune.tuner.base.text import flatten
from servetune.tuner.config.sections.engine_settings import EngineFlags, EngineVariables
from servetune.vllm_plugin.names import GEMM_VARIABLE, is_on

# vLLM's, SGLang's and TensorRT-LLM's, each with whether `true` turns the cache on.
_CACHE_SWITCHES = {
    "enable-prefix-caching": True,
    "no-enable-prefix-caching": False,
    "disable-radix-cache": False,
    "kv-cache-config.enable-block-reuse": True,
}
_PARALLEL_SIZE = re.compile(r"(?<!\S)--?((?:tensor|pipeline|data)-parallel-size|[tpd]p(?:-size)?)[ =](\d+)")


def _without_secrets(words: str) -> str:
    """The command line has moved its own away. Results of earlier releases may still hold some."""
    shlex.split(words)
    return concealed(words, {})


_ServerUrl = Annotated[
    str | None,
    Field(
        pattern=r"^https?://[^\s@?#/][^\s@?#]*$",
        description="a URL such as http://HOST:8000, or null. A key goes in the variable SERVETUNE_API_KEY",
    ),
]
_SCHEDULE_SETTINGS = ("num_speculative_tokens_per_batch_size", "draft_len_schedule", "speculative_adaptive")
_Words = Annotated[
    Annotated[str, AfterValidator(_without_secrets)] | None,
    Field(description="words as a shell splits them, with every quote closed, or null"),
]


class BackendConfig(Frozen):
    name: str = Field(description="the name of a backend")
    url: _ServerUrl
    metrics_url: _ServerUrl
    model: Name | None = Field(description="the name that the server gives its model, or null")
    version: Release
    command: _Words
    flags: _Words
    args: EngineFlags
    env: EngineVariables
    base: Literal["export", "stock"]
    start_timeout_s: Seconds
    timeout_s: Seconds
    blocks: int = whole(1, 1000)
    client_processes: Annotated[int, whole(1, 256)] | None = Field(
        description="a whole number from 1 to 256, or null"
    )

    @property
    def sets_speculation(self) -> bool:
        """Through the engine's own flags."""
        return "speculative" in " ".join([*self.args, self.flags or ""])

    @property
    def schedules_drafts(self) -> bool:
        """Through the engine's own flags, so that the draft length follows the batch."""
        given = f"{self.args} {self.flags}".replace("-", "_")
        return any(name in given for name in _SCHEDULE_SETTINGS)

    @property
    def own_prefix_cache(self) -> tuple[str, bool] | None:
        """The engine's own flag that switches its prefix cache, and whether it turns it on. The last wins."""
        words = [word for word in shlex.split(self.flags or "") if word.startswith("--")]
        given = [(f"backend.flags' {word}", word[2:], True) for word in words]
        given += [(f"backend.args.{name}", name, value) for name, value in flatten(self.args).items()]
        switches = [
            (key, _CACHE_SWITCHES[name.replace("_", "-")] == bool(value))
            for key, name, value in given
            if name.replace("_", "-") in _CACHE_SWITCHES
        ]
        return switches[-1] if switches else None

    def gpus_with(self, ranks: int) -> int:
        """The engine's own flags may replace that many tensor-parallel ranks, and multiply them."""
        given = " ".join([*(f"--{name}={value}" for name, value in self.args.items()), self.flags or ""])
        given = " ".join(given.replace("_", "-").split())
        sizes = {match[1][0]: int(match[2]) for match in _PARALLEL_SIZE.finditer(given)}
        shares_its_ranks = re.search("enable-dp-attention(?!=False)", given)  # in SGLang
        return max(
            sizes.get("t", ranks) * sizes.get("p", 1) * (1 if shares_its_ranks else sizes.get("d", 1)), 1
        )

    @property
    def uses_our_gemm(self) -> bool:
        return self.name == "vllm" and is_on(self.env.get(GEMM_VARIABLE))
