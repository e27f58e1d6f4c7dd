import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from servetune.tuner import cli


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


@pytest.fixture
def servetune(tmp_path, monkeypatch, capfd):
    """Runs the command line in an empty folder."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")

    def run(*arguments):
        capfd.readouterr()
        return Outcome(cli.main([str(argument) for argument in arguments]), *capfd.readouterr())

    return run


@pytest.fixture
def configs(servetune, monkeypatch):
    """The config of each job that a `measure` command line would run."""
    from servetune.tuner import auto
    from servetune.tuner.commands import measure

    def compose(*arguments, device="cpu"):
        seen = []
        with monkeypatch.context() as patch:
            patch.setattr(measure, "run", lambda given: seen.append(auto.settle(given, device)))
            outcome = servetune("measure", *arguments)
        assert outcome.code == 0, outcome.stderr
        return seen

    return compose


@pytest.fixture
def result():
    return lambda folder: json.loads(Path(folder, "result.json").read_text())


@pytest.fixture
def mlflow_runs():
    def runs(home="servetune-home"):
        from servetune.tuner.stores import sqlite_url
        from servetune.tuner.tracking import EXPERIMENT, MlflowClient

        client = MlflowClient(sqlite_url(Path(home, "mlflow.db").resolve()))
        return client.search_runs([client.get_experiment_by_name(EXPERIMENT).experiment_id])

    return runs
