"""From a config to a running job, in the order that refuses bad input soonest and writes nothing for it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from servetune.runtime.errors import BadInput
from servetune.tuner import auto, run_folder
from servetune.tuner.backends.base import Loaded
from servetune.tuner.backends.builtin import BuiltinBackend
from servetune.tuner.backends.pool import Pool
from servetune.tuner.config import Config
from servetune.tuner.console import say
from servetune.tuner.job import Job
from servetune.tuner.runs import Outbox, tracked_run
from servetune.tuner.stores.database import Database, store_file
from servetune.tuner.stores.ledger import Ledger, check_resumable, open_ledger, study_conditions
from servetune.tuner.tile_check import checked_tiles
from servetune.tuner.tile_table import TileSource
from servetune.tuner.tracking import TrackingServer
from servetune.tuner.trial import Environment
from servetune.tuner.worker.process import Worker
from servetune.tuner.workloads import digest

CPU_LABEL = "These are CPU figures. They do not carry over to a GPU."

_SEARCHING = ("tune", "bench gemm")  # the others have work for one worker only


@contextmanager
def warm_pool(
    given: Mapping[str, Any], with_model: bool = True, command: str = ""
) -> Iterator[tuple[Pool, Config, Environment]]:
    """Workers on their devices, and the config as those and the model's checkpoint settle it."""
    config = auto.settle(given)
    _check_folders(config, command)
    workers = (
        _cluster(config, given, command in _SEARCHING) if config.cluster.address else _local(config, given)
    )
    with workers as (pool, environment):
        stored_mxfp8 = with_model and all(pool.on_each(lambda backend: backend.open_model(config.model)))
        yield pool, auto.settle(given, environment.device_type, stored_mxfp8), environment


@contextmanager
def open_job(
    command: str,
    given: Mapping[str, Any],
    prepare: Callable[[BuiltinBackend, Config], Loaded],
    with_model: bool = True,
) -> Iterator[Job]:
    """Nothing is written to `out` or to MLflow until `prepare` has found the rest of the input good."""
    early = auto.settle(given)
    tile_source, is_study = TileSource(early.gemm), command == "tune"
    _check_folders(early, command)
    with ExitStack() as stack:

        def open_database() -> Database:
            return stack.enter_context(closing(Database(early.home, given["search"]["storage"])))

        database = open_database() if early.search.storage or store_file(early.home).exists() else None
        pool, config, environment = stack.enter_context(warm_pool(given, with_model, command))
        conditions = study_conditions(config, environment)
        if is_study and database and config.search.study:
            check_resumable(database, config.search.study, conditions)
        pool.on_each(lambda backend: backend.lock_gpus(config))
        if with_model:
            say(f"Loading {config.model.path} on {environment.device}")
        loaded, *others = pool.on_each(lambda backend: prepare(backend, config))
        if any(other != loaded for other in others):
            raise BadInput(
                "cluster.address: its nodes read different models or prompts. Give all the same files."
            )
        given_tiles = tile_source.usable(loaded.mxfp8_weights, environment)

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
        name = f"{command} {Path(config.model.path).name}" if with_model else command
        tracked = stack.enter_context(tracked_run(Outbox(database, server), name, tags, config.plain()))
        job = Job(command, config, pool, environment, labels, loaded, database, tracked, ledger)
        job.given = checked_tiles(job, config, given_tiles, loaded)
        if config.gemm.backend != given["gemm"]["backend"]:
            job.note(f"{auto.BACKEND_VARIABLE} sets gemm.backend to {config.gemm.backend}.")
        if config.fault != "none":
            job.note(f"fault={config.fault} is injected. These figures show a deliberate defect.")
        yield job


def _check_folders(config: Config, command: str) -> None:
    run_folder.check_writable("home", config.home)
    run_folder.check_unused(config.out, resuming=command == "tune")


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
    return asdict(environment) | labels | ({} if environment.gpu else {"caveat": CPU_LABEL})
