"""A program that answers line by line. Its parent is a worker, so it does not outlive the tuner."""

import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

from servetune.tuner.processes.loop import answer_calls


class Dialogue:
    _program: subprocess.Popen[str]

    def start(
        self, command: Sequence[str], environment: Mapping[str, str], mark: str
    ) -> tuple[str, str | None]:
        """Returns what it printed, and its first answer. An answer is a line that starts with `mark`."""
        self._mark = mark
        try:
            self._program = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                errors="replace",
            )
        except OSError:  # a start says why
            return "", None
        return self._read()

    def ask(self, line: str) -> str | None:
        """None if it has ended."""
        with suppress(OSError):
            print(line, file=self._program.stdin, flush=True)
        return self._read()[1]

    def _read(self) -> tuple[str, str | None]:
        printed: list[str] = []
        for line in self._program.stdout or ():
            if line.startswith(self._mark):
                return "".join(printed), line.removeprefix(self._mark)
            printed.append(line)
        return "".join(printed), None


if __name__ == "__main__":
    answer_calls(lambda *_: [Dialogue()])
