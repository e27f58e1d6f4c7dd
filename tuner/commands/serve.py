"""`servetune serve`: our runtime behind OpenAI's HTTP interface, until it is told to stop."""

from servetune.tuner.base.console import results, say
from servetune.tuner.jobs.invocation import Invocation
from servetune.tuner.jobs.server_start import started_server


def run(invocation: Invocation) -> None:
    with started_server(invocation.given) as server:
        try:
            results.print(f"Serving {server.name} at {server.url}/v1")
            server.wait()
        except KeyboardInterrupt:
            pass
        # Outside that handler, a second interrupt ends the command at once.
        server.drain()
        say("Stopped. Every request was finished.")
