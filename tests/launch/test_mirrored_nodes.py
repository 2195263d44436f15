"""`sync_to` from the command line, on two nodes."""

import shutil
import signal

import pytest

from tests.run.harness import Job, assert_same_weights
from tests.support.command import finish, free_port, start_tune, wait_until
from tests.support.stores import s3_prefix


@pytest.mark.slow
@pytest.mark.parametrize("store", ["folder", "s3"])
def test_two_nodes_upload_on_a_signal_and_continue_on_an_empty_disk(store, tiny_model, chats, tmp_path, monkeypatch):
    url = s3_prefix(monkeypatch) if store == "s3" else f"file://{tmp_path}/mirror"
    job = Job(tiny_model, chats, tmp_path / "out").plus("epochs=10")
    started = []

    def start_nodes():
        flags = ["--nnodes", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
        for rank, env in enumerate([{}, {"AWS_SECRET_ACCESS_KEY": "only node 0 needs it"}]):
            started.append(start_tune("run", *flags, "--node_rank", rank, *job.overrides(f"sync_to={url}"), env=env))
        return started[-2:]

    try:
        nodes, metrics = start_nodes(), job.out / "logs" / "metrics.jsonl"
        wait_until(lambda: metrics.exists() and metrics.stat().st_size, nodes[0])
        nodes[1].send_signal(signal.SIGTERM)
        first, _ = (finish(node, 143) for node in nodes)
        assert "is up to date" in first.stderr
        [step] = job.saved_steps()
        shutil.rmtree(job.out)
        first, _ = map(finish, start_nodes())
        assert f"after step {step} of 60" in first.stderr
    finally:
        for node in started:
            node.kill()
    (whole := job.at(tmp_path / "whole")).train(ranks=2)
    assert_same_weights(job.out / "final", whole.out / "final")
