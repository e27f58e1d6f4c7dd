"""From a config to a running job, in the order that refuses bad input soonest and writes nothing for it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import asdict
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.tuner.backends.base import Loaded
from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.backends.pool import Pool
from servetune.tuner.backends.servers.launch import check_startable
from servetune.tuner.base.console import say
from servetune.tuner.config import auto
from servetune.tuner.config.schema import Config
from servetune.tuner.jobs import run_folder
from servetune.tuner.jobs.given_tiles import TileSource
from servetune.tuner.jobs.job import Job
from servetune.tuner.jobs.run_labels import run_name, run_params, sweep_member
from servetune.tuner.jobs.tile_check import checked_tiles
from servetune.tuner.processes.worker import Worker
from servetune.tuner.stores.database import Database, store_file
from servetune.tuner.stores.studies import Ledger, check_resumable, open_ledger, study_conditions
from servetune.tuner.tracking.mlflow_server import TrackingServer
from servetune.tuner.tracking.runs import Outbox, tracked_run
from servetune.tuner.traffic.workloads import digest
from servetune.tuner.trials.trial import Environment

CPU_LABEL = "These are CPU figures. They do not carry over to a GPU."

_SERVING = ("measure", "compare", "diagnose", "tune")
_SEARCHING = ("tune", "bench gemm")  # the others have work for one worker only


@contextmanager
def open_job(
    command: str,
    given: Mapping[str, Any],
    prepare: Callable[[Any, Config], Loaded],
    with_model: bool = True,
) -> Iterator[Job]:
    """Nothing is written to `out` or to MLflow until `prepare` has found the rest of the input good."""
    early = auto.settle(given)
    tile_source, is_study = TileSource(early.gemm), command == "tune"
    run_folder.check_writable("home", early.home)
    run_folder.check_unused(early.out, resuming=is_study)
    with ExitStack() as stack:

        def open_database() -> Database:
            return stack.enter_context(closing(Database(early.home, given["search"]["storage"])))

        database = open_database() if early.search.storage or store_file(early.home).exists() else None
        pool, environment = stack.enter_context(_backends(command, _seated(command, early), given))
        stored = pool.on_each(lambda backend: backend.open_model(early.model)) if with_model else []
        config = auto.settle(given, environment.device_type, *stored[:1])
        conditions = study_conditions(config, environment)
        if is_study and database and config.search.study:
            check_resumable(database, config.search.study, conditions)
        pool.on_each(lambda backend: backend.lock_gpus(_seated(command, config)))
        if with_model and environment.backend == "builtin":
            say(f"Loading {config.model.path} on {environment.device}")
        loaded, *others = pool.on_each(lambda backend: prepare(backend, config))
        if any(other != loaded for other in others):
            raise BadInput(
                "cluster.address: its nodes read different models or prompts. Give all the same files."
            )
        given_tiles = tile_source.usable(loaded.weights, environment)

        config.home.mkdir(parents=True, exist_ok=True)
        database, ledger = database or open_database(), None
        labels = _labelled(environment, config, command)
        tags = {"command": command, "environment": labels}
        if is_study:
            conditions |= {
                "the prompts": loaded.prompts_digest,
                "the tile table": digest(str(given_tiles.tiles)),
            }
            ledger = stack.enter_context(_study(database, config, conditions))
            tags["study"] = ledger.title
        config.out.mkdir(parents=True, exist_ok=True)
        server = TrackingServer(config.home, given["tracking"]["uri"], config.tracking.experiment)
        member = sweep_member.get()
        name, params = run_name(command, config, member), run_params(config, command)
        box = Outbox(database, server)
        tags["out"] = str(config.out)
        tracked = stack.enter_context(tracked_run(box, name, tags, params, member and member.parent))
        job = Job(command, config, pool, environment, labels, loaded, database, tracked, ledger)
        for note in loaded.notes:
            job.note(note)
        job.given = checked_tiles(job, config, given_tiles, loaded)
        if config.gemm.backend != given["gemm"]["backend"]:
            job.note(f"{auto.BACKEND_VARIABLE} sets gemm.backend to {config.gemm.backend}.")
        if config.fault != "none":
            job.note(f"fault={config.fault} is injected. These figures show a deliberate defect.")
        yield job


def _seated(command: str, config: Config) -> Config:
    """`bench gemm` takes one GPU, whatever layout its shapes come from."""
    return config.changed({"parallel.tp": 1, "arm.name": "aggregated"}) if command == "bench gemm" else config


def _backends(
    command: str, config: Config, given: Mapping[str, Any]
) -> AbstractContextManager[tuple[Pool, Environment]]:
    """`tune` searches on our own runtime, even if an engine is to confirm what it finds."""
    if config.backend.is_external:
        if command not in _SERVING:
            raise BadInput(f"backend: `{command}` runs on the built-in runtime only. Use backend=builtin.")
        if not config.backend.url:
            check_startable(config)
        if config.backend.url or command != "tune":
            return _external(config, given)
    return _cluster(config, given, command in _SEARCHING) if config.cluster.address else _local(config, given)


@contextmanager
def _external(config: Config, given: Mapping[str, Any]) -> Iterator[tuple[Pool, Environment]]:
    from servetune.tuner.backends.servers.backend import ExternalBackend  # aiohttp takes a third of a second

    backend = ExternalBackend(config, given["device"])
    try:
        yield Pool([backend]), backend.environment
    finally:
        backend.stop()


@contextmanager
def _local(config: Config, given: Mapping[str, Any]) -> Iterator[tuple[Pool, Environment]]:
    with closing(Worker(config.kernel_cache)) as worker:
        backend = BuiltinBackend(worker, config.worker.timeout_s)
        yield Pool([backend]), backend.claim_device(given["device"])


def _cluster(
    config: Config, given: Mapping[str, Any], many: bool
) -> AbstractContextManager[tuple[Pool, Environment]]:
    try:
        from servetune.tuner.backends.cluster import open_cluster
    except ModuleNotFoundError as error:
        raise BadInput(
            f"cluster.address needs {error.name}. Install servetune with its `ray` extra."
        ) from None
    return open_cluster(config, given["cluster"]["address"], given["device"], many)


@contextmanager
def _study(database: Database, config: Config, conditions: Mapping[str, Any]) -> Iterator[Ledger]:
    with open_ledger(database, config.search.study, conditions) as ledger:
        run_folder.claim(config.out, ledger.study)
        if ledger.resumed:
            say(f"Resuming study {ledger.title}. What it has measured is not measured again.")
        yield ledger
        ledger.finish()
        if not ledger.name:
            run_folder.release(config.out)


def _labelled(environment: Environment, config: Config, command: str) -> dict[str, Any]:
    random_weights = config.model.random_weights or command == "bench gemm"
    labels = {"timings": "measured", "weights": "random" if random_weights else "real"}
    if config.fault != "none":
        labels["fault"] = config.fault
    return asdict(environment) | labels | ({"caveat": CPU_LABEL} if environment.device_type == "cpu" else {})
