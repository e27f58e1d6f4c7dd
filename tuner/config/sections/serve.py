"""Where `servetune serve` listens, and what it admits."""

from typing import Annotated

from pydantic import Field

from servetune.tuner.base.fields import Frozen, Name, Seconds, number, whole


class ServeConfig(Frozen):
    host: Name = Field(description="an address of this machine, such as 127.0.0.1")
    port: int = whole(0, 65535)
    name: Name | None = Field(description="the name that clients give the model, or null")
    context: Annotated[int, whole(2, 1 << 24)] | None = Field(
        description=f"a whole number from 2 to {1 << 24}, or null"
    )
    max_queue: int = whole(0, 1_000_000)
    max_body_mb: float = number("a number above 0, up to 1024", gt=0, le=1024)
    drain_s: Seconds
