"""Ctrl-C and SIGTERM. The first raises KeyboardInterrupt, and later ones leave its clean-up alone."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

from servetune.tuner.base.causes import causes

_TIME_LIMIT_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)  # a scheduler's warning
_AGAIN_AFTER_S = 0.01

_Handler = Callable[[int, FrameType | None], object]


@dataclass
class _Deferral:
    was_interrupted: bool = False


_deferrals: list[_Deferral] = []  # one for each `uninterrupted` block that is open


def are_handled() -> bool:
    return signal.getsignal(signal.SIGTERM) is _on_signal


def is_interrupt(error: BaseException | None) -> bool:
    """Also if a library has turned it into another error, as an import that is cut short may."""
    return any(isinstance(cause, KeyboardInterrupt | SystemExit) for cause in causes(error))


@contextmanager
def handled(until_exit: bool = False) -> Iterator[None]:
    """With `until_exit`, the signals are ignored afterwards, while Python shuts down."""
    with ExitStack() as undo:

        def install(number: int, handler: _Handler) -> None:
            previous = signal.signal(number, handler)
            undo.callback(signal.signal, number, signal.SIG_IGN if until_exit else previous or signal.SIG_DFL)

        if threading.current_thread() is threading.main_thread() and not are_handled():
            undo.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
            sys.unraisablehook = partial(_on_unraisable, sys.unraisablehook)
            install(signal.SIGTERM, _on_signal)
            if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as it is for a shell's background job
                install(signal.SIGINT, _on_signal)
            for number in _TIME_LIMIT_SIGNALS:
                if callable(theirs := signal.getsignal(number)):
                    install(number, partial(_on_time_limit, theirs))
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """An interrupt that comes meanwhile is raised at the end."""
    deferral = _Deferral()
    _deferrals.append(deferral)
    try:
        yield
    finally:
        _deferrals.pop()
    if deferral.was_interrupted:
        _interrupt()


def _interrupt() -> None:
    if _deferrals:
        _deferrals[-1].was_interrupted = True
    elif not is_interrupt(sys.exception()):
        raise KeyboardInterrupt


def _on_signal(number: int, frame: FrameType | None) -> None:
    # Raised inside a task, it would leave asyncio with tasks to complain of. A callback runs between them.
    with suppress(KeyError, AttributeError, RuntimeError):  # no loop is running
        sys.modules["asyncio"].get_running_loop().call_soon_threadsafe(_interrupt)
        return
    _interrupt()


def _on_time_limit(theirs: _Handler, number: int, frame: FrameType | None) -> None:
    """submitit's handler requeues the job and exits, or else raises an ordinary error."""
    with uninterrupted():
        try:
            theirs(number, frame)
        except Exception:
            _interrupt()


def _on_unraisable(previous: Callable[[Any], object], unraisable: Any) -> None:
    """Python would print and drop an interrupt that falls in a finaliser, so it is sent again."""
    if not isinstance(unraisable.exc_value, KeyboardInterrupt):
        previous(unraisable)
        return
    threading.Timer(_AGAIN_AFTER_S, _send_again).start()


def _send_again() -> None:
    if are_handled():
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
