"""Fixtures that run whole commands."""

import json
import os
import pickle
import secrets
from dataclasses import dataclass
from pathlib import Path

import pytest
from sqlalchemy import make_url

import forked_workers
from folders import SUPPORT
from servetune.tuner import cli
from servetune.tuner.stores.sqlite import create_once


@dataclass
class Outcome:
    code: int
    stdout: str
    stderr: str

    def assert_refused(self, *fragments):
        """Exit code 2, and one message that holds every fragment."""
        errors = [line for line in self.stderr.splitlines() if line.startswith("servetune: error: ")]
        assert (self.code, len(errors)) == (2, 1), self.stderr
        assert "Traceback" not in self.stderr
        assert self.stderr.strip().endswith(errors[0])
        assert all(fragment in errors[0] for fragment in fragments), errors[0]


@pytest.fixture(scope="session")
def create_or_copy():
    """In place of `create_once`. The default home gets a copy of the first empty store of each kind."""
    empty_stores = {}

    def create(file, create_schema):
        def copy_schema(url):
            new = Path(make_url(url).database)
            if file.name in empty_stores:
                new.write_bytes(empty_stores[file.name])
            else:
                create_schema(url)
                empty_stores[file.name] = new.read_bytes()

        return create_once(file, copy_schema if file.parent.name == "servetune-home" else create_schema)

    return create


@pytest.fixture(scope="session")
def packaged_configs_parsed_once():
    """Hydra parses them again for every command, which takes a fifth of a second."""
    from hydra._internal.sources_registry import SourcesRegistry
    from hydra.core.plugins import Plugins

    Plugins.instance()  # it defines the class anew
    source_class = SourcesRegistry.instance().types["pkg"]
    load, parsed = source_class.load_config, {}

    def load_a_copy(source, config_path):
        key = source.provider, source.path, config_path
        if key not in parsed:
            parsed[key] = pickle.dumps(load(source, config_path))
        return pickle.loads(parsed[key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source_class, "load_config", load_a_copy)
        yield


@pytest.fixture
def servetune(tmp_path, monkeypatch, capfd, request, create_or_copy, packaged_configs_parsed_once):
    """Runs the command line in an empty folder."""
    for module in ("tracking.mlflow_server", "stores.database"):
        monkeypatch.setattr(f"servetune.tuner.{module}.create_once", create_or_copy)
    if not request.config.getoption("--gpu"):
        monkeypatch.setattr("servetune.tuner.processes.worker.subprocess", forked_workers.SUBPROCESS)
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")

    def run(*arguments):
        capfd.readouterr()
        return Outcome(cli.main([str(argument) for argument in arguments]), *capfd.readouterr())

    return run


@pytest.fixture
def configs(servetune, monkeypatch):
    """The config of each job that a `measure` command line would run."""
    from servetune.tuner.commands import measure

    def compose(*arguments, device="cpu"):
        seen = []
        with monkeypatch.context() as patch:
            patch.setattr(
                measure, "run", lambda invocation: seen.append(invocation.given.settled(device, "none"))
            )
            outcome = servetune("measure", *arguments)
        assert outcome.code == 0, outcome.stderr
        return seen

    return compose


@pytest.fixture
def result():
    return lambda folder: json.loads(Path(folder, "result.json").read_text())


@pytest.fixture
def mlflow_runs():
    def runs(home="servetune-home", uri=None, experiment="servetune"):
        from servetune.tuner.stores.sqlite import sqlite_url
        from servetune.tuner.tracking.mlflow_server import MlflowClient

        client = MlflowClient(uri or sqlite_url(Path(home, "mlflow.db").resolve()))
        return client.search_runs([client.get_experiment_by_name(experiment).experiment_id], max_results=5000)

    return runs


@pytest.fixture
def postgres():
    """The URL of an empty database."""
    import psycopg

    server, name = os.environ["SERVETUNE_TEST_POSTGRES"], f"test_{secrets.token_hex(4)}"
    with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
        connection.execute(f"create database {name}")
    return f"{server}/{name}"


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.services)])
def storage(request):
    """The value of search.storage."""
    return request.getfixturevalue("postgres") if request.param == "postgres" else None


class Modelled:
    """Commands run on modelled_host.py."""

    arguments = ("draft=none", "workload=synthetic", "workload.requests=24", "workload.concurrency=12")

    def __init__(self, servetune, monkeypatch, log):
        self._servetune, self._monkeypatch, self.log = servetune, monkeypatch, log
        log.touch()
        monkeypatch.setenv("PYTHONPATH", str(SUPPORT), prepend=":")
        monkeypatch.setattr("servetune.tuner.processes.worker.HOST_MODULE", "modelled_host")
        self.set()

    def set(self, **settings):
        self._monkeypatch.setenv("MODELLED_HOST", json.dumps({"log": str(self.log), **settings}))

    def __call__(self, command, *arguments, code=0):
        outcome = self._servetune(*command.split(), *self.arguments, *arguments)
        assert code is None or outcome.code == code, outcome.stderr
        return outcome

    def entries(self):
        """The worker's pid, its parent's, the kind of call and what it ran."""
        return [json.loads(line) for line in self.log.read_text().splitlines()]

    def calls(self, kind):
        return [what for _, _, its_kind, what in self.entries() if its_kind == kind]


@pytest.fixture
def modelled(servetune, monkeypatch, tmp_path):
    return Modelled(servetune, monkeypatch, tmp_path / "calls.jsonl")
