"""Where work runs, and where its runs are logged."""

from typing import Annotated

from pydantic import Field

from servetune.tuner.base.fields import Frozen, Name, Seconds, Url, whole


class TrackingConfig(Frozen):
    uri: Url | None = Field(pattern="^https?://.", description="a URL such as http://HOST:5000, or null")
    experiment: Name = Field(description="a name of up to 200 characters")
    series: Name | None = Field(description="a name of up to 200 characters, or null")
    label: Name | None = Field(description="a name of up to 200 characters, or null")


class ClusterConfig(Frozen):
    address: Url | None = Field(
        pattern=r"^(auto|local|ray://.+|[^/]+:\d{1,5})$",
        description="auto, local, HOST:PORT, a ray:// URL, or null",
    )
    workers: Annotated[int, whole(1, 1024)] | None = Field(
        description="a whole number from 1 to 1024, or null"
    )
    device: Name | None = Field(description="a GPU's name, or null")


class WorkerConfig(Frozen):
    timeout_s: Seconds


class UiConfig(Frozen):
    port: int = whole(1, 65535)
