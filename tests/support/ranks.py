"""Real processes in a real gloo group. A fork server that has torch loaded starts eight in a few seconds."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
from contextlib import chdir
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path

from tests.support.command import ROOT


def start_fork_server():
    """A process has one, which `tune verify` shares. It finds modules in the folder in which it starts."""
    multiprocessing.set_forkserver_preload(["tests.support.preload"])
    with chdir(ROOT):
        forkserver.ensure_running()


def run_ranks(count, function, *args, timeout=600):
    """Call a module-level function on `count` ranks, and return their results. A rank's exception is raised here."""
    start_fork_server()
    context = multiprocessing.get_context("forkserver")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        launch = (count, folder, dict(os.environ), Path.cwd(), function, args)
        processes = [context.Process(target=_rank, args=(rank, *launch)) for rank in range(count)]
        for process in processes:
            process.start()
        try:
            running = {process.sentinel: process for process in processes}
            while running:
                ended = wait(list(running), timeout)
                assert ended, f"no rank ended in {timeout} s"
                for process in map(running.pop, ended):
                    process.join()
                    if errors := sorted(folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns):
                        error, text = pickle.loads(errors[0].read_bytes())
                        error.add_note(text)
                        raise error
                    assert process.exitcode == 0, f"rank {processes.index(process)} ended with {process.exitcode}"
        finally:
            for process in processes:
                process.kill()
                process.join()
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(count)]


def _rank(rank, count, folder, environment, working_folder, function, args):
    import torch
    import torch.distributed as dist

    from tuner.parallel.host import share_cores_politely

    share_cores_politely()
    os.chdir(working_folder)
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    os.environ["LOCAL_WORLD_SIZE"] = str(count)
    torch.set_num_threads(1)
    try:
        if count > 1:
            store = f"file://{folder}/store"
            dist.init_process_group("gloo", store, timeout=timedelta(minutes=10), rank=rank, world_size=count)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*args)))
        if count > 1:
            dist.barrier()
    except BaseException as error:
        (folder / f"{rank}.tmp").write_bytes(pickle.dumps((error, f"On rank {rank}:\n{traceback.format_exc()}")))
        (folder / f"{rank}.tmp").rename(folder / f"{rank}.error")
        os._exit(1)
    os._exit(0)
