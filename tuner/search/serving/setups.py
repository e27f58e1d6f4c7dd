"""A setup is a precision with a layout. Changing it reloads weights, so each is tried before any is tuned."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.tuner.config.precision import precision_of
from servetune.tuner.config.space import setup_kind
from servetune.tuner.jobs.job import Job
from servetune.tuner.search.serving.speculation import with_one_speculation
from servetune.tuner.search.serving.standings import Scored
from servetune.tuner.trials.settings import Settings, frozen

_OF_THE_WEIGHTS = ("model.", "parallel.", "arm.", "context.")  # from the one that changes least often
# Left at auto, these follow a key of a setup.
_FOLLOWERS = ("kv.dtype", "parallel.tp", "context.tp", "context.ep", "context.attention_dp")
_OF_A_NAMED_HEAD = ("draft.path", "draft.revision", "draft.layer_ids")


class Setups:
    def __init__(self, job: Job[Any], default: Settings, choices: Mapping[str, Sequence[Any]]) -> None:
        self._job, self._default = job, default
        knobs = (knob for knob in default.knobs if knob.cost in ("reload", "restart"))
        varied = (k for k in knobs if len(choices.get(k.name, ())) > 1 and setup_kind(k.key, choices[k.name]))
        self.knobs = sorted(varied, key=lambda knob: _steadiness(knob.key))
        self._followers: dict[object, dict[str, Any] | str] = {}
        names = [knob.name for knob in self.knobs]
        values = (sorted(choices[knob.name], key=lambda v: not knob.is_default(v)) for knob in self.knobs)
        every = (default.with_values(dict(zip(names, each, strict=True))) for each in product(*values))
        # The default comes first, and those with the same weights come together.
        self.all = list(dict.fromkeys(map(self.resolved, every))) if self.knobs else []

    @property
    def varies_precision(self) -> bool:
        return len(set(map(self.precision, self.all))) > 1

    def values(self, settings: Settings) -> dict[str, Any]:
        return {knob.name: settings[knob.name] for knob in self.knobs}

    def of(self, settings: Settings) -> Settings:
        """The one in `all` that has their precision and layout."""
        return self.resolved(self._default.with_values(self.values(settings)))

    def precision(self, settings: Settings) -> Any:
        """By key, and hashable."""
        own = {knob.key: settings[knob.name] for knob in self.knobs}
        return frozen(precision_of(self._job.config.changed(own | dict(settings.pinned))))

    def first_of_each_precision(self, trials: Iterable[Scored]) -> dict[Any, Scored]:
        """Such a trial has judged that precision for all that follow."""
        first: dict[Any, Scored] = {}
        for scored in trials:
            first.setdefault(self.precision(scored.settings), scored)
        return first

    def has_failed_precision(self, settings: Settings, trials: Iterable[Scored]) -> bool:
        if not self.varies_precision:
            return False
        first = self.first_of_each_precision(trials).get(self.precision(settings))
        return first is not None and not first.is_accurate

    def resolved(self, settings: Settings) -> Settings:
        """With the keys that follow its knobs, and without the values that have no effect."""
        config = self._job.config
        settings = with_one_speculation(settings, config)
        values = {knob.key: value for knob, value in settings.items()}
        if values.get("model.quantization", config.model.quantization) in ("none", "fp8"):
            idle = (knob for knob in self.knobs if knob.key == "gemm.activations")
            settings = settings.with_values({knob.name: knob.default for knob in idle})
        followers = self._followers_of(settings)
        pinned = {} if isinstance(followers, str) else dict(followers)
        if values.get("draft.name", "eagle3") != "eagle3":
            pinned |= {key: None for key in _OF_A_NAMED_HEAD if config.value_of(key)}
        return replace(settings, pinned=pinned)

    def refusal(self, settings: Settings) -> str | None:
        """Why this setup is not worth loading, as far as the config tells."""
        if isinstance(followers := self._followers_of(settings), str):
            return followers
        job, config = self._job, settings.applied_to(self._job.config)
        changed = {knob.key for knob in self.knobs if not knob.is_default(settings[knob.name])}
        is_dense = job.backend.capabilities.runs_our_runtime and not any(
            s.experts for s in job.loaded.weights
        )
        for role in config.placements:
            if role.layout.tp == 1 and f"{role.section}.attention_dp" in changed:
                return "on one rank, attention DP changes nothing"
            if is_dense and f"{role.section}.ep" in changed:
                return "the model has no experts, so ep changes nothing"
        if config.arm.name == "aggregated" and any(key.startswith("context.") for key in changed):
            return "the aggregated arm has no context role"
        return job.backend.cannot_vary(job.config, config) if changed else None

    def _followers_of(self, settings: Settings) -> dict[str, Any] | str:
        """Or else why its values do not go together."""
        job = self._job
        own = {knob.key: settings[knob.name] for knob in self.knobs if not knob.key.startswith("backend.")}
        if own and (key := frozen(own)) not in self._followers:
            try:
                settled = job.given.changed(own).settled(job.config.device, job.loaded.stored_as)
            except BadInput as refusal:
                self._followers[key] = str(refusal).rstrip(".")
            else:
                differences = job.config.changed(own).differences(settled)
                has_context = settled.arm.name == "disaggregated"
                wanted = (key for key in _FOLLOWERS if has_context or not key.startswith("context."))
                self._followers[key] = {name: differences[name][1] for name in wanted if name in differences}
        return self._followers[frozen(own)] if own else {}


def _steadiness(key: str) -> int:
    return next(
        (rank for rank, start in enumerate(_OF_THE_WEIGHTS) if key.startswith(start)), len(_OF_THE_WEIGHTS)
    )
