"""Real processes in a real gloo group, forked from a server that has torch loaded."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from contextlib import chdir, closing, suppress
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path

from tests.support.command import ROOT

_SHARED = {}  # by number of ranks


def run_ranks(count, function, *args, timeout=600):
    """Call a module-level function on `count` new processes, and return their results or raise a rank's exception.

    For a function that kills or signals its process, or leaves it changed. Others cost less with `on_shared_ranks`.
    """
    with closing(_Ranks(count)) as ranks:
        return ranks.call(function, args, timeout)


def on_shared_ranks(count, function, *args, timeout=600):
    """Like `run_ranks`, on processes that all tests share. Each call gets the caller's folder and environment."""
    ranks = _SHARED.pop(count, None) or _Ranks(count)
    try:
        results = ranks.call(function, args, timeout)
    except BaseException:
        ranks.close()  # the others may be stuck in a collective, so the next test gets new ones
        raise
    _SHARED[count] = ranks
    return results


def close_shared_ranks():
    while _SHARED:
        _SHARED.popitem()[1].close()


def start_fork_server():
    """A process has one, which `tune verify` shares. It finds modules in the folder in which it starts."""
    multiprocessing.set_forkserver_preload(["tests.support.preload"])
    with chdir(ROOT):
        forkserver.ensure_running()


class _Ranks:
    def __init__(self, count):
        start_fork_server()
        context = multiprocessing.get_context("forkserver")
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, count, self.folder.name, theirs))
            with theirs:
                process.start()
            self.pipes.append(ours)
            self.processes.append(process)

    def call(self, function, args, timeout):
        for pipe in self.pipes:
            pipe.send((dict(os.environ), Path.cwd(), pickle.dumps((function, args))))
        waiting, results = dict(enumerate(self.pipes)), {}
        while waiting:
            ready = wait(waiting.values(), timeout)
            assert ready, f"no rank ended in {timeout} s"
            errors, dead = {}, []
            for rank in map(self.pipes.index, ready):
                try:
                    failed_at, results[rank] = pickle.loads(waiting.pop(rank).recv_bytes())
                except (EOFError, ConnectionError):
                    dead.append(rank)
                    continue
                if failed_at is not None:
                    errors[failed_at] = results[rank]
            if errors:  # one rank's failure breaks the others' connections, so the earliest is the cause
                raise errors[min(errors)]
            for rank in dead:
                self.processes[rank].join()
                raise AssertionError(f"rank {rank} ended with {self.processes[rank].exitcode}")
        return [results[rank] for rank in sorted(results)]

    def close(self):
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.join()
            pipe.close()
        self.folder.cleanup()


def _serve(rank, count, folder, pipe):
    import torch
    import torch.distributed as dist

    from tuner.parallel.host import share_cores_politely

    share_cores_politely()
    torch.set_num_threads(1)
    while True:
        try:
            environment, working_folder, call = pipe.recv()
        except EOFError:
            os._exit(0)
        os.chdir(working_folder)
        os.environ.clear()
        os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
        try:
            if count > 1 and not dist.is_initialized():
                store = f"file://{folder}/store"
                dist.init_process_group("gloo", store, timeout=timedelta(minutes=10), rank=rank, world_size=count)
            function, args = pickle.loads(call)
            reply = pickle.dumps((None, function(*args)))
            if count > 1:
                dist.barrier()
        except BaseException as error:
            _report(error, rank, pipe)
            os._exit(1)
        pipe.send_bytes(reply)


def _report(error, rank, pipe):
    failed_at, trace = time.monotonic_ns(), f"On rank {rank}:\n{traceback.format_exc()}"
    error.add_note(trace)
    reply = pickle.dumps((failed_at, RuntimeError(trace)))
    with suppress(Exception):  # not every exception survives pickling
        reply = pickle.dumps(pickle.loads(pickle.dumps((failed_at, error))))
    pipe.send_bytes(reply)
