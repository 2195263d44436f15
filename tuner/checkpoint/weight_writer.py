"""Sharded safetensors, written a tensor at a time. The library's writer needs a whole file's tensors in memory."""

import json
from collections.abc import Callable, Collection, Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tuner.core.atomic_files import json_bytes

_TYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16", torch.float64: "F64"}
_TYPE_NAMES |= {torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"}  # untrained tensors'
_TYPE_NAMES |= {torch.uint8: "U8", torch.bool: "BOOL"}
_ENTRY_BYTES = 192  # bounds what the header says of one tensor, besides its name

_DESCRIPTION_BYTES = 2048  # bounds what it says of a flattened tensor and its parts, besides their names
_MOST_NAMES = 6  # how often a flattened tensor's name is in the header

Flattened = tuple[dict[str, Tensor], dict[str, str]]  # plain tensors by name, and the metadata that describes them


def write_weight_files(
    folder: Path,
    tensors: Iterable[tuple[str, Tensor]],
    names: Collection[str],
    shard_bytes: float,
    flatten: Callable[[str, Tensor], Flattened] | None = None,
) -> None:
    """Write the tensors, whose names are among `names`, under Hugging Face's file names.

    `flatten` takes a tensor apart, as a quantised one needs. Its parts stay in one file.
    """
    # The header comes first and is known last. The format lets it end in spaces, so room is left for it.
    lengths = [len(json.dumps(name)) for name in [*names, "__metadata__"]]
    room = sum(_MOST_NAMES * length + _DESCRIPTION_BYTES if flatten else length + _ENTRY_BYTES for length in lengths)
    header_bytes = -(-room // 64) * 64
    number = filled = total = 0

    def shard_of(item: Flattened) -> int:
        nonlocal number, filled, total
        size = sum(part.nbytes for part in item[0].values())
        if filled and filled + size > shard_bytes:
            number, filled = number + 1, 0
        filled += size
        total += size
        return number

    items = (flatten(name, tensor) if flatten else ({name: tensor}, {}) for name, tensor in tensors)
    shards = [_write_file(folder / str(key), group, header_bytes) for key, group in groupby(items, shard_of)]
    if len(shards) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    places: dict[str, str] = {}
    for index, held in enumerate(shards):
        file = (folder / str(index)).rename(folder / f"model-{index + 1:05}-of-{len(shards):05}.safetensors")
        places |= dict.fromkeys(held, file.name)
    index_content = {"metadata": {"total_size": total}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_bytes(json_bytes(index_content))


def _write_file(path: Path, items: Iterable[Flattened], header_bytes: int) -> list[str]:
    header: dict[str, Any] = {}
    metadata, end = {"format": "pt"}, 0
    with path.open("wb") as file:
        file.seek(8 + header_bytes)
        for parts, description in items:
            metadata |= description
            for name, tensor in parts.items():
                start, end = end, end + tensor.nbytes
                header[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
                file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        text = json.dumps({"__metadata__": metadata, **header}).encode()
        assert len(text) <= header_bytes
        file.seek(0)
        file.write(header_bytes.to_bytes(8, "little") + text.ljust(header_bytes))
    return list(header)
