"""Backends that work side by side.

Each gets a thread, and the threads take turns: one runs until it waits for its worker. So a search needs no
locks of its own, and with a single backend there is no thread at all.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Generic, TypeVar

from servetune.tuner.backends.base import Backend
from servetune.tuner.base.console import say
from servetune.tuner.processes.worker import WorkerGone

AnyBackend = TypeVar("AnyBackend", bound=Backend)
_Item = TypeVar("_Item")
_Value = TypeVar("_Value")


class _Stopped(BaseException):
    """Unwinds a thread whose work is no longer wanted."""


class Turns:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()  # the thread that makes this has the first turn
        self._owner = threading.current_thread()
        self.stopping = False

    @contextmanager
    def taking(self) -> Iterator[None]:
        with self._lock:
            yield

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Lets the other threads run."""
        if self.stopping and threading.current_thread() is not self._owner:
            raise _Stopped
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()


class Pool(Generic[AnyBackend]):
    def __init__(self, backends: Iterable[AnyBackend], turns: Turns | None = None) -> None:
        self.backends = list(backends)
        self.turns = turns or Turns()

    def on_one(self, work: Callable[[AnyBackend], _Value]) -> _Value:
        """Always on the same backend while it lasts, since even GPUs of one model differ a little."""
        while True:
            try:
                return work(self.backends[0])
            except WorkerGone as gone:
                self._drop(self.backends[0], gone)

    def on_each(self, work: Callable[[AnyBackend], _Value]) -> list[_Value]:
        values: list[_Value] = []
        self._in_threads(lambda backend: values.append(work(backend)))
        return values

    def share(self, work: Callable[[AnyBackend, _Item], object], items: Iterator[_Item]) -> None:
        """An item is drawn only when a backend is free. If that one goes away, another takes the item."""
        unfinished: deque[_Item] = deque()

        def keep_busy(backend: AnyBackend) -> None:
            while True:
                item = unfinished.popleft() if unfinished else next(items, None)
                if item is None:
                    return
                try:
                    work(backend, item)
                except WorkerGone:
                    unfinished.append(item)
                    raise

        self._in_threads(keep_busy)
        while unfinished:
            self._in_threads(keep_busy)

    def _in_threads(self, work: Callable[[AnyBackend], object]) -> None:
        if len(self.backends) == 1:
            work(self.backends[0])
            return

        def in_turns(backend: AnyBackend) -> None:
            with self.turns.taking():
                try:
                    work(backend)
                except WorkerGone as gone:
                    self._drop(backend, gone)

        backends = list(self.backends)
        with self.turns.waiting(), ThreadPoolExecutor(len(backends)) as threads:
            self.turns.stopping = False
            try:
                ended, _ = wait([threads.submit(in_turns, b) for b in backends], return_when=FIRST_EXCEPTION)
            finally:
                self.turns.stopping = True
        for future in ended:
            future.result()

    def _drop(self, backend: AnyBackend, gone: WorkerGone) -> None:
        if len(self.backends) == 1:
            raise gone
        self.backends.remove(backend)
        backend.close()
        say(f"Going on with {len(self.backends)} workers: {gone}", "yellow")
