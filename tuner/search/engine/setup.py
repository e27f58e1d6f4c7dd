"""Where a study runs and what its baseline is, and all of that which can be refused before a start."""

from collections.abc import Sequence
from contextlib import closing

from servetune.runtime.base.errors import BadInput
from servetune.tuner.backends.base import Backend
from servetune.tuner.config.given import GivenConfig
from servetune.tuner.config.schema import Config
from servetune.tuner.config.space import leaves_of
from servetune.tuner.search.serving.given_space import check_space
from servetune.tuner.stores.conditions import Conditions
from servetune.tuner.stores.database import Database, store_file
from servetune.tuner.stores.studies import is_a_study_of_format_1
from servetune.tuner.trials.measurement import Environment

_SEARCHED_ON_OUR_CONFIG = tuple(
    f"search.{name}" for name in ("max_graphs", "banned_sizes", "paddings", "max_batches", "prefill_chunks")
)
_OF_OUR_RUNTIME = (
    "draft.",
    "arm.",
    "parallel.",
    "context.",
    "engine.",
    "kv.",
    "graphs.",
    *_SEARCHED_ON_OUR_CONFIG,
)


def for_tuning(given: GivenConfig, typed_keys: Sequence[str]) -> GivenConfig:
    given = _with_its_base(_as_its_study_began(given), typed_keys)
    _check(given)
    return given


def runs_on_an_engine(given: GivenConfig) -> bool:
    return given.capabilities.starts_servers and not given.shortlisted_on


def _as_its_study_began(given: GivenConfig) -> GivenConfig:
    """One of format 1 goes on with a shortlist for a started server, and without its rows' own sampling."""
    config = given.provisional
    has_a_store = config.search.storage or store_file(config.home).exists()
    names_its_place = given.changed_keys(("search.where", "backend.base"))
    could_differ = not names_its_place if given.capabilities.starts_servers else config.workload.path
    if not (has_a_store and could_differ):
        return given
    as_format_1 = given.changed({"format": 1})

    def conditions(device: str, stored_as: str) -> Conditions:
        return Conditions.of(
            as_format_1, as_format_1.settled(device, stored_as), Environment("", "", "", None, {}), None
        )

    with closing(Database(config.home, given.as_given("search.storage"))) as database:
        return as_format_1 if is_a_study_of_format_1(database, config.search.study, conditions) else given


def _with_its_base(given: GivenConfig, typed_keys: Sequence[str]) -> GivenConfig:
    """The baseline is what the user runs today, unless they describe it in our runtime's terms."""
    config = given.provisional
    as_stock_has_it = {"kv.prefix_cache"} if config.kv.prefix_cache else set()
    named = {*typed_keys, *given.changed_keys(("",))} - as_stock_has_it
    named |= {leaf.key for leaf in leaves_of(config.search.space)}
    is_open = given.as_given("backend.base") == "auto" and config.format > 1
    if (
        is_open
        and runs_on_an_engine(given)
        and not given.capabilities.takes_our_config
        and not any(f"{key}.".startswith(_OF_OUR_RUNTIME) for key in named)
    ):
        return given.changed({"backend.base": "stock"})
    return given


def _check(given: GivenConfig) -> None:
    config, can = given.provisional, given.capabilities
    check_space(given)
    if not (can.serves_the_config or config.search.concurrencies):
        raise BadInput(
            "backend.url: a running server keeps its settings, so `tune` can only trace its front over "
            "numbers of clients. Use search.objective=pareto and a closed loop, or let servetune start it. "
            "`servetune capacity` finds the rate that it holds."
        )
    if given.as_given("search.where") == "shortlist" and not can.shortlisted_on:
        raise BadInput(
            "search.where=shortlist needs a server that servetune starts. Use auto, or name an engine."
        )
    if config.backend.base == "stock":
        if given.shortlisted_on:
            raise BadInput(
                "backend.base=stock takes none of our runtime's settings. Use search.where=engine."
            )
        if unused := given.changed_keys(_SEARCHED_ON_OUR_CONFIG):
            raise BadInput(
                f"{unused[0]} has no effect with backend.base=stock. Use search.space.backend.args."
            )


def check_flags(backend: Backend, config: Config) -> None:
    if refusal := backend.refusal(config):
        raise BadInput(f"backend.args: the engine refuses this config ({refusal}). Mend it.")
    for leaf in leaves_of(config.search.space):
        if leaf.key.startswith("backend.args."):
            value = next((value for value in leaf.values if value is not None), None)
            backend.check_flags(config.changed({leaf.key: value}), "search.space.backend.args")
