"""Hub ids, against a hub of the test's own on loopback."""

import json
import threading
from functools import partial
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from servetune.runtime.base.errors import BadInput
from servetune.runtime.weights import files
from servetune.runtime.weights.text import ModelText

OLD, NEW = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, (revision, name) = self.server, self.path.split("/")[-2:]
        commit = hub.main if revision == "main" else revision
        content = hub.commits.get(commit, {}).get(name)
        body = json.dumps(content).encode()
        self.send_response(hub.outages.get(name) or (404 if content is None else 200))
        if name not in hub.outages and (content or not hub.is_a_mirror):
            self.send_header("X-Repo-Commit", commit)
            self.send_header(
                *("ETag", sha1(body).hexdigest()) if content else ("X-Error-Code", "EntryNotFound")
            )
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.main, server.outages, server.is_a_mirror = OLD, {}, False
        server.commits = {
            commit: {"config.json": {"eos_token_id": 0}, "generation_config.json": {"eos_token_id": stop}}
            for commit, stop in ((OLD, 1), (NEW, 2))
        }
        download = partial(
            files.hf_hub_download, endpoint=f"http://127.0.0.1:{server.server_port}", token=False
        )
        monkeypatch.setattr(files, "hf_hub_download", download)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("is_a_mirror", [False, True])
def test_every_file_comes_from_the_commit_that_was_met_first(hub, is_a_mirror):
    hub.is_a_mirror = is_a_mirror
    model = ModelText("org/model")
    hub.main = NEW
    assert (model.commit, model.stop_tokens, model.tokenizer, model.warnings()) == (OLD, {1}, None, [])
    assert [ModelText("org/model", revision=revision).stop_tokens for revision in (None, OLD)] == [{2}, {1}]
    with pytest.raises(BadInput, match="at the revision v9"):
        ModelText("org/model", revision="v9")


@pytest.mark.parametrize(
    ("name", "status"),
    [("generation_config.json", 403), ("generation_config.json", 401), ("hf_quant_config.json", 403)],
)
def test_an_outage_is_not_taken_for_a_missing_file(hub, name, status):
    hub.outages[name] = status
    with pytest.raises(BadInput, match=f"did not say whether org/model has a {name}"):
        _ = ModelText("org/model").stop_tokens


def test_offline_only_a_recorded_absence_passes_in_silence(hub, monkeypatch):
    ModelText("org/model")
    hub.main = NEW
    del hub.commits[NEW]["generation_config.json"]
    assert ModelText("org/model").stop_tokens == {0}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for commit, codes in ((NEW, []), (OLD, ["offline_file"])):
        model = ModelText("org/model", revision=commit)
        assert (model.stop_tokens, [warning.code for warning in model.warnings()]) == ({0}, codes)
