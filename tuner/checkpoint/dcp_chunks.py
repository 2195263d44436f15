"""Chunks of tensors, written and read through torch.distributed.checkpoint, which reshards them."""

import pickle
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.futures import Future

from tuner.checkpoint.checkpoint_format import Damaged

INDEX = ".metadata"
_FILE_BYTES = 2**28


@dataclass(frozen=True)
class Chunk:
    """Part of the tensor that a checkpoint holds under `name`."""

    name: str
    shape: Sequence[int]  # of the whole tensor
    offsets: Sequence[int]
    values: Tensor

    @staticmethod
    def whole(name: str, values: Tensor) -> "Chunk":
        return Chunk(name, values.shape, (0,) * values.ndim, values)

    @property
    def metadata(self) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(torch.Size(self.offsets), self.values.shape)


@contextmanager
def quiet_without_group() -> Iterator[None]:
    """torch warns of each save by a lone process. Filters are not thread-safe, so enter this on the main thread."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="torch.distributed is disabled, unavailable or uninitialized")
        yield


def write_chunks(folder: Path, chunks: Iterable[Chunk], group: dist.ProcessGroup | None) -> list[str]:
    """Write every rank's chunks, and return the names of this rank's files. A failure is raised on all ranks."""
    writer = _Writer(folder)
    named = {chunk.name: chunk for chunk in chunks if chunk.values.numel()}
    try:
        dcp.save({}, storage_writer=writer, planner=_SavePlanner(named), process_group=group, no_dist=group is None)
    except dcp.CheckpointException as failed:
        cause, _ = failed.failures[min(failed.failures)]
        raise cause from None
    return writer.written


class ChunkReader:
    """Reads any chunk of a checkpoint's tensors, however they were cut when saved. No collectives."""

    def __init__(self, folder: Path) -> None:
        with (folder / INDEX).open("rb") as file:
            metadata = _IndexUnpickler(file).load()
        self.tensors: dict[str, dcp.TensorStorageMetadata] = metadata.state_dict_metadata
        self._reader = dcp.FileSystemReader(folder)
        self._reader.set_up_storage_reader(metadata, is_coordinator=False)

    def fill(self, chunk: Chunk) -> None:
        if chunk.values.numel():
            items = create_read_items_for_chunk_list(chunk.name, self.tensors[chunk.name], [chunk.metadata])
            self._reader.read_data(LoadPlan(items), _LoadPlanner(chunk.values)).wait()

    def read(self, name: str) -> Tensor:
        whole = torch.empty(self.tensors[name].size, dtype=self.tensors[name].properties.dtype)
        self.fill(Chunk.whole(name, whole))
        return whole


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, chunks: dict[str, Chunk]) -> None:
        super().__init__(flatten_state_dict=False)
        self._chunks = chunks

    def create_local_plan(self) -> SavePlan:
        items = [
            WriteItem(
                MetadataIndex(chunk.name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(
                    chunk.metadata, TensorProperties(chunk.values.dtype), torch.Size(chunk.shape)
                ),
            )
            for chunk in self._chunks.values()
        ]
        return SavePlan(items)

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self._chunks[write_item.index.fqn].values


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, destination: Tensor) -> None:
        super().__init__()
        self._destination = destination

    def resolve_tensor(self, read_item: ReadItem) -> Tensor:
        return self.transform_tensor(read_item, self._destination)


class _Writer(dcp.FileSystemWriter):
    def __init__(self, folder: Path) -> None:
        # No copying ahead: that uses CUDA, whose current device in a background thread is not this rank's.
        super().__init__(folder, per_thread_copy_ahead=0)
        self.written: list[str] = []

    def write_data(self, plan: SavePlan, planner: dcp.SavePlanner) -> Future:
        """Several files a rank, since torch keeps a host copy of each tensor until its file is closed."""
        results = []
        for number, items in enumerate(_by_file(plan.items)):
            place = replace(plan.storage_data, prefix=f"{plan.storage_data.prefix}{number}_")
            try:
                results += super().write_data(SavePlan(items, place), planner).wait()
            except RuntimeError as error:  # torch.save hides a full disk behind an error of its own
                raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
        self.written = sorted({result.storage_data.relative_path for result in results})
        done: Future = Future()
        done.set_result(results)
        return done

    def storage_meta(self) -> None:
        """torch would record the folder's path, which means nothing once it has moved."""


def _by_file(items: list[WriteItem]) -> Iterator[list[WriteItem]]:
    group: list[WriteItem] = []
    size = 0
    for item in items:
        assert item.tensor_data is not None
        group.append(item)
        size += item.tensor_data.chunk.sizes.numel() * item.tensor_data.properties.dtype.itemsize
        if size >= _FILE_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


class _IndexUnpickler(pickle.Unpickler):
    """torch pickles its index. Admit only the types that belong there, so that a checkpoint cannot run code."""

    _OTHERS = frozenset(
        {"torch.Size", "torch.serialization._get_layout", "torch.distributed.checkpoint.filesystem._StorageInfo"}
    )

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in self._OTHERS or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        if module == dcp.metadata.__name__ and getattr(vars(dcp.metadata).get(name), "__module__", None) == module:
            return super().find_class(module, name)
        raise Damaged(f"the checkpoint's {INDEX} refers to {module}.{name}, which tune never writes.")
