"""A model hub of our own, on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, hf_api

from tests.support.tiny import make_model
from tuner import hub_client
from tuner.config import saved_adapter
from tuner.config.schema.training import ModelConfig

COMMIT = "a" * 40
TOKEN = "let-me-in"


class Hub(BaseHTTPRequestHandler):
    """Serves the same files as acme/open and acme/gated."""

    def do_GET(self):
        parts = urlsplit(self.path).path.removeprefix("/api/models").strip("/").split("/", 4)
        name, revision, file = "/".join(parts[:2]), (parts[3:4] or ["main"])[0], "".join(parts[4:])
        files = self.server.files
        if self.server.hiccup and (self.command, self.path) not in self.server.seen:
            self.server.seen.add((self.command, self.path))
            return self.answer(self.server.hiccup, {"Retry-After": "0"})
        if name not in ("acme/open", "acme/gated"):
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if revision not in ("main", COMMIT):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if parts[2:3] == ["tree"]:
            tree = [{"type": "file", "path": file, "size": len(files[file]), "oid": "0" * 40} for file in files]
            return self.answer(200, {}, json.dumps(tree).encode())
        if self.path.startswith("/api"):
            listing = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
            return self.answer(200, {}, json.dumps(listing).encode())
        if name == "acme/gated" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if file not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        content = files[file]
        large = file.endswith(".safetensors")
        etag = hashlib.sha256(content) if large else hashlib.sha1(b"blob %d\0" % len(content) + content)
        if self.command == "GET":
            self.server.fetched.append(file)
        return self.answer(200, {"ETag": f'"{etag.hexdigest()}"', "X-Repo-Commit": COMMIT}, content)

    do_HEAD = do_GET

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("sharded"), shard_size="80KB")


@pytest.fixture
def hub(sharded, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {file.name: file.read_bytes() for file in sharded.iterdir()}
    server.files |= {"original/consolidated.pth": b"x", "consolidated.safetensors": b"x", "LICENSE": b"free"}
    server.fetched, server.hiccup, server.seen = [], None, set()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    point_at(monkeypatch, server.server_port)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.chdir(tmp_path)
    hub_client.remote_file.cache_clear()
    saved_adapter._fetch_adapter.cache_clear()
    yield server
    server.shutdown()
    server.server_close()


def point_at(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)


def find(path, revision=None):
    from tuner.models.hub import find_model  # not above, where it would load torch for every test

    return find_model(ModelConfig(path=str(path), revision=revision))
