"""The parent of a started server. It leads their process group, and ends it if the tuner dies."""

import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from servetune.runtime.base.errors import BadInput
from servetune.tuner.processes.loop import answer_calls

_GRACE_S = 20


class Keeper:
    _server: subprocess.Popen[bytes]

    def start(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        with log.open("wb") as file:
            try:
                self._server = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment
                )
            except OSError as error:
                raise BadInput(
                    f"backend.command: {command[0]} cannot run ({error.strerror}). Mend it."
                ) from None

    def status(self) -> int | None:
        return self._server.poll()

    def stop(self) -> None:
        self._server.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._server.wait(_GRACE_S)


if __name__ == "__main__":
    answer_calls(lambda *_: [Keeper()])
