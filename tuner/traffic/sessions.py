"""The order of a file's rows, and the conversations that those of one session make."""

from collections.abc import Iterator, Sequence

import numpy as np

from servetune.runtime.base.errors import BadInput
from servetune.tuner.traffic.prompt import Prompt


def by_arrival(prompts: list[Prompt]) -> list[Prompt]:
    """Rows with no times stay in their order."""
    times = np.fromiter(_times(prompts), float, len(prompts))
    is_in_order = bool((times[:-1] <= times[1:]).all())
    return prompts if is_in_order else [prompts[index] for index in times.argsort(kind="stable")]


def _times(prompts: Sequence[Prompt]) -> Iterator[float]:
    """A session's later row needs none, and then follows the row before it."""
    is_timed, latest = prompts[0].arrival_s is not None, dict[str | None, float]()
    for prompt in prompts:
        time_s = latest.get(prompt.session) if prompt.arrival_s is None else prompt.arrival_s
        if (time_s is not None) != is_timed:
            raise BadInput(
                f"{prompt.origin} has {'no' if is_timed else 'an'} arrival time, unlike the first request. "
                "Give every request one, or use workload.replay=false."
            )
        if prompt.session is not None and time_s is not None:
            latest[prompt.session] = time_s
        yield time_s or 0


def joined_by_session(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Each session's first row, with all its other turns as `later`."""
    openings: list[Prompt] = []
    places: dict[str, int] = {}
    later: dict[int, list[Prompt]] = {}
    for prompt in prompts:
        place = len(openings) if prompt.session is None else places.setdefault(prompt.session, len(openings))
        if place == len(openings):
            openings.append(prompt)
        else:
            later.setdefault(place, []).extend(prompt.turns)
    for place, turns in later.items():
        openings[place] = openings[place]._replace(later=(*openings[place].later, *turns))
    return openings
