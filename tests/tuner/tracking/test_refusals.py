"""Runs that MLflow does not take, and experiments that the user deleted."""

import json
import re
import shlex
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import INVALID_PARAMETER_VALUE

from servetune.tuner.stores.sqlite import sqlite_url
from servetune.tuner.tracking.mlflow_server import MlflowClient

pytestmark = pytest.mark.thorough


class Refusing(BaseHTTPRequestHandler):
    def refuse(self):
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(json.dumps({"error_code": self.server.code}).encode() if self.server.code else b"No")

    do_GET = do_POST = refuse

    def log_message(self, *_):
        pass


@pytest.fixture
def refusing():
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def answering(status, code=None):
            server.status, server.code = status, code
            return f"tracking.uri=http://127.0.0.1:{server.server_port}"

        yield answering
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "code", "said"),
    [
        (503, None, "cannot be reached"),
        (429, None, "cannot be reached"),
        (403, "PERMISSION_DENIED", "Check the credentials"),
        (401, None, "Check the credentials"),
        (404, None, "does not answer as MLflow does"),
    ],
)
def test_runs_wait_and_a_plain_sync_says_for_which_server(status, code, said, refusing, modelled, servetune):
    uri = refusing(status, code)
    stderr = modelled("measure", uri).stderr
    advised = re.search(r"1 runs wait for MLflow. Send them with `servetune (.*)`", stderr)[1]
    assert (said in stderr, uri in advised) == (True, True)
    plain = servetune("sync")
    assert (plain.code, "1 runs wait" in plain.stderr, advised in plain.stderr) == (1, True, True)
    assert said in servetune(*shlex.split(advised)).stderr


def test_a_run_that_is_refused_for_good_is_reported_once_and_holds_up_no_other(
    modelled, monkeypatch, mlflow_runs
):
    log_batch = MlflowClient.log_batch

    def refusing_a_seed(client, run_id, metrics, params, tags):
        if any((param.key, param.value) == ("seed", "7") for param in params):
            raise MlflowException("Too long", INVALID_PARAMETER_VALUE)
        return log_batch(client, run_id, metrics, params, tags)

    monkeypatch.setattr(MlflowClient, "log_batch", refusing_a_seed)
    assert modelled("measure", "seed=7").stderr.count("It is set aside") == 1
    assert "MLflow" not in modelled("measure").stderr + modelled("sync").stderr
    assert sorted(run.info.status for run in mlflow_runs()) == ["FAILED", "FINISHED"]


def test_a_deleted_experiment_stays_deleted(modelled, mlflow_runs):
    modelled("measure")
    client = MlflowClient(sqlite_url(Path("servetune-home/mlflow.db").resolve()))
    for name, successor in (("servetune", "servetune-2"), ("servetune-2", "servetune-3")):
        client.delete_experiment(client.get_experiment_by_name(name).experiment_id)
        assert f"runs go to {successor!r}" in modelled("measure").stderr
        assert client.get_experiment_by_name(name).lifecycle_stage == "deleted"
        assert len(mlflow_runs(experiment=successor)) == 1
