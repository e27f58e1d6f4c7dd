"""Which backend is measured, and how to reach or start it."""

import shlex
from typing import Annotated

from pydantic import AfterValidator, Field

from servetune.tuner.base.fields import Frozen, Name, Release, Seconds, whole
from servetune.tuner.base.secrets import concealed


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
    start_timeout_s: Seconds
    timeout_s: Seconds
    blocks: int = whole(1, 1000)
