"""`servetune ui`: the MLflow UI for a home, on loopback."""

import socket

from servetune.runtime.base.errors import BadInput
from servetune.tuner.base.console import say
from servetune.tuner.jobs.invocation import Invocation
from servetune.tuner.tracking.mlflow_server import TrackingServer, serve_ui, store_file
from servetune.tuner.tracking.refusals import TrackingDown
from servetune.tuner.trials.failure import RunFailed


def run(invocation: Invocation) -> None:
    config = invocation.given.provisional
    if not store_file(config.home).is_file():
        raise BadInput(
            f"home: {config.home} holds no runs. Run `servetune tune` first, or name another home."
        )
    try:
        socket.create_server(("127.0.0.1", config.ui.port)).close()
    except OSError:
        raise BadInput(f"ui.port: {config.ui.port} is in use or not allowed. Choose another.") from None
    try:
        page = TrackingServer(config.home, None, config.tracking.experiment).page_of_runs()
    except TrackingDown as down:
        raise RunFailed(f"MLflow at {store_file(config.home)} {down}") from None
    say(f"Starting the MLflow UI at http://127.0.0.1:{config.ui.port}{page} (Ctrl-C stops it)")
    serve_ui(config.home, config.ui.port)
