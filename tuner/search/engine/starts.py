"""Which server a trial runs on. Trials that differ only in live limits share a start."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from servetune.tuner.backends.servers.launch import program_of
from servetune.tuner.base.text import flatten
from servetune.tuner.config.schema import Config
from servetune.tuner.exports.deployment import Deployment
from servetune.tuner.search.serving.speculation import DRAFT, SCHEDULE
from servetune.tuner.trials.measurement import LiveLimits
from servetune.tuner.trials.settings import Settings, StudyKnob
from servetune.tuner.trials.trial import SharedServer
from servetune.vllm_plugin.limits import DRAFT_LENGTH, LONG_PREFILL, SEQUENCES, TOKENS

_FLAG_OF_OUR_KEY = {
    "engine.max_batch": SEQUENCES,
    "engine.prefill_chunk": TOKENS,
    "draft.length": DRAFT_LENGTH,
}
_SCHEDULE_KEY = "backend.args.speculative-config.num_speculative_tokens_per_batch_size"


class Starts:
    def __init__(
        self,
        config: Config,
        default: Settings,
        choices: Mapping[str, Sequence[Any]],
        limits: LiveLimits | None,
    ) -> None:
        """`limits` are those of the baseline's server."""
        self._config, self._default, self._choices = config, default, choices
        self._limits = limits if limits and config.search.live else LiveLimits({})
        self.live = [knob for knob in default.knobs if config.search.live and self._is_live(knob)]
        self.restarting = [knob for knob in default.knobs if knob not in self.live]
        self.may_raise_limits = True

    def group_of(self, settings: Settings) -> Settings:
        """What is left of them once every live knob is back at its default."""
        return _turned(settings, {knob.name: knob.default for knob in self._live_under(settings)})

    def fits_the_baselines_server(self, settings: Settings) -> bool:
        started, fixed = self._limits.started, self._limits.needs_room
        return self.group_of(settings) == self._default and all(
            value == started[flag] if flag in fixed else flag == LONG_PREFILL or value <= started[flag]
            for flag, value in self._limits_of(settings).items()
        )

    def server_for(self, settings: Settings) -> SharedServer:
        """Any start but the baseline's has room for every choice of every live knob."""
        config = settings.applied_to(self._config)
        if not self.live:
            return SharedServer(config)
        if self.fits_the_baselines_server(settings):
            started_as = self._config
        elif self.may_raise_limits:
            started_as = self._with_room(self.group_of(settings))
        else:
            started_as = config
        is_as_started = started_as.differences(config).keys() <= {"workload.concurrency"}
        return SharedServer(started_as, {} if is_as_started else self._limits_of(settings))

    def _live_under(self, settings: Settings) -> list[StudyKnob]:
        """A live draft length would replace a schedule, and another draft may have none."""
        drafts_otherwise = any(
            knob.name in (DRAFT, SCHEDULE) and not knob.is_default(value) for knob, value in settings.items()
        )
        return [knob for knob in self.live if not (drafts_otherwise and _flag_of(knob) == DRAFT_LENGTH)]

    def _is_live(self, knob: StudyKnob) -> bool:
        flag, choices = _flag_of(knob), self._choices.get(knob.name, ())
        if flag == DRAFT_LENGTH and (
            0 in choices or self._config.value_of(_SCHEDULE_KEY) or self._config.draft.schedule
        ):
            return False  # a draft that is loaded costs time even when it is off
        are_counts = all(value is None or type(value) is int for value in choices)
        return knob.is_load or (flag in self._limits.started and are_counts)

    def _limits_of(self, settings: Settings) -> dict[str, int]:
        """By flag, as a fresh start would have them."""
        if not self._limits.started:
            return {}
        limits, (before, now) = dict(self._limits.started), map(self._flags, (self._default, settings))
        limits |= {
            flag: now[flag] for flag in limits if type(now.get(flag)) is int and now[flag] != before.get(flag)
        }
        if SEQUENCES not in now:  # vLLM lowers its own default to fit
            limits[SEQUENCES] = min(limits[SEQUENCES], limits[TOKENS])
        live_flags = set(map(_flag_of, self._live_under(settings)))
        return {flag: value for flag, value in limits.items() if flag in live_flags}

    def _flags(self, settings: Settings) -> dict[str, Any]:
        config = settings.applied_to(self._config)
        program = program_of(Deployment(config, None, "none"))
        flags = {
            name.replace("_", "-"): value
            for name, value in {**(program.settings or {}), **program.flags}.items()
        }
        return ({DRAFT_LENGTH: config.draft.tokens} if config.draft.tokens else {}) | flatten(flags)

    def _with_room(self, group: Settings) -> Config:
        bounded = [
            knob for knob in self._live_under(group) if not knob.is_load and _flag_of(knob) != LONG_PREFILL
        ]
        lengths: list[int] = []
        for knob in bounded:
            flag, values = _flag_of(knob), [v for v in self._choices.get(knob.name, ()) if v is not None]
            if values and max(values) > (knob.default or self._limits.started[flag]):
                group = _turned(group, {knob.name: max(values)})
            lengths = sorted(values) if flag == DRAFT_LENGTH else lengths
        config = group.applied_to(self._config)
        if len(lengths) < 2 or DRAFT_LENGTH not in self._limits.needs_room:
            return config
        # vLLM captures a length's graphs up to the largest batch that its schedule gives that length.
        most = self._limits_of(group).get(SEQUENCES, self._limits.started[SEQUENCES])
        ends = range(most - len(lengths) + 1, most + 1)
        schedule = [
            [1 if end == ends[0] else end, end, length] for end, length in zip(ends, lengths, strict=True)
        ]
        return config.changed({_SCHEDULE_KEY: schedule})


def _turned(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """It keeps the keys that follow their precision, layout and draft."""
    kept = {key: value for key, value in settings.pinned.items() if not key.startswith("backend.")}
    return replace(settings.with_values(values), pinned=kept)


def _flag_of(knob: StudyKnob) -> str:
    head, dot, rest = knob.key.removeprefix("backend.args.").partition(".")
    return _FLAG_OF_OUR_KEY.get(knob.key, f"{head.replace('_', '-')}{dot}{rest}")
