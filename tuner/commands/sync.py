"""`servetune sync`: sends MLflow the runs that it has not received."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from servetune.runtime.base.errors import BadInput
from servetune.tuner import auto
from servetune.tuner.console import results
from servetune.tuner.runs import Outbox
from servetune.tuner.stores.database import Database, store_file
from servetune.tuner.tracking import TrackingServer
from servetune.tuner.trial import RunFailed


def run(given: Mapping[str, Any]) -> None:
    config = auto.settle(given)
    if not config.home.is_dir() or not (config.search.storage or store_file(config.home).is_file()):
        raise BadInput(f"home: {config.home} holds no runs. Name the home that they were made in.")
    server = TrackingServer(config.home, given["tracking"]["uri"], config.tracking.experiment)
    with closing(Database(config.home, given["search"]["storage"])) as database:
        box = Outbox(database, server)
        before = box.waiting()
        box.send_leftovers()
        if box.met_an_outage:
            raise RunFailed(f"{box.waiting()} runs still wait for {server.name}.")
        results.print(f"Sent {before - box.waiting()} runs to {server.name}.")
