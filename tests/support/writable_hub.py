"""A stand-in for the part of the hub's API that a push uses, on loopback. Large files arrive by Git LFS."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from tests.support.hub import TOKEN, Hub, point_at


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=lambda: {".gitattributes": b"*.safetensors filter=lfs\n"})

    @property
    def head(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


def _is_large(name):
    return name.endswith(".safetensors")


def _blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class WritableHub(Hub):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path.startswith("/lfs/"):
            self.server.large[path[5:]] = body
            return self.send({})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, {"X-Error-Code": "RepoNotFound"} if self.command != "POST" else {})
        if path == "/api/validate-yaml":
            return self.send({})
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        name, action, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/.]+)(?:\.git)?/?([^/]*)/?(.*)", path).groups()
        if name not in self.server.repos:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        actions = {"": self.describe, "revision": self.describe, "info": self.lfs_batch}
        return (actions.get(action) or getattr(self, action))(self.server.repos[name], rest, body)

    do_HEAD = do_POST = do_PUT = do_GET

    def send(self, value, status=200):
        self.answer(status, {"Content-Type": "application/json"}, json.dumps(value).encode())

    def answer(self, status, headers, content=b""):
        super().answer(status, headers, content)
        if self.command in ("POST", "PUT"):
            self.wfile.write(content)

    def create(self, asked):
        name = f"{asked['organization']}/{asked['name']}"
        status = 409 if name in self.server.repos else 200
        self.server.repos.setdefault(name, Repo(asked.get("private") or asked.get("visibility") == "private"))
        self.send({"url": f"{constants.ENDPOINT}/{name}"}, status)

    def describe(self, repo, rest, body):
        siblings = [
            {"rfilename": name, "size": len(content), "blobId": _blob_id(b"pointer" if _is_large(name) else content)}
            | ({"lfs": {"size": len(content), "sha256": sha256, "pointerSize": 7}} if _is_large(name) else {})
            for name, content in repo.files.items()
            for sha256 in [hashlib.sha256(content).hexdigest()]
        ]
        self.send({"id": "a/b", "sha": repo.head, "private": repo.private, "siblings": siblings})

    def tree(self, repo, rest, body):
        self.send(
            [{"type": "file", "path": name, "size": len(c), "oid": _blob_id(c)} for name, c in repo.files.items()]
        )

    def resolve(self, repo, rest, body):
        content = repo.files.get(rest.partition("/")[2])
        if content is None:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": repo.head})
        return self.answer(200, {"ETag": f'"{_blob_id(content)}"', "X-Repo-Commit": repo.head}, content)

    def settings(self, repo, rest, body):
        asked = json.loads(body)
        repo.private = asked.get("private", asked.get("visibility") == "private")
        self.send({})

    def preupload(self, repo, rest, body):
        self.server.before_commit()
        names = [file["path"] for file in json.loads(body)["files"]]
        modes = {name: "lfs" if _is_large(name) else "regular" for name in names}
        self.send({"files": [{"path": name, "uploadMode": modes[name], "shouldIgnore": False} for name in names]})

    def lfs_batch(self, repo, rest, body):
        objects = json.loads(body)["objects"]
        for each in objects:
            if each["oid"] not in self.server.large:
                each["actions"] = {"upload": {"href": f"{constants.ENDPOINT}/lfs/{each['oid']}"}}
        self.send({"objects": objects})

    def commit(self, repo, rest, body):
        header, *operations = map(json.loads, body.splitlines())
        if header["value"].get("parentCommit", repo.head) != repo.head:
            return self.send({"error": "A commit has happened since."}, 412)
        for operation in operations:
            value = operation["value"]
            if operation["key"] == "deletedFile":
                del repo.files[value["path"]]
            elif operation["key"] == "lfsFile":
                repo.files[value["path"]] = self.server.large[value["oid"]]
            else:
                repo.files[value["path"]] = base64.b64decode(value["content"])
        return self.send({"commitUrl": f"{constants.ENDPOINT}/a/b/commit/{repo.head}", "commitOid": repo.head})


@pytest.fixture
def writable_hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), WritableHub)
    server.repos, server.large, server.before_commit = {}, {}, lambda: None
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    point_at(monkeypatch, server.server_port)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # a shared client, which keeps its first endpoint
    monkeypatch.setenv("HF_ENDPOINT", constants.ENDPOINT)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub_cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    yield server
    server.shutdown()
    server.server_close()
