"""Finding strings in text that comes piece by piece."""

from collections.abc import Sequence


def open_start(text: str, sought: str) -> int:
    """Where the longest end of `text` that could grow into `sought` starts; its length if there is none."""
    start = text.find(sought[0], max(len(text) - len(sought) + 1, 0))
    while start >= 0 and not sought.startswith(text[start:]):
        start = text.find(sought[0], start + 1)
    return len(text) if start < 0 else start


class StopStrings:
    """Lets text through up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str], keeps_stop: bool) -> None:
        self._stops, self._keeps_stop = stops, keeps_stop
        self._held = ""
        self.has_stopped = False

    def passed(self, text: str, is_last: bool = False) -> str:
        text, self._held = self._held + text, ""
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            self.has_stopped = True
            end, start = min(found)  # the first to be complete, however the text was cut into tokens
            return text[: end if self._keeps_stop else start]
        safe = len(text) if is_last else min(open_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]
