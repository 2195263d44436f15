"""Real processes in a real gloo group, forked from a server that has torch loaded."""

import fcntl
import multiprocessing
import os
import pickle
import signal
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
# Each gloo group has a thread that wakes a hundred times a second, so shared ranks are paused between calls.
_CAN_PAUSE = hasattr(fcntl, "F_SETSIG")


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
        ranks.send_signal(signal.SIGCONT)
        results = ranks.call(function, args, timeout)
    except BaseException:
        ranks.close()  # the others may be stuck in a collective, so the next test gets new ones
        raise
    if _CAN_PAUSE:
        ranks.send_signal(signal.SIGSTOP)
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

    def send_signal(self, number):
        for process in self.processes:
            os.kill(process.pid, number)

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

    if _CAN_PAUSE:
        _prepare_to_be_paused()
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
                _close_spent_groups()
        except BaseException as error:
            _report(error, rank, pipe)
            os._exit(1)
        pipe.send_bytes(reply)


def _prepare_to_be_paused():
    """A paused rank would not see its pipe close, so the kernel wakes it when the tests' process has gone."""
    os.setpgrp()  # when a shell exits, a group with a paused process in it gets SIGHUP
    sentinel = multiprocessing.parent_process().sentinel
    fcntl.fcntl(sentinel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sentinel, fcntl.F_SETSIG, signal.SIGCONT)
    fcntl.fcntl(sentinel, fcntl.F_SETFL, os.O_ASYNC)


def _close_spent_groups():
    """Meshes use their groups again, but each run opens a new one for its saves."""
    import torch.distributed as dist

    from tuner.parallel.process_groups import _OPENED

    kept = [dist.group.WORLD, *_OPENED.get(dist.group.WORLD, {}).values()]
    for group in [group for group in dist.distributed_c10d._world.pg_map if group not in kept]:
        dist.destroy_process_group(group)


def _report(error, rank, pipe):
    failed_at, trace = time.monotonic_ns(), f"On rank {rank}:\n{traceback.format_exc()}"
    error.add_note(trace)
    reply = pickle.dumps((failed_at, RuntimeError(trace)))
    with suppress(Exception):  # not every exception survives pickling
        reply = pickle.dumps(pickle.loads(pickle.dumps((failed_at, error))))
    pipe.send_bytes(reply)
