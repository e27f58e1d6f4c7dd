"""One point of the serving search: a graph list, and a value for each knob."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from servetune.kernels.gemm.tiles import Tiles
from servetune.tuner.base.text import as_typed
from servetune.tuner.config.graph_lists import default_sizes
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serving import GraphsConfig
from servetune.tuner.trials.trial import Trial

_LONGEST_SHOWN = 60
# What a change takes, from least to most.
Cost = Literal["nothing", "graphs", "reload", "restart"]


@dataclass(frozen=True)
class StudyKnob:
    """A knob as one study has it. The result lists these, so reports and exports know no knob by name."""

    name: str
    key: str
    default: Any
    title: str
    label: str  # in a trial's name, with {} for the value
    cost: Cost
    is_load: bool = False  # it changes the traffic, so only a Pareto front spans its values
    is_quiet: bool = False  # a trial's name leaves out its default

    def is_default(self, value: Any) -> bool:
        return bool(value == frozen(self.default))


class _FrozenMapping(dict[str, Any]):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def frozen(value: Any) -> Any:
    """A knob's value, in a form that can be hashed."""
    if isinstance(value, Mapping):
        return _FrozenMapping({name: frozen(item) for name, item in value.items()})
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class Settings:
    batch_sizes: tuple[int, ...]
    padding: bool
    values: tuple[Any, ...]
    knobs: tuple[StudyKnob, ...] = field(compare=False, repr=False)
    has_graphs: bool = True  # or else the engine keeps its own list, and ours is empty
    # By config key, what a fresh start needs beside the knobs, to run as this trial did.
    pinned: Mapping[str, Any] = field(default_factory=dict, compare=False)
    _given_sizes: tuple[int, ...] = field(default=(), compare=False, repr=False)

    @classmethod
    def default(cls, config: Config, knobs: Sequence[StudyKnob]) -> "Settings":
        values = tuple(frozen(knob.default) for knob in knobs)
        if config.backend.base == "stock":
            return cls((), True, values, tuple(knobs), has_graphs=False)
        sizes = config.graphs.batch_sizes
        return cls(sizes, config.graphs.padding, values, tuple(knobs), _given_sizes=sizes)

    def __getitem__(self, name: str) -> Any:
        return next(value for knob, value in self.items() if knob.name == name)

    def get(self, name: str, otherwise: Any = None) -> Any:
        """For a knob that a study may lack."""
        return next((value for knob, value in self.items() if knob.name == name), otherwise)

    def items(self) -> Iterator[tuple[StudyKnob, Any]]:
        return zip(self.knobs, self.values, strict=True)

    @property
    def keeps_the_load(self) -> bool:
        return all(knob.is_default(value) for knob, value in self.items() if knob.is_load)

    @property
    def configured_sizes(self) -> tuple[int, ...]:
        """A list that reaches the batch limit grows with it, or the larger batches would run eagerly."""
        sizes = self._given_sizes
        for knob, limit in self.items():
            if knob.key == "engine.max_batch" and sizes and knob.default <= sizes[-1] < limit:
                return (*sizes, *(size for size in default_sizes(limit) if size > sizes[-1]))
        return sizes

    def in_effect(self) -> list[tuple[StudyKnob, Any]]:
        """Without those that are left to the engine, and the features that stay off."""
        return [
            (knob, value)
            for knob, value in self.items()
            if value is not None
            and not (isinstance(value, int) and value == 0 == knob.default)
            and not (knob.is_quiet and knob.is_default(value))
        ]

    def with_values(self, values: Mapping[str, Any]) -> "Settings":
        """`values` is by the knobs' names. Other names in it are passed over, and nothing stays pinned."""
        turned = tuple(frozen(values.get(knob.name, value)) for knob, value in self.items())
        changed = replace(self, values=turned, pinned={})
        by_key = {knob.key: value for knob, value in changed.items() if self.has_graphs}
        sizes = by_key.get("graphs.batch_sizes", self.batch_sizes)
        configured = self._given_sizes if "graphs.batch_sizes" in by_key else self.configured_sizes
        return changed.with_graphs(
            changed.configured_sizes if sizes == configured else sizes,
            by_key.get("graphs.padding", self.padding),
        )

    def with_graphs(self, batch_sizes: Iterable[int], padding: bool) -> "Settings":
        return replace(self, batch_sizes=tuple(batch_sizes), padding=padding)

    def with_stored(self, stored: Mapping[str, Any]) -> "Settings":
        """From what `plain` gave. What that lacks stays as it is here."""
        settings = replace(self.with_values(stored), pinned=stored.get("pinned", {}))
        return settings.with_graphs(**stored["graphs"]) if "graphs" in stored else settings

    def plain(self) -> dict[str, Any]:
        graphs = {"batch_sizes": self.batch_sizes, "padding": self.padding}
        pinned = {"pinned": dict(self.pinned)} if self.pinned else {}
        return {"graphs": graphs} | {knob.name: value for knob, value in self.items()} | pinned

    def changes(self) -> dict[str, Any]:
        """By config key: the graph list, each knob that is not at its default, and what is pinned."""
        turned = {knob.key: value for knob, value in self.items() if not knob.is_default(value)}
        turned |= self.pinned
        graphs = {"graphs.batch_sizes": self.batch_sizes, "graphs.padding": self.padding}
        return graphs | turned if self.has_graphs else turned

    def applied_to(self, config: Config) -> Config:
        return config.changed(self.changes())

    def trial(self, config: Config, tiles: Tiles) -> Trial:
        """It keeps the weights and prompts of `config`, unless one of its knobs needs others."""
        reloads = {
            knob.key: value
            for knob, value in self.items()
            if knob.cost in ("reload", "restart") and not knob.is_default(value)
        }
        reloads |= {key: value for key, value in self.pinned.items() if not key.startswith("draft.")}
        return Trial(self.applied_to(config), tiles, config.changed(reloads) if reloads else config)

    def __str__(self) -> str:
        graphs = (
            [str(GraphsConfig(batch_sizes=self.batch_sizes, padding=self.padding))] if self.has_graphs else []
        )
        knobs = (
            knob.label.format(as_shown(value))
            for knob, value in self.in_effect()
            if not knob.key.startswith("graphs.")
        )
        return ", ".join([*graphs, *knobs])


def as_shown(value: Any) -> str:
    if value is None:
        return "not set"
    text = as_typed(value)
    return (
        text
        if len(text) <= _LONGEST_SHOWN
        else f"{text[: _LONGEST_SHOWN // 2]}...{text[-_LONGEST_SHOWN // 3 :]}"
    )
