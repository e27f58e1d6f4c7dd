"""How a command's end becomes a message and an exit code."""

import sys
import traceback
from collections.abc import Callable

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.disk import full_disk_behind
from servetune.tuner.base.interrupts import is_interrupt
from servetune.tuner.base.secrets import masked
from servetune.tuner.cli.outcome import outcome
from servetune.tuner.trials.failure import GateFailed, RunFailed

DONE, FAILED, BAD_INPUT, GATE_FAILED, INTERRUPTED = 0, 1, 2, 3, 130


def exit_code_of(work: Callable[[], int]) -> int:
    """Raises KeyboardInterrupt and DiskFull, which end more than one job."""
    try:
        return work()
    except Exception as error:
        if full := full_disk_behind(error):
            raise full from None
        if is_interrupt(error):
            raise KeyboardInterrupt from None
        return _explain(error)


def say_error(error: Exception) -> None:
    outcome.error = masked(str(error))
    print(f"servetune: error: {outcome.error}", file=sys.stderr)


def _explain(error: Exception) -> int:
    if isinstance(error, BadInput | RunFailed):
        say_error(error)
        return BAD_INPUT if isinstance(error, BadInput) else FAILED
    if isinstance(error, GateFailed):
        print(f"servetune: gate failed: {error}", file=sys.stderr)
        return GATE_FAILED
    # A bug. The other jobs of a sweep still run.
    outcome.error = masked(traceback.format_exc())
    print(outcome.error, end="", file=sys.stderr)
    return FAILED
