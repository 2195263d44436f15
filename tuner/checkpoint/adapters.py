"""LoRA's part in checkpoints and exports. A checkpoint leaves the frozen weights out; an export merges into them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from tuner.checkpoint.gather import gather_tensors
from tuner.checkpoint.weight_reader import FLOAT_TYPES, SourceFiles
from tuner.core.adaptation import Adaptation
from tuner.core.model_source import ModelSource
from tuner.core.stage import Stage, Stages
from tuner.core.state_dict_adapter import StateDictAdapter
from tuner.data.tokenizer import FILE_PATTERNS
from tuner.errors import RunError
from tuner.transforms.lora_merge import as_held, merged
from tuner.transforms.peft_files import peft_files

ADAPTER = "adapter"  # the subfolder of an export
# What an adapter's folder has in common with the model's.
_SHARED = (
    *FILE_PATTERNS,
    "additional_chat_templates/*",
    "generation_config.json",
    "*processor_config.json",
    "tune.json",
)
_Tensors = Iterator[tuple[str, Tensor]]


@dataclass(frozen=True)
class Adapters:
    """A model's adapters, whole and on the host. Without LoRA there are none, and they change nothing."""

    adaptation: Adaptation | None
    tensors: Mapping[str, Tensor]

    def merged_into(self, held: Iterable[tuple[str, Tensor]]) -> Iterable[tuple[str, Tensor]]:
        return merged(held, self.tensors, self.adaptation) if self.adaptation else held

    def others(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self.tensors]

    def beside(self, model_files: Mapping[str, bytes]) -> Mapping[str, bytes]:
        """Those files and the adapter's folder. That has the tokenizer too, which tells peft of a grown vocabulary."""
        if not (self.adaptation and self.adaptation.stands_alone):
            return model_files
        if broken := [name for name, tensor in self.tensors.items() if not tensor.isfinite().all()]:
            raise RunError(f"nothing was exported: {broken[0]} is not finite.")
        files = {name: content for name, content in model_files.items() if any(fnmatchcase(name, p) for p in _SHARED)}
        files |= peft_files(self.adaptation, self.tensors)
        return {**model_files, **{f"{ADAPTER}/{name}": content for name, content in files.items()}}


def source_tables(model: Stage, names: list[str]) -> Iterator[Tensor]:
    """The source's embedding and head, ahead of loading, which is what refuses a missing or misshapen one. Rank 0."""
    source = model.provenance.source
    files = SourceFiles.of(source)
    for group in model.stored_groups(names, files.headers).values():
        header = files.headers.get(group.stored[0])
        if header and header.shape[:1] == (source.architecture.vocab_size,) and header.dtype in FLOAT_TYPES:
            yield files.read(group.stored[0])


def gather_apart(stages: Stages) -> tuple[Adapters, _Tensors]:
    """The adapters, and then the other tensors as `gather_tensors` gives them, if the export needs any. Collective."""
    adaptation = stages[0].provenance.adaptation
    if adaptation is None:
        return Adapters(None, {}), gather_tensors(stages)
    inside = {shard.parameter for shard in stages.shards if adaptation.owns(shard.spec.name)}
    adapters = Adapters(adaptation, dict(gather_tensors(stages, lambda p: p if p in inside else None)))
    return adapters, gather_tensors(stages, lambda p: p if adaptation.merges and p not in inside else None)


def describe_adapters(stages: Stages) -> dict[str, Any]:
    """For a checkpoint's manifest: how to merge, and which tensors to take from the source."""
    adaptation = stages[0].provenance.adaptation
    if adaptation is None:
        return {}
    frozen = {
        name: {"shape": (spec.derived or spec).shape, "tied_names": spec.tied_names}
        for name, spec in stages.specs.items()
        if not spec.saved
    }
    dtype = str(stages.compute_dtype).removeprefix("torch.")
    return {"lora": {"adaptation": asdict(adaptation), "frozen": frozen, "frozen_dtype": dtype}}


def read_apart(
    lora: Mapping[str, Any] | None, saved: _Tensors, form: StateDictAdapter, source: ModelSource | None
) -> tuple[Adapters, _Tensors]:
    """As `gather_apart`, from a checkpoint's tensors and the model that its run started from."""
    if lora is None:
        return Adapters(None, {}), saved
    assert source is not None
    adaptation = Adaptation(**lora["adaptation"]).in_whole_model(source.architecture.module_prefixes)
    trained = dict(saved)
    adapters = {name: trained.pop(name) for name in list(trained) if adaptation.owns(name)}
    frozen, frozen_dtype = lora["frozen"], getattr(torch, lora["frozen_dtype"])
    files = SourceFiles.of(source, frozen_dtype)
    shapes = {name: each["shape"] for name, each in frozen.items()} | {n: t.shape for n, t in trained.items()}

    def read(name: str) -> Tensor:
        groups = {alias: form.group_of(alias) for alias in (name, *frozen[name]["tied_names"])}
        alias, group = next(item for item in groups.items() if item[1].stored[0] in files.headers)
        part_shapes = [shapes.get(part, shapes[name]) for part in group.parameters]
        parts = group.from_stored([files.read(stored) for stored in group.stored], part_shapes)
        tensor = parts[group.parameters.index(alias)]
        grown = tensor.new_zeros(shapes[name][0] - len(tensor), *tensor.shape[1:])  # the adapter has these rows
        if tensor.ndim == 1:  # but not a head's bias, which grew by its mean
            grown.copy_(tensor.mean(0, dtype=torch.float32))
        dtype = torch.float32 if name in form.in_fp32 else frozen_dtype
        return as_held(name, torch.cat([tensor, grown]), adaptation, dtype)

    def others() -> _Tensors:
        yield from ((name, read(name)) for name in frozen)
        yield from trained.items()

    return Adapters(adaptation, adapters), others()
