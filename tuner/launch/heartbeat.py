"""The launchers of a job's other nodes, as seen through a store on node 0.

torchrun tells a node nothing about the others. Without this, a refusal on one node would be a broken connection on
the rest, and with NCCL a lost machine would be a hang.
"""

import json
import threading
import time
from contextlib import suppress
from dataclasses import astuple
from datetime import timedelta
from typing import Any

from tuner.launch.exit_status import CONTINUE, ExitStatus, Kind
from tuner.launch.job_folder import Worker

SILENCE_S = 40  # a node that has said nothing for this long is gone
_TICK_S = 0.25
_PARTING_S = 3


class Peers(threading.Thread):
    """On a thread, because a request to a machine that is gone may never return."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(daemon=True)
        self.mine: tuple[ExitStatus | None, bool] = (None, False)  # this node's ending so far, and whether it is over
        self._worker = worker
        others = [node for node in range(worker.nodes) if node != worker.node]
        self._states: dict[int, tuple[ExitStatus | None, bool]] = dict.fromkeys(others, (None, False))
        self._heard = dict.fromkeys(others, time.monotonic())
        self._leaving = False

    def endings(self) -> list[ExitStatus]:
        endings = [ending for ending, _ in self._states.values() if ending]
        for node, (_, over) in self._states.items():
            if not over and time.monotonic() - self._heard[node] > SILENCE_S:
                message = f"error: node {node} has not answered for {SILENCE_S} s, so the job was ended."
                endings.append(ExitStatus(Kind.DIED, 1, f"{message}\n{CONTINUE}"))
        return endings

    def all_over(self) -> bool:
        return all(over for _, over in self._states.values())

    def leave(self) -> None:
        """The store ends with node 0, so give the others a moment to read how the job ended."""
        self._leaving = True
        self.join(_PARTING_S)

    def run(self) -> None:
        me, beats, left = self._worker, dict.fromkeys(self._states, -1), False
        with suppress(RuntimeError):  # the store is gone; the silence that follows says so
            store = self._open_store()
            keys = [f"tune/node/{node}" for node in self._states]
            for beat in range(2**62):
                leaving, (ending, over) = self._leaving, self.mine
                store.set(f"tune/node/{me.node}", json.dumps([beat, ending and astuple(ending), over]))
                if store.check(keys):
                    for node, state in zip(self._states, store.multi_get(keys), strict=True):
                        heard, fields, over = json.loads(state)
                        self._states[node] = (fields and ExitStatus(Kind(fields[0]), *fields[1:]), over)
                        if heard != beats[node]:
                            beats[node], self._heard[node] = heard, time.monotonic()
                if leaving and store.add("tune/left", int(not left)) == me.nodes:
                    return
                left = leaving
                time.sleep(_TICK_S)

    def _open_store(self) -> Any:
        """One of our own, because torchrun's may close before the last ending has been read."""
        from torch.distributed import TCPStore

        (host, port), timeout = self._worker.store, timedelta(seconds=SILENCE_S)
        torchruns = TCPStore(host, port, timeout=timeout)
        if self._worker.node != 0:
            return TCPStore(host, int(torchruns.get("tune/port")), timeout=timeout)
        store = TCPStore(host, 0, is_master=True, wait_for_workers=False, timeout=timeout)
        torchruns.set("tune/port", str(store.port))
        return store
