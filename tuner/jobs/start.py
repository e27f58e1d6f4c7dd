"""From a config to a running job, in the order that refuses bad input soonest and writes nothing for it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.tuner.backends.base import Backend, BackendRequest
from servetune.tuner.backends.pool import Pool
from servetune.tuner.backends.table import BACKENDS
from servetune.tuner.base.console import say
from servetune.tuner.base.files import check_writable
from servetune.tuner.config.schema import Config
from servetune.tuner.exports.variables import server_variables
from servetune.tuner.jobs import run_folder
from servetune.tuner.jobs.config_notices import notices_on, on_capacity_keys
from servetune.tuner.jobs.given_tiles import TileSource
from servetune.tuner.jobs.invocation import Invocation
from servetune.tuner.jobs.job import Job
from servetune.tuner.jobs.run_labels import run_params, serving_label
from servetune.tuner.jobs.settling import settled_on
from servetune.tuner.jobs.tile_check import checked_tiles
from servetune.tuner.stores.conditions import Conditions
from servetune.tuner.stores.database import Database, store_file
from servetune.tuner.stores.studies import StudyRecord, check_resumable, open_study
from servetune.tuner.tracking.mlflow_server import TrackingServer
from servetune.tuner.tracking.outbox import Outbox
from servetune.tuner.tracking.runs import TrackedRun, tracked_run
from servetune.tuner.trials.measurement import Environment
from servetune.tuner.trials.results.base import EnvironmentLabels
from servetune.tuner.trials.trial import Loaded, Trial

CPU_LABEL = "These are CPU figures. They do not carry over to a GPU."
_LONGEST_RUN_NAME = 200


@dataclass(frozen=True)
class JobPlan:
    """What a command needs of its job."""

    own_section: str | None = None  # of the config; its keys are logged with the run
    run_name: Callable[[Config], str] | None = None  # by default, the command and what it serves
    knobs: Sequence[str] | None = None  # the names of those that it searches; this makes it a study
    shares_work: bool = False  # it can keep several workers busy
    needs_our_runtime: bool = False
    loads_model: bool = True  # or else it runs on random operands, on one GPU


@contextmanager
def open_job(
    invocation: Invocation, plan: JobPlan, prepare: Callable[[Any, Config], Loaded]
) -> Iterator[Job[Any]]:
    """Nothing is written to `out` or to MLflow until `prepare` has found the rest of the input good."""
    given, is_study = invocation.given, plan.knobs is not None
    early = given.provisional
    tile_source = TileSource(early)
    check_writable("home", early.home)
    run_folder.check_unused(early.out, resuming=is_study)
    with ExitStack() as stack:

        def open_database() -> Database:
            return stack.enter_context(closing(Database(early.home, given.as_given("search.storage"))))

        database = open_database() if early.search.storage or store_file(early.home).exists() else None
        pool = stack.enter_context(_open_backends(invocation, plan))
        environment = pool.backends[0].environment
        config = pool.on_each(lambda backend: settled_on(backend, given, plan.loads_model))[0]
        conditions = Conditions.of(given, config, environment, server_variables(config), invocation.command)
        if is_study and database and config.search.study:
            check_resumable(database, config.search.study, conditions)
        loaded = _prepare_all(pool, config, plan, prepare)
        given_tiles = tile_source.usable(loaded.weights, environment)

        config.home.mkdir(parents=True, exist_ok=True)
        database, study = database or open_database(), None
        if plan.knobs is not None:
            default = Trial(config, given_tiles.tiles)
            conditions = conditions.once_loaded(default, loaded, environment, plan.knobs)
            study = stack.enter_context(_running_study(database, default, conditions))
        config.out.mkdir(parents=True, exist_ok=True)
        labels = _labelled(environment, config, plan)
        tracked = stack.enter_context(_tracked(invocation, plan, config, labels, database, study))
        job = Job(
            invocation.command, given, config, pool, environment, labels, loaded, database, tracked, study
        )
        job.note(*loaded.notes)
        job.given_tiles = checked_tiles(job, config, given_tiles, loaded)
        job.note(*notices_on(given, config), *on_capacity_keys(invocation, config, is_study))
        yield job


def _open_backends(invocation: Invocation, plan: JobPlan) -> AbstractContextManager[Pool[Any]]:
    given, config = invocation.given, invocation.given.provisional
    if plan.needs_our_runtime and not given.capabilities.runs_our_runtime:
        raise BadInput(
            f"backend: `{invocation.command}` runs on the built-in runtime only. Use backend=builtin."
        )
    name = config.backend.name
    BACKENDS[name].check(config)
    if plan.knobs is not None:
        name = given.shortlisted_on or name
    device, cluster = given.as_given("device"), given.as_given("cluster.address")
    return BACKENDS[name].open(BackendRequest(_on_its_gpus(config, plan), device, cluster, plan.shares_work))


def _on_its_gpus(config: Config, plan: JobPlan) -> Config:
    """A job that loads no model takes one GPU, whatever layout its shapes come from."""
    return config if plan.loads_model else config.changed({"parallel.tp": 1, "arm.name": "aggregated"})


def _prepare_all(
    pool: Pool[Any], config: Config, plan: JobPlan, prepare: Callable[[Any, Config], Loaded]
) -> Loaded:
    pool.on_each(lambda backend: backend.lock_gpus(_on_its_gpus(config, plan)))
    first: Backend = pool.backends[0]
    if plan.loads_model and first.capabilities.runs_our_runtime:
        say(f"Loading {config.model.path} on {first.environment.device}")
    loaded, *others = pool.on_each(lambda backend: prepare(backend, config))
    if any(other != loaded for other in others):
        raise BadInput(
            "cluster.address: its nodes read different models or prompts. Give all the same files."
        )
    return loaded


@contextmanager
def _running_study(database: Database, default: Trial, conditions: Conditions) -> Iterator[StudyRecord]:
    with open_study(database, default, conditions) as study:
        run_folder.claim(default.config.out, study.id)
        if study.resumed:
            say(f"Resuming study {study.title}. What it has measured is not measured again.")
        yield study
        study.finish()
        if not study.name:
            run_folder.release(default.config.out)


def _labelled(environment: Environment, config: Config, plan: JobPlan) -> EnvironmentLabels:
    return EnvironmentLabels(
        **vars(environment),
        timings="measured",
        weights="real" if plan.loads_model and not config.model.random_weights else "random",
        fault=None if config.fault == "none" else config.fault,
        caveat=CPU_LABEL if environment.device_type == "cpu" else None,
        server_variables=server_variables(config),
    )


def _tracked(
    invocation: Invocation,
    plan: JobPlan,
    config: Config,
    labels: EnvironmentLabels,
    database: Database,
    study: StudyRecord | None,
) -> AbstractContextManager[TrackedRun]:
    server = TrackingServer(
        config.home, invocation.given.as_given("tracking.uri"), config.tracking.experiment
    )
    tags = {"command": invocation.command, "environment": labels.plain(), "out": str(config.out)}
    tags |= config.tracking.model_dump(include={"series", "label"}, exclude_none=True)
    if study:
        tags["study"] = study.title
    own_name = plan.run_name(config) if plan.run_name else f"{invocation.command}: {serving_label(config)}"
    name, params = (
        (invocation.sweep.label or own_name)[:_LONGEST_RUN_NAME],
        run_params(config, plan.own_section),
    )
    return tracked_run(Outbox(database, server), name, tags, params, invocation.sweep.parent)
