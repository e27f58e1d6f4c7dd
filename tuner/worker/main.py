"""The entry of a worker that holds a device."""

from multiprocessing.connection import Connection

from servetune.tuner.processes.loop import answer_calls
from servetune.tuner.trials.trial import Progress


def _make_services(report: Progress, connection: Connection) -> list[object]:
    # Importing takes seconds, in which the worker must already notice that its parent is gone.
    from servetune.tuner.worker.services import all_services

    return all_services(report, connection)


if __name__ == "__main__":
    answer_calls(_make_services)
