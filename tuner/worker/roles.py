"""A config's roles, with the weights of all their ranks loaded. They serve as one engine."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from servetune.runtime.base.notices import Notice, RunWarning
from servetune.runtime.disaggregated.roles import GenerationRole
from servetune.runtime.drafts.head_keys import head_context_warning
from servetune.runtime.engine.distributed import DistributedEngine
from servetune.runtime.engine.loop import Engine
from servetune.tuner.config.schema import Config
from servetune.tuner.processes.calls import call_of
from servetune.tuner.trials.trial import Progress
from servetune.tuner.worker.fit import Outline, check_fit
from servetune.tuner.worker.handoff import ContextProcess
from servetune.tuner.worker.rank import Rank
from servetune.tuner.worker.rank_group import RankGroup
from servetune.tuner.worker.specs import RoleSpecs, draft_spec, engine_type, generation_role_type

AnyEngine = Engine | DistributedEngine | GenerationRole


class Roles:
    def __init__(
        self, config: Config, specs: RoleSpecs, report: Progress, loaded: RankGroup | None = None
    ) -> None:
        """Raises BadInput for whatever would keep these from running, before loading if it can.

        `loaded` holds these weights already, under this layout.
        """
        self._context_process = ContextProcess(config)
        roles = list(zip(config.placements, specs, strict=False))
        if loaded:
            Outline(config).of(config.placements[0])  # its head may differ
        check_fit(config, roles[1:] if loaded else roles)
        self.ranks = loaded or RankGroup(config, config.placements[0], report)
        self.ranks.on_all(call_of(Rank.check_pool, specs.decoding))
        if config.arm.name == "disaggregated":
            with self._context_process.serving(specs.prefilling, engine_type(config)):
                pass

    def warnings(self, config: Config, context: int) -> Iterator[Notice]:
        """On the loaded weights, for requests of up to `context` tokens."""
        builder = self.ranks.own.builder
        yield from builder.source.warnings()
        drafter = builder.drafter(draft_spec(config.draft))
        if drafter and context > drafter.context_limit:
            yield head_context_warning(context, drafter.context_limit)
        if any(role.layout.ep > 1 for role in config.placements) and not builder.source.has_experts:
            yield RunWarning("no_effect", "The model has no experts, so ep has no effect.")

    def check_alive(self) -> None:
        """Raises WorkerFault if the context role has died. Call it only while `serving` is idle."""
        self._context_process.check_alive()

    @contextmanager
    def serving(self, config: Config, specs: RoleSpecs) -> Iterator[tuple[AnyEngine, Engine, int]]:
        """What takes requests, the first decoding rank's engine, and the tokens that its pool could hold."""
        # The context role allocates first: on a shared GPU, this role's pool takes what is left.
        context = self._context_process.serving(specs.prefilling, engine_type(config))
        with (
            context if config.arm.name == "disaggregated" else nullcontext() as handoff,
            self.ranks.opened(specs.decoding, engine_type(config)) as (engine, capacity),
            self.ranks.serving(config.processes) as server,
        ):
            yield generation_role_type(config)(server, *handoff) if handoff else server, engine, capacity
