"""One point of the serving search: a graph list, and a value for each knob."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from servetune.kernels.gemm.tiles import Tiles
from servetune.tuner.config.schema import Config
from servetune.tuner.config.sections.serving import GraphsConfig
from servetune.tuner.trials.trial import Trial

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


@dataclass(frozen=True)
class Settings:
    batch_sizes: tuple[int, ...]
    padding: bool
    values: tuple[Any, ...]
    knobs: tuple[StudyKnob, ...] = field(compare=False, repr=False)

    @classmethod
    def default(cls, config: Config, knobs: Sequence[StudyKnob]) -> "Settings":
        values = tuple(knob.default for knob in knobs)
        return cls(config.graphs.batch_sizes, config.graphs.padding, values, tuple(knobs))

    def __getitem__(self, name: str) -> Any:
        return next(value for knob, value in self.items() if knob.name == name)

    def items(self) -> Iterator[tuple[StudyKnob, Any]]:
        return zip(self.knobs, self.values, strict=True)

    @property
    def keeps_the_load(self) -> bool:
        return all(value == knob.default for knob, value in self.items() if knob.is_load)

    def in_effect(self) -> list[tuple[StudyKnob, Any]]:
        """Without the counts of 0, which say that a feature is off."""
        return [(knob, value) for knob, value in self.items() if value != 0 or value is False]

    def with_values(self, values: Mapping[str, Any]) -> "Settings":
        """`values` is by the knobs' names. Other names in it are passed over."""
        return replace(self, values=tuple(values.get(knob.name, value) for knob, value in self.items()))

    def with_graphs(self, batch_sizes: Iterable[int], padding: bool) -> "Settings":
        return replace(self, batch_sizes=tuple(batch_sizes), padding=padding)

    def with_stored(self, stored: Mapping[str, Any]) -> "Settings":
        """From what `plain` gave. What that lacks stays as it is here."""
        settings = self.with_values(stored)
        return settings.with_graphs(**stored["graphs"]) if "graphs" in stored else settings

    def plain(self) -> dict[str, Any]:
        graphs = {"batch_sizes": self.batch_sizes, "padding": self.padding}
        return {"graphs": graphs} | {knob.name: value for knob, value in self.items()}

    def changes(self) -> dict[str, Any]:
        """By config key: the graph list, and each knob that is not at its default."""
        turned = {knob.key: value for knob, value in self.items() if value != knob.default}
        return {"graphs.batch_sizes": self.batch_sizes, "graphs.padding": self.padding} | turned

    def applied_to(self, config: Config) -> Config:
        return config.changed(self.changes())

    def trial(self, config: Config, tiles: Tiles) -> Trial:
        """It keeps the weights and prompts of `config`, unless one of its knobs needs others."""
        reloads = {
            knob.key: value
            for knob, value in self.items()
            if knob.cost in ("reload", "restart") and value != knob.default
        }
        return Trial(self.applied_to(config), tiles, config.changed(reloads) if reloads else config)

    def __str__(self) -> str:
        graphs = GraphsConfig(batch_sizes=self.batch_sizes, padding=self.padding)
        return ", ".join([str(graphs), *(knob.label.format(value) for knob, value in self.in_effect())])
