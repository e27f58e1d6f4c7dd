"""Rows that share a session, which are the turns of one conversation."""

from collections.abc import Sequence
from operator import attrgetter

from servetune.tuner.traffic.prompt import Prompt


def split_off_untimed_turns(prompts: list[Prompt]) -> tuple[list[Prompt], list[tuple[Prompt, int]]]:
    """A timed session's later rows need no time. Each comes with the place of the timed row before it."""
    others: list[Prompt] = []
    untimed, latest = [], dict[str, int]()
    for prompt in prompts:
        session = prompt.session
        if prompt.arrival_s is None and session in latest:
            untimed.append((prompt, latest[session]))
            continue
        if session is not None and prompt.arrival_s is not None:
            latest[session] = len(others)
        others.append(prompt)
    return others, untimed


def by_arrival(timed: list[Prompt], untimed: Sequence[tuple[Prompt, int]]) -> list[Prompt]:
    """A row without a time follows the row before it in its session."""
    if untimed:
        following: dict[int, list[Prompt]] = {}
        for prompt, place in untimed:
            following.setdefault(place, []).append(prompt._replace(arrival_s=timed[place].arrival_s))
        timed = [row for place, prompt in enumerate(timed) for row in (prompt, *following.get(place, ()))]
    timed.sort(key=attrgetter("arrival_s"))
    return timed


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
