"""How a command's end becomes a message and an exit code."""

import sys
import traceback
from collections.abc import Callable

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.urls import with_urls_redacted
from servetune.tuner.trials.failure import GateFailed, RunFailed

DONE, FAILED, BAD_INPUT, GATE_FAILED, INTERRUPTED = 0, 1, 2, 3, 130


def exit_code_of(work: Callable[[], int]) -> int:
    try:
        return work()
    except (BadInput, RunFailed) as error:
        print(f"servetune: error: {with_urls_redacted(str(error))}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, BadInput) else FAILED
    except GateFailed as failure:
        print(f"servetune: gate failed: {failure}", file=sys.stderr)
        return GATE_FAILED
    except Exception:  # a bug; the other jobs of a sweep still run
        print(with_urls_redacted(traceback.format_exc()), end="", file=sys.stderr)
        return FAILED
