"""The process of one `servetune.run`. Its arguments are a file for the outcome, and then the command's."""

import json
import os
import signal
import sys
import threading
from dataclasses import asdict
from pathlib import Path

from servetune.tuner.cli import main
from servetune.tuner.cli.outcome import outcome


def _stop_with_the_caller() -> None:
    """Only the caller holds the other end of stdin, so that closes when it dies."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    file = Path(sys.argv.pop(1))
    threading.Thread(target=_stop_with_the_caller, daemon=True).start()
    try:
        sys.exit(main())
    finally:
        file.write_text(json.dumps(asdict(outcome), default=str))
