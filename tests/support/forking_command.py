"""A command in a process of its own, whose workers come from this process's fork servers."""

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import forked_workers
from servetune.tuner import cli
from servetune.tuner.processes import worker


def start(*arguments, env=os.environ, **options):
    """Its workers are not its children, but they end with it."""
    of_a_worker = worker.Worker(Path())._environment | dict(env)
    modules = worker.HOST_MODULE, worker.FRONT_MODULE
    servers = dict(forked_workers.server_for(module, of_a_worker) for module in modules)
    descriptors = {key: server.fileno() for key, server in servers.items()}
    command = [sys.executable, __file__, pickle.dumps(descriptors).hex(), *map(str, arguments)]
    return subprocess.Popen(command, env=env, pass_fds=list(descriptors.values()), **options)


if __name__ == "__main__":
    for key, descriptor in pickle.loads(bytes.fromhex(sys.argv.pop(1))).items():
        forked_workers.SERVERS[key] = socket.socket(fileno=descriptor)
    worker.subprocess = forked_workers.SUBPROCESS
    sys.exit(cli.main())
