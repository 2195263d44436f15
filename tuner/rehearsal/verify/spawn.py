"""Jobs of processes in gloo groups. Those on CPU are forked from one server that has imported torch."""

import multiprocessing
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import gettempdir
from types import ModuleType
from typing import Any

from tuner.config.objective_checks import PairsWanted
from tuner.errors import RunError, UserError

_PRELOAD = ["torch._dynamo", "torch.distributed.pipelining", "tuner._public"]
_GROUP_TIMEOUT = timedelta(minutes=10)


@dataclass(frozen=True)
class GroupJob:
    name: str  # for messages
    processes: int
    work: Callable[[], Any]  # each rank calls it
    folder: Path  # new; for the ranks' meeting, results and output
    device: str = "cpu"  # with `cuda`, rank n takes GPU n


def warm_up() -> None:
    """Let the server import torch while this process does."""
    multiprocessing.set_forkserver_preload(_PRELOAD)
    try:
        forkserver.ensure_running()
    except OSError as error:  # its socket lies in the temporary folder, and a socket's path has 107 bytes at most
        raise UserError(
            f"tune verify could not start its processes from the temporary folder {gettempdir()}: {error}.\n"
            "Set TMPDIR to a writable folder with a short path."
        ) from error


def run_jobs(jobs: Sequence[GroupJob]) -> list[Any]:
    """Run them side by side, and return each one's result on rank 0. The first failure ends them all."""
    running = {}
    try:
        for job in jobs:
            job.folder.mkdir()
            # CUDA fails in the child of a process in which some import has touched it.
            context: Any = multiprocessing.get_context("spawn" if job.device == "cuda" else "forkserver")
            for rank in range(job.processes):
                process = context.Process(target=_rank, args=(job, rank, dict(os.environ)))
                (job.folder / f"{rank}.log").touch()
                with _without_main_script():
                    process.start()
                running[process.sentinel] = process, job, rank
        while running:
            for process, job, rank in map(running.pop, wait(list(running))):  # type: ignore[arg-type]
                process.join()
                if process.exitcode:
                    raise _failure(job, rank, process.exitcode)
    finally:
        for process, _, _ in running.values():
            process.kill()
            process.join()
    return [pickle.loads((job.folder / "result").read_bytes()) for job in jobs]


@contextmanager
def _without_main_script() -> Iterator[None]:
    """Each child would run the caller's script again, which it has no need of and which may not be guarded."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _failure(job: GroupJob, rank: int, exit_code: int) -> Exception:
    # One rank's failure breaks the others' connections, so the earliest is the cause.
    if errors := sorted(job.folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns):
        return pickle.loads(errors[0].read_bytes())
    last_words = (job.folder / f"{rank}.log").read_text(errors="replace").splitlines()[-20:]
    how = f"was killed by signal {-exit_code}" if exit_code < 0 else f"exited with status {exit_code}"
    return RunError("\n".join([f"rank {rank} of {job.name} {how}.", *last_words]))


def _rank(job: GroupJob, rank: int, environment: dict[str, str]) -> None:
    import torch
    import torch.distributed as dist
    from tqdm import tqdm

    from tuner.parallel.host import share_cores_politely

    share_cores_politely()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with (job.folder / f"{rank}.log").open("w") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    os.environ.update(environment, TUNE_CACHE_DIR=str(job.folder / "cache"))
    if job.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
    os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(job.processes)))
    torch.set_num_threads(1)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed process would leave behind
    try:
        if job.processes > 1:
            store = dist.FileStore(str(job.folder / "store"), job.processes)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=job.processes, timeout=_GROUP_TIMEOUT)
        result = job.work()
        if rank == 0:
            (job.folder / "result").write_bytes(pickle.dumps(result))
        if job.processes > 1:
            dist.barrier()
    except BaseException as error:
        partial = job.folder / f"{rank}.partial"
        partial.write_bytes(pickle.dumps(_reported(error, job, rank)))
        partial.rename(partial.with_suffix(".error"))
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)  # closing the groups would only take time


def _reported(error: BaseException, job: GroupJob, rank: int) -> Exception:
    if isinstance(error, PairsWanted):
        return error
    if isinstance(error, UserError):
        return UserError(str(error))
    cause = str(error) if isinstance(error, RunError) else "".join(traceback.format_exception(error)).rstrip()
    return RunError(f"rank {rank} of {job.name} failed.\n{cause}")


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
