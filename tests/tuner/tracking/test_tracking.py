"""A tracking server that is down, and credentials in URLs."""

import base64
import os
import secrets
import socket
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from servetune.tuner.base.urls import redacted, scrubbed
from servetune.tuner.tracking.mlflow_server import MlflowClient

pytestmark = pytest.mark.thorough

QUICK = ["search.confirm_repeats=2", "search.trials=2"]
SECRET = "hunter2"


@pytest.fixture(autouse=True)
def own_environment():
    before = dict(os.environ)
    yield
    for name in os.environ.keys() - before.keys():
        del os.environ[name]


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def files_that_hold(secret):
    return [file for file in Path().rglob("*") if file.is_file() and secret.encode() in file.read_bytes()]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://me:hunter2@db:5432/x", "postgresql://***@db:5432/x"),
        ("https://hunter2@mlflow/", "https://***@mlflow/"),
        ("postgresql://me:a@hunter2/b@db/x", "postgresql://***@db/x"),
        (
            "postgresql://db/x?sslmode=require&password=hunter2",
            "postgresql://db/x?sslmode=require&password=***",
        ),
        ("me:hunter2@db/x", "***@db/x"),
        ("http://mlflow:5000", "http://mlflow:5000"),
    ],
)
def test_redaction(url, shown):
    assert redacted(url) == redacted(shown) == shown
    assert SECRET not in scrubbed(f"no route to {url}", url)


def test_a_message_loses_a_password_in_its_decoded_form_too():
    assert scrubbed("bad\n password p@ss", "postgresql://me:p%40ss@db") == "bad password ***"


@pytest.mark.parametrize("sweep", [[], ["-m", "seed=1,2"]])
@pytest.mark.parametrize("in_a_file", [False, True])
def test_a_run_finishes_without_its_server_and_no_credential_is_kept(
    sweep, in_a_file, modelled, result, closed_port
):
    uri = f"http://me:{SECRET}@127.0.0.1:{closed_port}"
    Path("../mine.yaml").write_text(f"defaults: [config, _self_]\ntracking: {{uri: '{uri}'}}")
    naming = ["--config-dir", "..", "--config-name", "mine"] if in_a_file else [f"tracking.uri={uri}"]
    outcome = modelled("tune", *QUICK, *naming, *sweep, "out=run")
    stored = result("run/0" if sweep else "run")
    assert (stored["mlflow_run_id"], stored["config"]["tracking"]["uri"]) == (None, redacted(uri))
    assert f"{7 + bool(sweep)} runs wait for MLflow" in outcome.stderr
    printed = [outcome, modelled("sync", *naming, code=1), modelled("tune", *naming, "--cfg", "job")]
    assert files_that_hold(SECRET) == []
    assert [line for o in printed for line in (o.stdout + o.stderr).splitlines() if SECRET in line] == []


@pytest.mark.parametrize(
    ("override", "fragment"),
    [
        (f"search.storage=postgresql://me:{SECRET}@127.0.0.1:PORT/x", "cannot be opened"),
        (f"search.storage=postgresql://me:a@{SECRET}@127.0.0.1:PORT/x", "percent-encode"),
        (f"search.storage=postgresql://me:{SECRET}/a@127.0.0.1:PORT/x", "percent-encode"),
        (f"search.storage=mysql://me:{SECRET}@127.0.0.1:PORT/x", "is not valid"),
        (f"tracking.uri=me:{SECRET}@127.0.0.1:PORT", "is not valid"),
        (f"tracking.url=http://me:{SECRET}@127.0.0.1:PORT/?a=b", "cannot be read"),
        ("cluster.address=127.0.0.1:PORT", "no Ray cluster"),
    ],
)
def test_a_url_that_does_not_work_is_refused_without_its_password(override, fragment, servetune, closed_port):
    outcome = servetune("tune", override.replace("PORT", str(closed_port)))
    outcome.assert_refused(fragment)
    assert SECRET not in str(outcome)
    assert not any(Path().iterdir())


class Gateway(BaseHTTPRequestHandler):
    """Stands before the MLflow server and asks for a password. When `left` runs out it loses its replies."""

    def forward(self):
        gateway, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers["Authorization"] != "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode():
            return self.send_error(401)
        if gateway.left < 0:
            return self.send_error(503)
        url, headers = os.environ["SERVETUNE_TEST_MLFLOW"] + self.path, {"Content-Type": "application/json"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            reply = opener.open(urllib.request.Request(url, body or None, headers, method=self.command))
        except urllib.error.HTTPError as error:
            reply = error
        gateway.left -= self.path.endswith(gateway.counted)
        if gateway.left < 0:
            return self.send_error(503)
        self.send_response(reply.status)
        self.end_headers()
        return self.wfile.write(reply.read())

    do_GET = do_POST = do_PUT = forward

    def log_message(self, *_):
        pass


@pytest.mark.services
@pytest.mark.parametrize(("counted", "sender"), [("runs/create", "sync"), ("log-batch", "measure")])
def test_what_an_outage_held_back_is_sent_later_and_only_once(counted, sender, modelled, mlflow_runs):
    with ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as gateway:
        threading.Thread(target=gateway.serve_forever, daemon=True).start()
        gateway.counted, gateway.left, experiment = counted, 3, secrets.token_hex()
        tracking = [
            f"tracking.uri=http://me:{SECRET}@127.0.0.1:{gateway.server_port}",
            f"tracking.experiment={experiment}",
        ]
        assert "runs wait for MLflow" in modelled("tune", *QUICK, *tracking, "out=run").stderr
        gateway.left = 1000
        modelled(sender, *tracking)
        gateway.shutdown()
    server = os.environ["SERVETUNE_TEST_MLFLOW"]
    runs = [
        run for run in mlflow_runs(uri=server, experiment=experiment) if run.data.tags["command"] == "tune"
    ]
    (parent,) = (run for run in runs if "stage" not in run.data.tags)
    assert [run.info.status for run in runs] == ["FINISHED"] * 7
    assert all(run.data.metrics["output_tok_s"] and run.data.params for run in runs)
    assert {run.data.tags.get("mlflow.parentRunId") for run in runs} == {None, parent.info.run_id}
    artifacts = {file.path for file in MlflowClient(server).list_artifacts(parent.info.run_id)}
    reports = {"report.html", "report.csv", "report.md"}
    assert artifacts == {
        "as-run.yaml",
        "best.yaml",
        "reference.json",
        "request-times.jsonl",
        "result.json",
        *reports,
    }
    assert (SECRET in str([run.to_dictionary() for run in runs]), files_that_hold(SECRET)) == (False, [])
    assert not Path("servetune-home/mlflow.db").exists()


@pytest.mark.services
def test_a_wrong_database_password_is_not_repeated(postgres, servetune):
    outcome = servetune("tune", f"search.storage={postgres.replace('w0rd', SECRET)}")
    outcome.assert_refused("authentication failed")
    assert SECRET not in str(outcome)
