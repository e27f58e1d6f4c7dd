"""A whole study on an engine: live estimates first, and then a contest on fresh starts from the exports."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from servetune.tuner.analysis.gain import gain_over_starts
from servetune.tuner.analysis.objectives import score_of
from servetune.tuner.backends.servers.launch import program_of
from servetune.tuner.base.files import read_text, write
from servetune.tuner.config.sections.serving import DraftConfig
from servetune.tuner.exports.changes import changes_between
from servetune.tuner.exports.deployment import Deployment
from servetune.tuner.exports.engines import EXPORTERS
from servetune.tuner.exports.heads import Head
from servetune.tuner.search.engine.gemm import OurGemm
from servetune.tuner.search.engine.graph_limit import WHY_PINNED
from servetune.tuner.search.engine.starts import Starts
from servetune.tuner.search.engine.ties import simplest_first
from servetune.tuner.search.engine.trials import EngineSearch
from servetune.tuner.search.serving.contest import Contest, HeadToHead
from servetune.tuner.search.serving.standings import Scored
from servetune.tuner.search.serving.tuning import Tuning
from servetune.tuner.trials.failure import Failure
from servetune.tuner.trials.findings import EngineChanges
from servetune.tuner.trials.measurement import Measurement
from servetune.tuner.trials.results.tuning import Verdict
from servetune.tuner.trials.trial import SharedServer, Trial


class EngineTuning(Tuning):
    search: EngineSearch
    confirming_starts = 2
    _measures_controls = False

    def _baseline_trial(self) -> Trial:
        return replace(self._job.default, server=SharedServer(self._job.config, {}))

    def _open_search(self) -> EngineSearch:
        job, limits = self._job, self.baseline.live_limits
        assert job.study
        self._judge.test_against(job.default, self.baseline)
        if limits and limits.refusal and job.config.search.live:
            job.note(
                f"Every trial restarts the server, whose limits cannot be changed live: {limits.refusal}."
            )
        elif not limits and job.given.as_given("search.live") is True:
            job.warn("no_effect", "search.live has no effect, since only vLLM's limits can be changed live.")
        is_quantized = job.config.model.quantization != "none" and job.config.device == "cuda"
        if is_quantized and job.backend.capabilities.takes_our_config:
            job.note("Skipping GEMM tiles, which are tuned on our runtime. Use search.where=shortlist.")
        self._starts = Starts(job.config, self.standings.default.settings, self.choices, limits)
        self._gemm = OurGemm(job, self.baseline)
        return EngineSearch(
            job,
            job.study,
            self._judge,
            self.standings,
            self.choices,
            self.knobs,
            starts=self._starts,
            gemm=self._gemm,
        )

    def search_and_decide(self, engine: ExitStack) -> tuple[Verdict, HeadToHead[Scored, Measurement] | None]:
        job, search = self._job, self._job.config.search
        self.search.run(self.batches, ())
        self._warn_of_refused_choices()
        if any(key.startswith("backend.") for settings in self.search.outcomes for key in settings.pinned):
            job.note(WHY_PINNED)
        if search.objective == "pareto":
            self.front = self._measure_front(is_shortlist=False)
        standings = self.standings
        baseline_score = standings.values(standings.default)[0]
        challengers = simplest_first(standings.challengers(), standings, baseline_score)
        # A runoff is worth its time only where it takes no start.
        last, finalists = self.search.last_server(), challengers[: search.finalists]
        are_live = all(self._starts.server_for(scored.settings).is_same_start(last) for scored in finalists)
        contest = Contest(
            self._in_turns,
            partial(score_of, search.objective),
            self._passes,
            search.finalists if are_live else 1,
            search.confirm_repeats,
            partial(gain_over_starts, starts=self.confirming_starts),
        )
        decided = contest.decide(self.standings.default, challengers)
        job.backend.stop_server()
        self.tile_plan = self._gemm.plan
        return decided

    def write_tiles(self, scored: Scored, name: str) -> Path | None:
        job, given = self._job, self._job.config.gemm.tiles
        if job.backend.capabilities.takes_our_config and isinstance(given, Path):
            return write(job.config.out / name, read_text(given, "gemm.tiles"))
        return job.config.out / name if self._gemm.copy_table(scored.trial.config, name) else None

    def changes_to(self, winner: Scored) -> EngineChanges | None:
        if self._job.backend.capabilities.takes_our_config:  # best.yaml is all that it needs
            return None
        configs = self._job.config, winner.settings.applied_to(self._job.config)
        before, after = (
            program_of(Deployment(config, _named_head(config.draft), self._job.loaded.stored_as))
            for config in configs
        )
        return changes_between(before, after, EXPORTERS[configs[0].backend.name])

    def _as_deployed(self, side: Scored) -> Trial:
        self._gemm.tune_tiles_for(side.trial.config)
        return side.trial

    def _in_turns(
        self, sides: Sequence[Scored], repeats: int, stage: str
    ) -> list[list[Measurement] | Failure]:
        if stage != "confirm":
            shared = [(side.name, self.search.on_its_shared_server(side.settings)) for side in sides]
            return self._job.measure_in_turns(shared, repeats, stage)
        named = [(side.name, self._as_deployed(side)) for side in sides]
        return self._job.measure_in_turns(named, repeats, stage, self.confirming_starts)

    def _warn_of_refused_choices(self) -> None:
        """Those of the user's that no trial has had, in any company."""
        search = self.search
        for knob in (knob for knob in self.knobs if knob.is_given):
            had = {settings[knob.name] for settings in search.outcomes}
            refusals = {
                s[knob.name]: refusal for s, refusal in search.refused.items() if s[knob.name] not in had
            }
            for value, refusal in refusals.items():
                self._job.warn(
                    "choice_refused",
                    f"{knob.title}={value} was not tried, since the engine refuses it: {refusal}.",
                )


def _named_head(draft: DraftConfig) -> Head | None:
    return Head(draft.path or "HEAD", None) if draft.has_a_head and draft.tokens else None
