"""The parent of a started server. It leads their process group, and ends it if the tuner dies."""

import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.secrets import known_secrets, masked
from servetune.tuner.processes.loop import answer_calls

_GRACE_S = 20
_LAST_LINES_S = 0.3  # its children may keep the pipe open


class Keeper:
    _server: subprocess.Popen[bytes]
    _logging: threading.Thread

    def start(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        file = log.open("wb", buffering=0)
        try:
            self._server = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
            )
        except OSError as error:
            raise BadInput(f"backend.command: {command[0]} cannot run ({error.strerror}). Mend it.") from None
        self._logging = threading.Thread(
            target=_log, args=(self._server.stdout, file, known_secrets(environment)), daemon=True
        )
        self._logging.start()

    def status(self) -> int | None:
        if self._server.poll() is not None:
            self._logging.join(_LAST_LINES_S)
        return self._server.returncode

    def stop(self) -> None:
        self._server.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._server.wait(_GRACE_S)
        self._logging.join(_LAST_LINES_S)


def _log(output: BinaryIO, file: BinaryIO, secrets: list[str]) -> None:
    """The engines print their arguments as they start."""
    for line in output:
        with suppress(OSError):  # on a full disk, a pipe that nobody read would halt the server
            file.write(masked(line.decode(errors="replace"), secrets).encode())


if __name__ == "__main__":
    answer_calls(lambda *_: [Keeper()])
