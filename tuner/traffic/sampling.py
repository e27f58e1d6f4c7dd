"""The sampling settings that rows hold. They win over the run's, and what cannot be applied is named."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from servetune.runtime.base.notices import Notice
from servetune.runtime.chat import values
from servetune.runtime.scheduling.request import GREEDY, Request
from servetune.tuner.traffic import cells
from servetune.tuner.traffic.columns import own_name
from servetune.tuner.traffic.conversation import Conversation
from servetune.tuner.traffic.layouts import plain
from servetune.tuner.traffic.prompt import Prompt
from servetune.tuner.traffic.settings import WorkloadConfig
from servetune.tuner.traffic.unused import CONFLICTING, NO_TEMPERATURE, SAMPLING, SUPERSEDED, Unused

Cells = Sequence[tuple[str, Any]]  # each with its column's name, the preferred one first

_OF_SAMPLING = tuple(vars(GREEDY))
_OF_STOPPING = ("ignore_eos", "stop", "stop_token_ids")
COMMON_SETTINGS = frozenset((*_OF_SAMPLING, *_OF_STOPPING, "seed"))  # every backend is given these
_LEAST = 1e-6  # of a temperature or a top_p, as in the config
# Clients send these values by default, and each is what a run does anyway.
_WITHOUT_EFFECT = {
    **dict.fromkeys(("n", "bestof", "repetitionpenalty", "paralleltoolcalls"), 1),
    **dict.fromkeys(("frequencypenalty", "presencepenalty", "minp", "mintokens"), 0),
    **{"logprobs": False, "toplogprobs": 0, "toolchoice": "auto", "responseformat": {"type": "text"}},
    "seed": -1,
}


def _number(low: float, high: float, cell: Any) -> float:
    number = cells.number(cell)
    if number is None or not low <= number <= high:
        raise ValueError(f"is not valid. Write a number from {low:g} to {high:g}")
    return number


def _temperature(cell: Any) -> float:
    """Clients write a tiny one to mean greedy."""
    number = _number(0, 1e6, cell)
    return number if number >= _LEAST else 0


def _whole(low: int, high: int, cell: Any) -> int:
    number = _typed(cell)  # a float would round a large seed
    number = number if type(number) is int else cells.number(cell)
    if number is None or number % 1 or not low <= number <= high:
        raise ValueError(f"is not valid. Write a whole number from {low} to {high}")
    return int(number)


def _stops(cell: Any) -> list[str]:
    is_a_list = type(cell) is not str or re.match(r"""\[\s*['"\]]""", cell)
    stops = values.items(cell) if is_a_list else [cell]
    if not all(type(stop) is str and stop for stop in stops):
        raise ValueError('is not a list of texts. Write one such as ["END"]')
    return list(map(values.text, stops))


_READERS: dict[str, Callable[[Any], Any]] = {
    "temperature": _temperature,
    "top_p": partial(_number, _LEAST, 1),
    "top_k": lambda cell: max(_whole(-1, 2**31 - 1, cell), 0),  # -1 and 0 both keep all
    "min_p": partial(_number, 0, 1),
    "repetition_penalty": partial(_number, _LEAST, 1e6),
    "presence_penalty": partial(_number, -2, 2),
    "frequency_penalty": partial(_number, -2, 2),
    "seed": partial(_whole, -(2**63), 2**63 - 1),
    "ignore_eos": cells.flag,
    "stop": _stops,
    "stop_token_ids": cells.token_ids,
    "min_tokens": cells.length,
    "logit_bias": cells.fields,
    "cache_salt": lambda cell: values.text(str(cell)),
}
KNOWN_SETTINGS = tuple(_READERS)  # no backend is given any other
_NAMES = {plain(name): name for name in KNOWN_SETTINGS}


def _typed(cell: Any) -> Any:
    """CSV has only text."""
    value = values.decoded(cell.lower()) if type(cell) is str else cell
    return cell if value is None else value


def with_effect(row: Cells) -> Iterator[tuple[str, Any]]:
    """Those that are neither empty nor neutral. A line break is a stop string, and not an empty cell."""
    for column, cell in row:
        name, value = own_name(column), _typed(cell)
        is_a_blank_stop = name == "stop" and type(cell) is str and "\n" in cell
        if (is_a_blank_stop or not values.is_empty(value)) and value != _WITHOUT_EFFECT.get(name):
            yield column, cell


def own_settings(row: Cells, prompt: Prompt, workload: WorkloadConfig, unused: Unused) -> dict[str, Any]:
    """Those in which the row's request differs from the run's."""
    given: dict[str, Any] = {}
    for column, cell in with_effect(row):
        name = _NAMES.get(own_name(column), column.strip())
        try:
            value = _READERS[name](cell) if name in _READERS else cell
        except ValueError as error:
            raise cells.bad_cell(prompt.origin, column, cell, error) from None
        if given.setdefault(name, value) != value:
            unused.add(CONFLICTING, column, prompt.number)
    is_of_a_trace = isinstance(prompt.content, int)
    as_run = vars(workload.sampling) | {"ignore_eos": workload.ignore_eos or is_of_a_trace}
    own = {name: value for name, value in given.items() if value != as_run.get(name)}
    if not given.get("temperature", workload.temperature):
        own.pop("seed", None)
        for name in ("top_p", "top_k", "min_p"):
            if own.pop(name, None) and "temperature" not in given:
                unused.add(NO_TEMPERATURE, name, prompt.number)
    for name in _OF_STOPPING if is_of_a_trace else ():  # its output's length stands for them
        if own.pop(name, None) is not None:
            unused.add(SUPERSEDED, name, prompt.number)
    if "stop_token_ids" in own:  # the request's stop tokens no longer tell this
        own.setdefault("ignore_eos", workload.ignore_eos)
    return own


def with_settings(request: Request, own: Mapping[str, Any], model_stops: frozenset[int]) -> Request:
    """With all that a request can hold. Stop strings are left to its client."""
    if not own:
        return request
    stops = request.stop_tokens
    if "ignore_eos" in own:
        stops = frozenset() if own["ignore_eos"] else model_stops
    return replace(
        request,
        stop_tokens=stops.union(own.get("stop_token_ids", ())),
        seed=own.get("seed", request.seed) % 2**63,
        sampling=replace(request.sampling, **{name: own[name] for name in _OF_SAMPLING if name in own}),
        cache_salt=f"row {own['cache_salt']}" if "cache_salt" in own else None,
    )


def unapplied(conversations: Sequence[Conversation], applied: Collection[str]) -> list[Notice]:
    """Names the rows' settings that a backend has no way to apply."""
    unused = Unused(conversations[0].turns[0].row[0])
    for turn in (turn for conversation in conversations for turn in conversation.turns):
        for name in turn.settings:
            if name not in applied:
                unused.add(SAMPLING, name, turn.row[1])
    return unused.notices()
