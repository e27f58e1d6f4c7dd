"""How many sequences the server holds. A request keeps its places until its reply has been sent."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from servetune.runtime.server.errors import unavailable


class Admission:
    def __init__(self, most: int) -> None:
        self._most, self._held = most, 0
        self.is_empty = asyncio.Event()
        self.is_empty.set()

    @contextmanager
    def holding(self, places: int) -> Iterator[None]:
        if self._held + places > self._most:
            raise unavailable(
                f"The server is full: it holds {self._most} sequences at most. Try again shortly."
            )
        self._held += places
        self.is_empty.clear()
        try:
            yield
        finally:
            self._held -= places
            if not self._held:
                self.is_empty.set()
