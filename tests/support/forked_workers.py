"""Workers forked from a server that has done their imports, which take seconds.

A forked worker runs the same module as a fresh one, with the same arguments, folder, environment and streams.
"""

import gc
import importlib
import os
import runpy
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace

from servetune.tuner.processes import worker as process

_IMPORTS = {
    "servetune.tuner.worker.main": [
        "servetune.tuner.worker.services",
        "transformers.models.llama.configuration_llama",
        "transformers.tokenization_utils_tokenizers",
        "torch._dynamo",
    ],
    "servetune.tuner.worker.text": [
        "servetune.tuner.worker.text",
        "transformers.models.auto.tokenization_auto",
        "transformers.tokenization_utils_tokenizers",
    ],
    "servetune.tuner.worker.server_front": [
        "servetune.runtime.server.front",
        "servetune.tuner.processes.loop",
        "transformers.models.auto.tokenization_auto",
        "transformers.tokenization_utils_tokenizers",
    ],
    "modelled_host": ["modelled_host"],
    **{
        f"servetune.tuner.processes.{name}": ["servetune.tuner.processes.loop"]
        for name in ("keeper", "dialogue")
    },
}
_READ_AT_IMPORT = ("CUDA_", "HF_", "OMP_", "PYTHON", "TRANSFORMERS_", "TRITON_INTERPRET")
SERVERS = {}


def popen(command, *, env, pass_fds, **options):
    module = command[command.index("-m") + 1]
    if module not in _IMPORTS:
        return subprocess.Popen(command, env=env, pass_fds=pass_fds, **options)
    return _ForkedWorker(server_for(module, env)[0], env, *pass_fds)


def server_for(module, env):
    """Its key in SERVERS, and its socket."""
    key = module, frozenset(item for item in env.items() if item[0].startswith(_READ_AT_IMPORT))
    if key not in SERVERS:
        ours, theirs = socket.socketpair()
        with theirs:
            server = [sys.executable, "-P", __file__, *_IMPORTS[module]]
            subprocess.Popen(server, stdin=theirs, env=env, cwd="/", start_new_session=True)
        SERVERS[key] = ours
    return key, SERVERS[key]


# Takes the place of `subprocess` in servetune.tuner.processes.worker.
SUBPROCESS = SimpleNamespace(Popen=popen, PIPE=subprocess.PIPE)


class _ForkedWorker:
    """As much of Popen as a `Worker` uses."""

    def __init__(self, key, environment, calls):
        server, (self._link, link), (stdin, self._stdin) = SERVERS[key], Pipe(), Pipe(duplex=False)
        with link, stdin:
            socket.send_fds(server, [b"."], [stdin.fileno(), 1, 2, calls, link.fileno(), server.fileno()])
        self._link.send((key, environment, Path.cwd()))
        self.pid = self._link.recv()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stdin.close()
        with self._link:
            self.returncode = self._link.recv()


def _serve():
    """Until the tests end. It returns only in a worker, with that worker's descriptors."""
    requests = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 6)[1]:
        if not os.fork():
            requests.detach()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return descriptors
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def _work(stdin, stdout, stderr, calls, link, server):
    link = Connection(link)
    if worker := os.fork():  # only a parent learns the exit status
        for descriptor in (stdin, stdout, stderr, calls, server):
            os.close(descriptor)
        status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
        with suppress(ConnectionError):
            link.send(status)
        os._exit(0)
    os.setsid()
    for stream, descriptor in enumerate((stdin, stdout, stderr)):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    with link:
        key, environment, folder = link.recv()
        link.send(os.getpid())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    SERVERS[key], process.subprocess = socket.socket(fileno=server), SUBPROCESS  # for its context role
    sys.argv[1:] = [str(calls)]
    runpy.run_module(key[0], run_name="__main__")


if __name__ == "__main__":
    gc.set_threshold(50_000)
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()  # a collection would copy every page
    _work(*_serve())
