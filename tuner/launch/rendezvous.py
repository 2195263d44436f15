"""How the workers of one attempt find each other, in a store that may hold the addresses of an earlier attempt's."""

import time
import uuid
from datetime import timedelta
from typing import Any

_PATIENCE = timedelta(minutes=30)
_POLL_S = 0.05


def open_group(may_restart: bool, timeout: timedelta) -> Any:
    """Join the default gloo group that torchrun's variables describe, and return this attempt's store."""
    import torch.distributed as dist

    store, rank, world_size = next(dist.rendezvous("env://", timeout=_PATIENCE))
    if may_restart:
        store = dist.PrefixStore(attempt_name(store, rank, world_size), store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=timeout)
    return store


def attempt_name(store: Any, rank: int, world_size: int) -> str:
    """A name that all the living workers agree on, and that no earlier ones used.

    torchrun's count of restarts would not do, since it can differ between nodes. So rank 0 makes up a name, and every
    other rank asks for it under a key that it has made up itself, where no old answer can be.
    """
    if rank > 0:
        reply_key = f"tune/reply/{uuid.uuid4()}"
        store.set(f"tune/request/{rank}", reply_key)
        name = store.get(reply_key).decode()
        store.set(f"{name}/joined/{rank}", "")
        return name

    name, deadline = f"tune/attempt/{uuid.uuid4()}", time.monotonic() + _PATIENCE.total_seconds()
    missing = list(range(1, world_size))
    while missing := [other for other in missing if not store.check([f"{name}/joined/{other}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"rank {missing[0]} did not join the job within {_PATIENCE}.")
        for other in missing:
            if store.check([f"tune/request/{other}"]):  # until the new worker asks, this is the dead one's request
                store.set(store.get(f"tune/request/{other}").decode(), name)
        time.sleep(_POLL_S)
    return name
