"""A Hugging Face folder, from a live model or from a checkpoint. One whole tensor is in memory at a time."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tuner.checkpoint.adapters import ADAPTER, describe_adapters, gather_apart, read_apart
from tuner.checkpoint.checkpoint_format import Checkpoint
from tuner.checkpoint.dcp_chunks import ChunkReader
from tuner.checkpoint.folds import apply_folds, find_folds, name_folds
from tuner.checkpoint.model_files import for_other_tools, labelled
from tuner.checkpoint.state_dict import WEIGHTS
from tuner.checkpoint.weight_reader import find_origin, origin_of, processor_files, untrained_tensors
from tuner.checkpoint.weight_writer import write_weight_files
from tuner.core import atomic_files, ranks
from tuner.core.model_source import ModelSource
from tuner.core.stage import Stages
from tuner.core.state_dict_adapter import StateDictAdapter
from tuner.errors import RunError, UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MODEL_FILES = "model"  # the subfolder of a checkpoint
_MERGED = "merged"  # the subfolder of an export that has its adapter on top


@dataclass(frozen=True, kw_only=True)
class Export:
    """Everything about an export but its weights."""

    files: Mapping[str, bytes]
    names: Collection[str]
    dtype: str
    shard_gib: float
    # The merged model then goes into a subfolder: in one folder, transformers would add the adapter a second time.
    adapter_on_top: bool = False

    def describe(self, stages: Stages) -> dict[str, Any]:
        """The part of a manifest that lets a checkpoint be exported alone."""
        return {
            "parameters": {name: list(spec.shape) for name, spec in stages.specs.items() if spec.saved},
            "export": {
                "names": list(self.names),
                "dtype": self.dtype,
                "shard_gib": self.shard_gib,
                "folds": name_folds(stages.folds),
                "form": stages.state_dict_adapter.to_json(),
                "origin": origin_of(stages.source),
                **describe_adapters(stages),
            },
        }


def export_model(stages: Stages, folder: Path, export: Export, make_room: Callable[[], None]) -> None:
    """Collective. Rank 0 writes, and calls `make_room` just before the whole folder takes its name."""
    adapters, tensors = gather_apart(stages)

    def write() -> None:
        try:
            if ranks.rank() == 0:
                folded = apply_folds(adapters.merged_into(tensors), adapters.others(stages.specs), stages.folds)
                merges = adapters.adaptation is None or adapters.adaptation.merges
                whole = replace(export, files=adapters.beside(export.files), names=export.names if merges else [])
                _write_folder(folder, folded, whole, stages.state_dict_adapter, stages.source, make_room)
        finally:
            deque(tensors, maxlen=0)  # even after a failure: the other ranks are still sending

    ranks.on_every_rank(write)


def export_checkpoint(
    checkpoint: Checkpoint,
    folder: Path,
    dtype: str | None,
    recipe: ModuleType | None,
    model: str | None = None,
    edit_files: Callable[[dict[str, bytes]], dict[str, bytes]] = dict,
) -> None:
    """On one process. `recipe` defines the checkpoint's folds, if it has any. `model` is where its source is now."""
    saved, parameters = checkpoint.manifest["export"], checkpoint.manifest["parameters"]
    folds = find_folds(saved["folds"], recipe)
    export = Export(
        files=edit_files(checkpoint.read_files(MODEL_FILES)),
        names=saved["names"],
        dtype=dtype or saved["dtype"],
        shard_gib=saved["shard_gib"],
    )
    reader = ChunkReader(checkpoint.folder)
    tensors = ((name, reader.read(WEIGHTS + name)) for name in parameters)
    form = StateDictAdapter.from_json(saved["form"])
    lora, source = saved.get("lora"), None
    if form.kept or lora:
        origin = {"path": model} if model else saved["origin"]
        source = find_origin(origin, checkpoint.manifest.get("identity", {}).get("weights"))
    elif model:
        raise UserError(f"{checkpoint.folder} holds the whole model, so --model has no use. Leave it out.")
    adapters, others = read_apart(lora, tensors, form, source)
    names = adapters.others([*parameters, *(lora["frozen"] if lora else ())])
    folded = apply_folds(adapters.merged_into(others), names, folds)
    _write_folder(folder, folded, replace(export, files=adapters.beside(export.files)), form, source, lambda: None)


def _write_folder(
    folder: Path,
    tensors: Iterable[tuple[str, Tensor]],
    export: Export,
    form: StateDictAdapter,
    source: ModelSource | None,
    make_room: Callable[[], None],
) -> None:
    stored, others = form.to_stored(_checked(tensors, export, form.in_fp32)), export.files
    if source and form.kept:
        stored = chain(stored, untrained_tensors(source, form.kept, DTYPES[export.dtype]))
        others = {**processor_files(source), **others}
    others = for_other_tools(labelled(others, str(DTYPES[export.dtype]).removeprefix("torch.")))
    with atomic_files.writing(folder), atomic_files.assembling(folder) as partial:
        model = partial
        if export.adapter_on_top:
            inside, model = [name for name in others if name.startswith(f"{ADAPTER}/")], partial / _MERGED
            atomic_files.write_files(partial, {name.removeprefix(f"{ADAPTER}/"): others.pop(name) for name in inside})
        if export.names or not export.adapter_on_top:
            atomic_files.write_files(model, others)
        if export.names:  # none, where only an adapter is exported
            write_weight_files(model, stored, form.stored_names(export.names), export.shard_gib * 2**30)
        make_room()
        atomic_files.publish(partial, folder)


def _checked(
    tensors: Iterable[tuple[str, Tensor]], export: Export, in_fp32: Collection[str]
) -> Iterator[tuple[str, Tensor]]:
    missing = set(export.names)
    for name, tensor in tensors:
        if name not in missing:
            raise RunError(f"{name} has no place in a Hugging Face folder of this model. Fold it into another weight.")
        missing.remove(name)
        cast = tensor.detach().to(torch.float32 if name in in_fp32 else DTYPES[export.dtype])
        if not _finite(cast):
            cause = f"overflows {export.dtype}. Export it as bf16 or fp32" if _finite(tensor) else "is not finite"
            raise RunError(f"nothing was exported: {name} {cause}.")
        yield name, cast
    if missing:
        raise RunError(f"the export would lack {min(missing)}. The fold of its module must return it.")


def _finite(tensor: Tensor) -> bool:
    return not tensor.numel() or bool(torch.stack(tensor.aminmax()).isfinite().all())
