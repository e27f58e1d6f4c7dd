"""The `workload` section of the config."""

from typing import Annotated, Literal

from pydantic import Field

from servetune.tuner.base.fields import AbsolutePath, Flag, Frozen, number, whole

MAX_REQUESTS = 1_000_000
MAX_RANDOM_TOKENS = 100_000_000  # in all prompts that are made up


class WorkloadConfig(Frozen):
    name: Literal["gsm8k", "mt_bench", "synthetic", "file"]
    path: AbsolutePath | None = Field(description="the path of a JSON Lines, JSON, CSV or Parquet file")
    replay: Flag
    requests: int = whole(1, MAX_REQUESTS)
    concurrency: int = whole(1, MAX_REQUESTS)
    rate: float | None = number("requests a second, from 0.001 up, or null", ge=1e-3)
    burstiness: float = number("a number from 0.01 to 1000", ge=0.01, le=1000)
    max_tokens: int = whole(1, 1 << 24)
    prompt_tokens: int = whole(1, 1 << 24)
    length_spread: float = number("a number from 0 to 1", ge=0, le=1)
    temperature: Annotated[float, number("", ge=0, le=0)] | Annotated[float, number("", ge=1e-6)] = Field(
        description="0 for greedy decoding, or a number from 1e-6 up"
    )
    top_p: float = number("a number from 1e-6 to 1", ge=1e-6, le=1)
    ignore_eos: Flag
    chat_template: Flag
    warm_up: int = whole(0, MAX_REQUESTS)

    @property
    def is_closed_loop(self) -> bool:
        return self.rate is None and not self.replay
