"""The sampling settings that rows hold. A run applies its own to all, and names those that differ."""

from collections.abc import Mapping
from typing import Any

from servetune.runtime.base.notices import Notice
from servetune.runtime.chat import values
from servetune.runtime.chat.values import is_empty
from servetune.tuner.traffic.columns import own_name
from servetune.tuner.traffic.layouts import plain
from servetune.tuner.traffic.unused import SAMPLING, Unused

# Clients send these values by default, and each is what a run does anyway.
_WITHOUT_EFFECT = {
    **dict.fromkeys(("n", "best_of", "repetition_penalty", "parallel_tool_calls"), 1),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "min_tokens", "top_logprobs"), 0),
    **{"tool_choice": "auto", "response_format": {"type": "text"}},
}


class RowSampling:
    def __init__(self, source: str) -> None:
        self._source = source
        # Each setting's first two values, with their rows. Of two, at least one is not the run's.
        self._seen: dict[str, list[tuple[Any, int]]] = {}

    def add(self, name: str, cell: Any, number: int) -> None:
        seen = self._seen.setdefault(name, [])
        if len(seen) < 2 and not is_empty(cell):
            value = _typed(cell)
            if not is_empty(value) and not (seen and seen[0][0] == value):
                seen.append((value, number))

    def notices(self, applied: Mapping[str, Any]) -> list[Notice]:
        """`applied` holds the run's own settings."""
        as_run = {plain(name): value for name, value in {**_WITHOUT_EFFECT, **applied}.items()}
        unused = Unused(self._source)
        for name, seen in self._seen.items():
            for value, number in seen:
                if value != as_run.get(own_name(name)):
                    unused.add(SAMPLING, name, number)
        return unused.notices()


def _typed(cell: Any) -> Any:
    """CSV has only text."""
    if type(cell) is not str:
        return cell
    value = values.decoded(cell.lower())
    return cell if value is None else value
