"""What the front and the engine's process tell each other, over a socket pair that only they hold."""

import pickle
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from servetune.runtime.scheduling.load import Load
from servetune.runtime.scheduling.request import Logprobs, Request

_LENGTH = struct.Struct("<Q")


class Submit(NamedTuple):
    number: int
    request: Request


class Cancel(NamedTuple):
    number: int


class Started(NamedTuple):
    """What is known of a prompt once its first token has come."""

    number: int
    cached_tokens: int
    logprobs: list[Logprobs]


# A request's number, its new tokens, their logprobs, each new round's accepted and verified drafts, and
# whether it has finished. Each row of each step has one, and a plain tuple is pickled five times as fast.
Grown = tuple[int, list[int], list[Logprobs], list[tuple[int, int]], bool]


class StepReport(NamedTuple):
    """The first says that the engine is ready."""

    load: Load
    started: list[Started]
    grown: list[Grown]


def framed(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


class Frames:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def completed_by(self, data: bytes) -> Iterator[Any]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            message = pickle.loads(buffer[_LENGTH.size : end])
            del buffer[:end]
            yield message
