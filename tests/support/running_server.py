"""`servetune serve` in a process of its own, and plain calls to a server."""

import json
import os
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from functools import cached_property
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
from prometheus_client.parser import text_string_to_metric_families

import forking_command


def eventually(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)


class Reachable:
    def __init__(self, url, name, key=None):
        self.url, self.name, self.key = url, name, key

    @cached_property
    def client(self):
        import openai  # here, so that the GPU tests can be collected without it

        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0, timeout=120
        )

    def send(self, path, body=None, headers=None):
        """The connection, with its response unread. A dict goes as JSON."""
        connection = HTTPConnection(urlsplit(self.url).netloc, timeout=120)
        authorization = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(
            "GET" if body is None else "POST", path, data, authorization if headers is None else headers
        )
        return connection

    def call(self, path, body=None, headers=None):
        """The status, and the body's JSON, a stream's events, or its text."""
        with closing(self.send(path, body, headers)) as connection:
            return read(connection)

    def complete(self, prompt, **fields):
        status, reply = self.call("/v1/completions", {"prompt": prompt, **fields})
        assert status == 200, reply
        return reply

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics")[1])
        (value,) = (
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"servetune:{name}" and labels.items() <= sample.labels.items()
        )
        return value

    def wait_until_empty(self):
        names = "num_requests_running", "num_requests_waiting", "kv_pages_used"
        eventually(lambda: not any(map(self.metric, names)))


def read(connection):
    response = connection.getresponse()
    text, kind = response.read().decode(), response.headers.get_content_type()
    if kind == "text/event-stream":
        *events, done, end = text.split("\n\n")
        assert (done, end) == ("data: [DONE]", "")
        return response.status, [_strict_json(event.removeprefix("data: ")) for event in events]
    return response.status, _strict_json(text) if kind == "application/json" else text


def _strict_json(text):
    return json.loads(text, parse_constant=lambda name: 1 / 0)


class RunningServer(Reachable):
    def __init__(self, process, log, key):
        self.process, self._log = process, log
        line = process.stdout.readline()
        assert line.startswith("Serving "), self.stderr
        name, _, url = line.removeprefix("Serving ").strip().rpartition(" at ")
        super().__init__(url.removesuffix("/v1"), name, key)

    @property
    def stderr(self):
        return self._log.read_text()

    @property
    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def child(self, module):
        """`main` holds the engine, and `server_front` speaks HTTP."""
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if f"servetune.tuner.worker.{module}" in child.cmdline())


def _fresh_command(*arguments, **options):
    return subprocess.Popen([sys.executable, "-m", "servetune", *map(str, arguments)], **options)


@contextmanager
def running_server(folder, *arguments, key=None, forks=False):
    """With `forks` it starts in a second or two, but has no `processes` to look at."""
    environment = {name: value for name, value in os.environ.items() if name != "SERVETUNE_API_KEY"}
    environment |= {"OMP_NUM_THREADS": "1", "SERVETUNE_LOCK_DIR": str(folder)}
    environment |= {"SERVETUNE_API_KEY": key} if key else {}
    start, words = forking_command.start if forks else _fresh_command, ["serve", *arguments, "serve.port=0"]
    log = folder / "server.log"
    with (
        log.open("w") as stderr,
        start(
            *words, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=stderr, text=True
        ) as process,
    ):
        try:
            yield RunningServer(process, log, key)
        finally:
            process.kill()
