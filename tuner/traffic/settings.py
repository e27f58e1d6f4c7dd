"""The `workload` section of the config."""

from typing import Annotated, Literal

from pydantic import Field

from servetune.runtime.base.errors import BadInput
from servetune.runtime.scheduling.request import Sampling
from servetune.tuner.base.fields import AbsolutePath, Flag, Frozen, number, whole

MAX_REQUESTS = 1_000_000
MAX_RANDOM_TOKENS = 100_000_000  # in all prompts that are made up
MAX_THINK_S = 86_400

Turns = Literal["last", "all"]


class WorkloadConfig(Frozen):
    name: Literal["gsm8k", "mt_bench", "edits", "synthetic", "file"]
    path: AbsolutePath | None = Field(description="the path of a JSON Lines, JSON, CSV or Parquet file")
    replay: Flag
    requests: int = whole(1, MAX_REQUESTS)
    concurrency: int = whole(1, MAX_REQUESTS)
    rate: float | None = number("requests a second, from 0.001 up, or null", ge=1e-3)
    burstiness: float = number("a number from 0.01 to 1000", ge=0.01, le=1000)
    max_tokens: int = whole(1, 1 << 24)
    prompt_tokens: int = whole(1, 1 << 24)
    length_spread: float = number("a number from 0 to 1", ge=0, le=1)
    shared_prefix: int = whole(0, 1 << 24)
    prefix_groups: int = whole(1, MAX_REQUESTS)
    hash_ids: Flag
    hash_block: int | None = Field(strict=True, ge=1, le=1 << 24, description="a number of tokens, or null")
    turns: Turns | None = Field(description="last, all or null")
    think_time_s: float = number(f"seconds from 0 to {MAX_THINK_S}", ge=0, le=MAX_THINK_S)
    temperature: Annotated[float, number("", ge=0, le=0)] | Annotated[float, number("", ge=1e-6)] = Field(
        description="0 for greedy decoding, or a number from 1e-6 up"
    )
    top_p: float = number("a number from 1e-6 to 1", ge=1e-6, le=1)
    ignore_eos: Flag
    row_sampling: Flag
    chat_template: Flag
    warm_up: int = whole(0, MAX_REQUESTS)

    @property
    def is_closed_loop(self) -> bool:
        return self.rate is None and not self.replay

    @property
    def sampling(self) -> Sampling:
        """Of a request whose row has none of its own."""
        return Sampling(self.temperature, self.top_p)

    def check_prefixes(self) -> None:
        if self.shared_prefix and self.name != "synthetic":
            raise BadInput("workload.shared_prefix needs workload=synthetic. Add that, or use 0.")
        if self.prefix_groups > 1 and not self.shared_prefix:
            raise BadInput("workload.prefix_groups needs workload.shared_prefix. Add that, or use 1.")
        if self.shared_prefix > self.prompt_tokens:
            raise BadInput(
                f"workload.shared_prefix: {self.shared_prefix} is more than a prompt's {self.prompt_tokens} "
                "tokens, of which it is a part. Raise workload.prompt_tokens."
            )
