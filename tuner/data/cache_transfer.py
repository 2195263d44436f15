"""Cache entries from rank 0 to the machines that lack them."""

import socket
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tuner.core.ranks import from_all_ranks, on_every_rank, on_rank_zero, rank, world_size
from tuner.data.token_cache import Entry, cache_folder

_PIECE_BYTES = 32 << 20


def share(entry: Entry) -> None:
    """Collective. One rank receives for each cache folder, and the others that use that folder map the same files."""
    if world_size() == 1:
        return
    while True:
        lacking = from_all_ranks(None if rank() == 0 or entry.is_whole() else (socket.gethostname(), cache_folder()))
        receivers = sorted(lacking.index(place) for place in set(lacking) - {None})
        if not receivers:
            return
        sizes, record = on_rank_zero(lambda: (entry.sizes(), entry.record()))
        on_every_rank(partial(_exchange, entry, receivers, sizes, record))


def _exchange(entry: Entry, receivers: list[int], sizes: dict[str, int], record: Any) -> None:
    if rank() == 0:
        for name in sizes:
            with (entry.folder / name).open("rb") as file:
                while piece := file.read(_PIECE_BYTES):
                    tensor = torch.frombuffer(bytearray(piece), dtype=torch.uint8)
                    for sent in [dist.isend(tensor, receiver) for receiver in receivers]:
                        sent.wait()  # type: ignore[union-attr]
    elif rank() in receivers:
        pieces = _receive(sizes)

        def write(folder: Path) -> Any:
            for name in sizes:
                (folder / name).touch()
            for name, piece in pieces:
                with (folder / name).open("ab") as file:
                    file.write(piece.numpy().data)
            return record

        try:
            entry.ensure(write)
        finally:
            for _ in pieces:  # rank 0 sends them all, even if the disk is full or another run wrote the entry first
                pass


def _receive(sizes: dict[str, int]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, size in sizes.items():
        for start in range(0, size, _PIECE_BYTES):
            piece = torch.empty(min(_PIECE_BYTES, size - start), dtype=torch.uint8)
            dist.recv(piece, 0)
            yield name, piece
