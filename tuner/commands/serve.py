"""`servetune serve`: our runtime behind OpenAI's HTTP interface, until it is told to stop."""

import signal

from servetune.tuner.base.console import results, say
from servetune.tuner.jobs.invocation import Invocation
from servetune.tuner.jobs.server_start import started_server


def run(invocation: Invocation) -> None:
    with started_server(invocation.given) as server:
        try:
            results.print(f"Serving {server.name} at {server.url}/v1")
            server.wait()
        except KeyboardInterrupt:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a wrapper may pass on what its group got too
        # Outside that handler, another Ctrl-C ends the command at once.
        server.drain()
        say("Stopped. Every request was finished.")
