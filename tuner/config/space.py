"""search.space: a tree like the config's, whose leaves are lists of choices or ranges."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.text import as_typed

MOST_CHOICES = 1000
MOST_SETUPS = 256
FIRST_TRIED = 4  # of a range's values, before any sampling
_POINTS_OF_A_RANGE = 33  # if it has no step
_RANGE_KEYS = {"low", "high", "step", "log"}
_GROUPS = {"draft": "draft.name", "arm": "arm.name"}
PRECISION_KEYS = ("model.dtype", "model.quantization", "kv.dtype", "gemm.activations")
_LAYOUT_KEY = re.compile(r"arm\.name|(parallel|context)\.(tp|ep|attention_dp)")


@dataclass(frozen=True)
class Leaf:
    key: str
    values: list[Any]
    is_a_range: bool = False


def is_a_precision_flag(text: str) -> bool:
    """Of an engine. A draft's own precision is none, since it changes no token."""
    return bool(re.search("dtype|quantiz", text)) and "specul" not in text


def setup_kind(key: str, values: Sequence[Any]) -> Literal["precision", "layout"] | None:
    if key in PRECISION_KEYS or (key.startswith("backend.args.") and is_a_precision_flag(f"{key} {values}")):
        return "precision"
    return "layout" if _LAYOUT_KEY.fullmatch(key) else None


def first_trials(leaves: Sequence[Leaf]) -> int:
    """Every precision with every layout, and then each other choice, one change at a time."""
    setups = [len(leaf.values) for leaf in leaves if setup_kind(leaf.key, leaf.values)]
    others = (leaf for leaf in leaves if not setup_kind(leaf.key, leaf.values))
    in_turn = sum(FIRST_TRIED if leaf.is_a_range else len(leaf.values) for leaf in others)
    return in_turn + (min(math.prod(setups), MOST_SETUPS) if setups else 0)


def leaves_of(space: Mapping[str, Any], section: str = "") -> Iterator[Leaf]:
    for name, given in space.items():
        key = f"{section}{name}"
        if isinstance(given, Mapping) and _RANGE_KEYS.isdisjoint(given):
            yield from leaves_of(given, f"{key}.")
        elif isinstance(given, Mapping):
            yield Leaf(key, _range(f"search.space.{key}", given), is_a_range=True)
        elif isinstance(given, list | tuple) and 0 < len(given) <= MOST_CHOICES:
            yield Leaf(_GROUPS.get(key, key), list(given))
        elif given is not None:
            raise BadInput(
                f"search.space.{key}: {as_typed(given)[:80]} is not valid. Use a list of 1 to {MOST_CHOICES} "
                "choices such as [32,64], or a range such as {low:32,high:256}."
            )


def _range(key: str, given: Mapping[str, Any]) -> list[Any]:
    low, high, step, log = (given.get(name) for name in ("low", "high", "step", "log"))
    numbers = (low, high, 1 if step is None else step)
    if given.keys() - _RANGE_KEYS or log not in (None, True, False) or not all(map(_is_a_number, numbers)):
        raise BadInput(f"{key}: a range has the numbers low and high, and may have a step or log:true.")
    assert low is not None and high is not None
    if low > high:
        raise BadInput(f"{key}: the range from {low} to {high} is empty. Make low the smaller.")
    if (log and (step is not None or low <= 0)) or (step is not None and step <= 0):
        raise BadInput(f"{key}: use either a step above 0, or log:true with a low above 0.")
    are_whole = all(type(number) is int for number in numbers)
    if step is None:
        points = (np.geomspace if log else np.linspace)(low, high, _POINTS_OF_A_RANGE).tolist()
        inner = [round(point) if are_whole else float(f"{point:.4g}") for point in points]
        return sorted({low, high, *(point for point in inner if low < point < high)})
    count = math.floor((high - low) / step + 1e-9) + 1
    if count > MOST_CHOICES:
        raise BadInput(
            f"{key}: that is {count:,} values, and {MOST_CHOICES} are the most. Use a larger step."
        )
    return [low + n * step if are_whole else round(low + n * step, 10) for n in range(count)]


def _is_a_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e18
