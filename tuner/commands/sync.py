"""`servetune sync`: sends MLflow the runs that it has not received."""

from contextlib import closing

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.console import results
from servetune.tuner.jobs.invocation import Invocation
from servetune.tuner.stores.database import Database, store_file
from servetune.tuner.tracking.mlflow_server import TrackingServer
from servetune.tuner.tracking.outbox import Outbox
from servetune.tuner.trials.failure import RunFailed


def run(invocation: Invocation) -> None:
    given, config = invocation.given, invocation.given.provisional
    if not config.home.is_dir() or not (config.search.storage or store_file(config.home).is_file()):
        raise BadInput(f"home: {config.home} holds no runs. Name the home that they were made in.")
    server = TrackingServer(config.home, given.as_given("tracking.uri"), config.tracking.experiment)
    with closing(Database(config.home, given.as_given("search.storage"))) as database:
        box = Outbox(database, server)
        before = box.waiting()
        box.send_leftovers()
        if box.met_an_outage:
            raise RunFailed(f"{box.waiting()} runs still wait for {server.name}.")
        results.print(f"Sent {before - box.waiting()} runs to {server.name}.")
