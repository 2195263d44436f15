"""`--max_restarts` on two nodes, which are two launchers on loopback."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from tests.run.harness import Job, assert_same_weights, edited_recipe
from tests.support.command import finish, free_port, start_tune
from tests.support.tiers import slow
from tuner.launch.rendezvous import attempt_name

KILL_ONCE = """\
                marker = cfg.output_path.with_name("killed")
                if (os.environ["RANK"], run.step) == ("{rank}", {step}) and not marker.exists():
                    marker.touch()
                    os.kill(os.getpid(), signal.SIGKILL)
"""
UPDATE = "                grad_norm = engine.update_weights()\n"


def train_and_kill_a_worker(job, backend, rank, step):
    """What each node printed."""
    edits = (UPDATE, KILL_ONCE.format(rank=rank, step=step) + UPDATE), ("import tuner\n", "import os, signal, tuner\n")
    recipe = edited_recipe(job.out.with_name("dying.py"), *edits)
    port = free_port()
    flags = {
        "c10d": lambda node: ["--rdzv_backend=c10d", f"--rdzv_endpoint=127.0.0.1:{port}", "--local_addr=127.0.0.1"],
        "static": lambda node: ["--master_addr=127.0.0.1", f"--master_port={port}", f"--node_rank={node}"],
    }[backend]
    arguments = [recipe, *job.overrides("save_every_n_steps=2")]
    nodes = [start_tune("run", "--nnodes=2", "--max_restarts=1", *flags(node), *arguments) for node in range(2)]
    try:
        return [finish(node).stderr for node in nodes]
    finally:
        for node in nodes:
            node.kill()


@pytest.mark.parametrize(("backend", "rank"), [("c10d", 1), *slow(("static", 0))])
def test_a_killed_worker_is_replaced_and_the_weights_are_the_unbroken_runs(tiny_model, chats, tmp_path, backend, rank):
    job, unbroken = (Job(tiny_model, chats, tmp_path / name) for name in ("broken", "unbroken"))
    printed = train_and_kill_a_worker(job, backend, rank, step=5)
    assert all(text.count("Starting again.") == 1 for text in printed) and "Resuming from" in "".join(printed)
    unbroken.train(ranks=2)
    assert_same_weights(job.out / "final", unbroken.out / "final")


def test_each_attempt_agrees_on_a_new_name_whatever_the_dead_left_in_the_store():
    store = dist.HashStore()
    store.set("tune/request/2", "tune/reply/of a worker that died while it waited")
    names = []
    for order in ([0, 1, 2], [2, 1, 0], [1, 0]):
        with ThreadPoolExecutor(3) as workers:
            asked = [workers.submit(attempt_name, store, rank, len(order)) for rank in order]
        (name,) = {each.result() for each in asked}
        names.append(name)
    assert len(set(names)) == 3
