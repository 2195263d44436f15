"""Cache entries from rank 0 to the machines that lack them, or whose copy differs."""

import socket
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tuner.core.ranks import from_all_ranks, on_every_rank, on_rank_zero, rank, world_size
from tuner.data.token_cache import Entry, Manifest, cache_folder, describe_file
from tuner.errors import RunError

_PIECE_BYTES = 32 << 20


def share(entry: Entry) -> None:
    """Collective. One rank receives for each cache folder, and the others that use that folder map the same files."""
    if world_size() == 1:
        return
    manifest = on_rank_zero(entry.manifest)
    places = from_all_ranks((socket.gethostname(), cache_folder()))
    # One rank of each place reads every byte, as rank 0 already has. The manifest is enough for the others.
    reads_through = rank() > 0 and places.index(places[rank()]) == rank()
    whole = entry.is_whole(manifest) if reads_through else entry.manifest() == manifest
    while True:  # again, where containers have the same host name and path, but not the same folder
        lacking = from_all_ranks(None if whole or rank() == 0 else places[rank()])
        receivers = sorted(lacking.index(place) for place in set(lacking) - {None})
        if not receivers:
            return
        on_every_rank(partial(_exchange, entry, receivers, manifest))
        whole = entry.manifest() == manifest


def _exchange(entry: Entry, receivers: list[int], manifest: Manifest) -> None:
    sizes = {name: file["bytes"] for name, file in manifest["files"].items()}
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
            if any(describe_file(folder / name) != sent for name, sent in manifest["files"].items()):
                raise RunError(
                    f"The tokens that {socket.gethostname()} received are not those that rank 0 checked.\n"
                    "Run the same command again. If this repeats, check the disks and the network of both machines."
                )
            return manifest["record"]

        try:
            entry.ensure(write, manifest)
        finally:
            for _ in pieces:  # rank 0 sends them all, even if the disk is full or another run wrote the entry first
                pass


def _receive(sizes: dict[str, int]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, size in sizes.items():
        for start in range(0, size, _PIECE_BYTES):
            piece = torch.empty(min(_PIECE_BYTES, size - start), dtype=torch.uint8)
            dist.recv(piece, 0)
            yield name, piece
