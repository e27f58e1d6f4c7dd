from multiprocessing.connection import Connection

from servetune.tuner.processes.loop import Report, answer_calls


def _make_host(report: Report, connection: Connection) -> object:
    # Importing takes seconds, in which the worker must already notice that its parent is gone.
    from servetune.tuner.worker.host import Host

    return Host(report, connection)


if __name__ == "__main__":
    answer_calls(_make_host)
