"""What the command line hands to a command."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from servetune.tuner.config.given import GivenConfig


class SweepMember(NamedTuple):
    parent: str | None  # the key of the sweep's run
    label: str  # the overrides that set this job apart


@dataclass(frozen=True)
class Invocation:
    command: str
    given: GivenConfig
    typed_keys: Sequence[str]  # the keys and groups on the command line
    # This config, with another value for a key or another option for a group. The last argument is the key
    # that holds the value, since a tile table is found relative to the file that sets that.
    recompose: Callable[[str, object, str], GivenConfig]
    sweep: SweepMember
