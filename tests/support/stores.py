"""Stores for `sync_to`: a folder whose writes a test can watch and spoil, and an S3 server on loopback."""

import os
import uuid
from urllib.parse import urlsplit

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem


class Watched(LocalFileSystem):
    """`watched://LOGIN@/folder`. It calls `before(operation, path)` ahead of each write."""

    protocol = "watched"

    @staticmethod
    def before(operation, path):
        pass

    @classmethod
    def _strip_protocol(cls, path):
        return LocalFileSystem._strip_protocol(str(path).removeprefix("watched://").rpartition("@")[2])

    def put_file(self, path1, path2, **options):
        type(self).before("put", path2)
        super().put_file(path1, path2, **options)

    def rm_file(self, path):
        type(self).before("remove", path)
        super().rm_file(path)

    def _open(self, path, mode="rb", **options):
        if mode == "xb":
            type(self).before("create", path)
        return super()._open(path, mode, **options)


fsspec.register_implementation("watched", Watched, clobber=True)


def s3_prefix(monkeypatch):
    """A new place on the server at TUNE_TEST_S3. CONTRIBUTING.md says how to start one."""
    endpoint = os.environ.get("TUNE_TEST_S3")
    if not endpoint:
        pytest.skip("TUNE_TEST_S3 names no S3 server")
    assert urlsplit(endpoint).hostname in ("127.0.0.1", "localhost"), "TUNE_TEST_S3 must be on loopback"
    variables = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "tune-test",
        "AWS_SECRET_ACCESS_KEY": "tune-test-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    store = fsspec.filesystem("s3", skip_instance_cache=True)
    if not store.exists("tune-test"):
        store.mkdir("tune-test")
    return f"s3://tune-test/{uuid.uuid4().hex}"


def files_at(url):
    """Each file's content, by its name within the URL."""
    store, root = fsspec.url_to_fs(url, skip_instance_cache=True)
    return {path.removeprefix(f"{root}/"): store.cat_file(path) for path in store.find(root)}
