"""The draft, its length and its schedule. Each depends on the others, so they are searched as one."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from servetune.tuner.config.schema import Config
from servetune.tuner.config.space import leaves_of
from servetune.tuner.traffic.workloads import has_made_up_prompts
from servetune.tuner.trials.measurement import Measurement
from servetune.tuner.trials.settings import Settings

DRAFT, LENGTH, SCHEDULE = "draft", "draft_length", "draft_schedule"  # the knobs' names


def other_drafts(config: Config, _: Measurement) -> Iterable[str]:
    """A gate on acceptance, like a fault, is about the draft that is there.

    On random weights or prompts a model repeats itself as it would not on real ones.
    """
    gates = config.gates
    is_held = gates.reference or gates.min_acceptance_length or gates.min_acceptance_rate
    is_made_up = config.model.random_weights or has_made_up_prompts(config.workload)
    if (
        is_held
        or is_made_up
        or config.fault != "none"
        or config.draft.path
        or config.backend.sets_speculation
    ):
        return ()
    return "ngram", "none"


def draft_lengths(config: Config, _: Measurement) -> Iterable[int]:
    """A reference speaks for its own draft length only, so it pins the length."""
    return () if config.gates.reference else config.search.draft_lengths


def without_idle_lengths(config: Config, choices: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    """A study in which no trial has a draft has no lengths to try."""
    has_a_draft = config.draft.tokens or config.backend.sets_speculation or len(choices.get(DRAFT, ())) > 1
    return {name: values if has_a_draft or name != LENGTH else values[:1] for name, values in choices.items()}


def scheduled_draft(config: Config, choices: Mapping[str, Sequence[Any]]) -> str | None:
    """The one that a schedule is solved for, unless the user has settled the lengths."""
    search = config.search
    is_settled = any(leaf.key in ("draft.length", "draft.schedule") for leaf in leaves_of(search.space))
    if is_settled or SCHEDULE not in choices or config.gates.reference or not search.draft_lengths:
        return None
    if config.draft.tokens:
        return config.draft.name
    return "ngram" if "ngram" in choices.get(DRAFT, ()) else None


def with_one_speculation(settings: Settings, config: Config) -> Settings:
    """Settings that run alike become equal, and none contradicts itself."""
    values = {knob.key: value for knob, value in settings.items()}
    listed = {leaf.key: leaf.values for leaf in leaves_of(config.search.space)}
    name, length = values.get("draft.name", config.draft.name), values.get("draft.length")
    schedule = values.get("draft.schedule")
    if length is None:  # the engine's own flag holds it
        return settings
    if name == "none" or (length == 0 and 0 in listed.get("draft.length", ())):
        length, schedule = 0, None
    elif schedule and "draft.schedule" in listed:
        length = max(drafts for _, drafts in schedule)
    else:
        length = length or config.draft.tokens or config.draft.length or 1
        # A schedule goes with its longest length, and any other length stands for itself.
        schedule = schedule if schedule and max(drafts for _, drafts in schedule) == length else None
    names = {knob.key: knob.name for knob in settings.knobs}
    return settings.with_values({names["draft.length"]: length, names.get("draft.schedule", ""): schedule})


def one_change(name: str, value: Any) -> dict[str, Any]:
    """A length is tried as a fixed one, also on settings that have a schedule."""
    return {name: value, SCHEDULE: None} if name == LENGTH else {name: value}
