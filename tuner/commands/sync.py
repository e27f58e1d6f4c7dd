"""`servetune sync`: sends MLflow the runs that it has not received."""

from contextlib import closing

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.console import results, say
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
        box.send_leftovers()
        elsewhere = " ".join(
            f"{count} runs wait for another MLflow store. Send them with `{box.sync_command(destination)}`."
            for destination, count in box.waiting_elsewhere().items()
        )
        if box.met_an_outage:
            raise RunFailed(f"{box.waiting()} runs still wait for {server.name}. {elsewhere}".strip())
    if elsewhere and not (box.sent or config.tracking.uri):
        raise RunFailed(f"No run waits for {server.name}. {elsewhere}")
    results.print(f"Sent {box.sent} runs to {server.name}.")
    if elsewhere:
        say(elsewhere, "yellow")
    if box.set_aside:
        raise RunFailed(f"{server.name} refused {box.set_aside} runs.")
