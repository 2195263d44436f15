"""The starting weights: rank 0 reads one tensor at a time and broadcasts it, and each rank keeps its chunk."""

import logging
import math
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tuner.checkpoint.read_ahead import read_ahead
from tuner.checkpoint.weight_reader import FLOAT_TYPES, SourceFiles
from tuner.core import ranks
from tuner.core.model_source import ModelSource
from tuner.core.params import ParamSpec
from tuner.core.randomness import key_of
from tuner.core.seam import Seam
from tuner.core.stage import Stages
from tuner.core.state_dict_adapter import StateDictAdapter, TensorGroup
from tuner.errors import UserError
from tuner.models.hf_config import changed_config, text_part

log = logging.getLogger("tuner")
_NEW_ROW_SPREAD = 0.01  # of the old rows' own: enough to tell new tokens apart, too little to move any logit far

RESUMED_MODEL: Seam[ModelSource | None] = Seam(None)
"""A model whose saved weights a checkpoint will replace before anything looks at them."""


class _Contents(NamedTuple):
    dtypes: dict[str, torch.dtype]  # in which each parameter will be sent
    form: StateDictAdapter
    buffers: dict[str, Tensor]


def read_weights(stages: Stages, source: ModelSource, seed: int) -> None:
    """Fill `stages.shards`. Every name and shape is checked first, from the files' headers."""
    mesh, checkpoint = stages.mesh, _Checkpoint(stages, source, seed)
    dtypes, stages.state_dict_adapter, buffers = ranks.on_rank_zero(checkpoint.check)
    shards = {shard.spec.name: shard for shard in stages.shards}
    needed = _needed_specs(stages, source)
    for name in shards.keys() - needed.keys():
        shards[name].view(shards[name].parameter).fill_(torch.nan)  # so that any use before the restore would show
    turns = [checkpoint.stored_tensors(spec) if ranks.rank() == 0 else [] for spec in needed.values()]
    with closing(read_ahead(turns)) as reading:
        for name, spec in needed.items():
            next(reading)
            if ranks.rank() == 0:
                whole = checkpoint.start_of(spec, mesh.device).to(mesh.device, dtypes[name]).contiguous()
            else:
                whole = torch.empty(spec.shape, dtype=dtypes[name], device=mesh.device)
            if mesh.world.size > 1:
                dist.broadcast(whole, src=0, group=mesh.world.group)
            if shard := shards.get(name):
                shard.view(shard.parameter).copy_(whole[shard.chunk])
            del whole
    for name, buffer in stages[0].named_buffers(remove_duplicate=False):
        if name in buffers:
            buffer.copy_(buffers[name])


def _needed_specs(stages: Stages, source: ModelSource) -> dict[str, ParamSpec]:
    """A resume needs only what its checkpoint lacks, unless the model tests itself on the starting weights."""
    if RESUMED_MODEL.current is not source or stages[0].checks_loaded_weights:
        return stages.specs
    return {name: spec for name, spec in stages.specs.items() if spec.is_buffer or not spec.saved}


class _Checkpoint:
    def __init__(self, stages: Stages, source: ModelSource, seed: int) -> None:
        self._stages, self._source, self._seed = stages, source, seed
        self._files = SourceFiles([])
        self._groups: dict[str, TensorGroup] = {}
        self._vocab_sizes = source.architecture.vocab_size, text_part(stages.config)["vocab_size"]

    def check(self) -> _Contents:
        stages, stage = self._stages, self._stages[0]
        self._files = SourceFiles.of(self._source, stages.compute_dtype)
        names = [name for spec in stages.specs.values() for name in (spec.name, *spec.tied_names)]
        stored, parameters = self._files.headers, dict.fromkeys([*names, *stages.exported_names])
        self._groups = stage.stored_groups(parameters, stored)
        buffers = {n: self._read_buffer(group.stored[0]) for n, group in self._groups.items() if n not in parameters}
        dtypes = {name: self._check_one(spec) for name, spec in stages.specs.items()}

        claimed = {source for name, group in self._groups.items() if name not in buffers for source in group.stored}
        # Old checkpoints store RoPE's frequencies, which follow from config.json.
        unused = [name for name in stored if name not in claimed and not name.endswith("rotary_emb.inv_freq")]
        groups = [self._groups[name] for name in stages.exported_names if name in self._groups]
        unusual = [group for group in groups if group.transposed or group.stored != group.parameters]
        in_fp32 = [name for name, spec in stages.specs.items() if spec.is_buffer or spec.always_fp32]
        return _Contents(dtypes, StateDictAdapter(unusual, self._kept(unused), in_fp32), buffers)

    def stored_tensors(self, spec: ParamSpec) -> list[tuple[Path, str]]:
        """The files and names of the tensors that `start_of` will read."""
        if spec.initializer is not None:
            return []
        name = self._stored_names(self._as_stored(spec.derived.source) if spec.derived else spec)[0]
        return [place for source in self._groups[name].stored for place in self._files.places(source)]

    def start_of(self, spec: ParamSpec, device: torch.device) -> Tensor:
        if spec.derived is None or spec.initializer is not None:
            return self.tensor(spec)
        return spec.derived.function(self.tensor(self._as_stored(spec.derived.source)).to(device))

    def tensor(self, spec: ParamSpec) -> Tensor:
        if spec.initializer is not None:
            return self._initialized(spec)
        stored = self._read(self._stored_names(spec)[0])
        if len(stored) == spec.shape[0]:
            return stored
        # Added tokens start at the mean of the others, so that the model's predictions start as they were.
        generator = torch.Generator().manual_seed(key_of(self._seed, spec.name))
        noise = torch.randn(spec.shape[0] - len(stored), *spec.shape[1:], generator=generator)
        spread = _NEW_ROW_SPREAD if stored.ndim > 1 else 0  # a head's bias is in no adapter, so is not random
        new_rows = stored.mean(0, dtype=torch.float32) + noise * spread * stored.std()
        return torch.cat([stored, new_rows.to(stored.dtype)])

    def _kept(self, unused: list[str]) -> list[str]:
        """Those of the tensors with no parameter that an export must hold all the same."""
        strays = self._stages[0].stray_tensors(unused, self._files.headers)
        kept = [name for name in unused if name not in strays]
        if strays and self._stages.config == changed_config(self._source.config, {}, self._vocab_sizes[1]):
            raise self._refuse(
                f"has {strays[0]}, for which its config.json has no place. Restore the model's own files"
            )
        if strays:
            log.info(
                "The recipe's model leaves out %d of the checkpoint's tensors, such as %s.", len(strays), strays[0]
            )
        if kept:
            log.info("%d of the checkpoint's tensors, such as %s, go into the export untrained.", len(kept), kept[0])
        return kept

    def _check_one(self, spec: ParamSpec) -> torch.dtype:
        if spec.initializer is not None:
            if not self._initialized(spec).isfinite().all():
                raise UserError(
                    f"The recipe's initializer leaves {spec.name} uninitialised.\n"
                    "It must fill its tensor in place, as torch.nn.init.zeros_ does."
                )
            return torch.float32
        if spec.derived is not None:
            self._check_one(self._as_stored(spec.derived.source))
            return self._stages.compute_dtype if spec.derived.source == spec.name else torch.float32
        names = self._stored_names(spec)
        if not names:
            missing = self._groups[spec.name].stored[0] if spec.name in self._groups else spec.name
            raise self._refuse(
                f"lacks {missing}, which would be left uninitialised.\n"
                "Restore the model's own files or, if the recipe added it, call tuner.initialize for it"
            )
        group = self._groups[names[0]]
        if absent := [source for source in group.stored if source not in self._files.headers]:
            raise self._refuse(f"lacks {absent[0]}, which is a part of {spec.name}.\nRestore the model's own files")
        headers = {source: self._files.headers[source] for source in group.stored}
        if len(headers) > 1 and sum(math.prod(header.shape) for header in headers.values()) != math.prod(spec.shape):
            raise self._refuse(
                f"has {len(headers)} tensors for {spec.name}, which do not make up the {list(spec.shape)} that "
                "config.json gives it.\nRestore the model's own files"
            )
        wanted = group.stored_shape(self._shapes(group))
        for source, (_, shape, dtype) in headers.items():
            grows = (*shape[:1], wanted[0]) == self._vocab_sizes and shape[1:] == wanted[1:] == spec.shape[1:]
            if shape != wanted and not grows:
                raise self._refuse(
                    f"has {source} of shape {list(shape)}, but config.json makes it {list(wanted)}.\n"
                    "Restore the model's own files"
                )
            if dtype not in FLOAT_TYPES:
                raise self._refuse(f"stores {source} as {dtype}. Use the unquantised model")
        if different := [name for name in names[1:] if not torch.equal(self._read(name), self._read(names[0]))]:
            raise self._refuse(
                f"has a {different[0]} that differs from {names[0]}, though its config.json ties them.\n"
                'To keep both, set "tie_word_embeddings": false in config.json'
            )
        return FLOAT_TYPES[dtype]

    def _initialized(self, spec: ParamSpec) -> Tensor:
        assert spec.initializer is not None
        tensor = torch.full(spec.shape, torch.nan)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(key_of(self._seed, spec.name))
            spec.initializer(tensor)
        return tensor

    def _stored_names(self, spec: ParamSpec) -> list[str]:
        """Those of a parameter's names under which the checkpoint has it."""
        names = [name for name in (spec.name, *spec.tied_names) if name in self._groups]
        return [name for name in names if any(each in self._files.headers for each in self._groups[name].stored)]

    def _shapes(self, group: TensorGroup) -> list[tuple[int, ...]]:
        return [self._as_stored(name).shape for name in group.parameters]

    def _as_stored(self, name: str) -> ParamSpec:
        """A parameter as it is before any quantising."""
        spec = self._stages.specs[self._stages.spec_name(name)]
        return replace(spec, shape=spec.derived.shape, derived=None) if spec.derived else spec

    def _read_buffer(self, stored: str) -> Tensor:
        if stored not in self._files.headers:
            raise self._refuse(f"lacks {stored}.\nRestore the model's own files")
        return self._files.read(stored)

    def _read(self, name: str) -> Tensor:
        group = self._groups[name]
        parts = group.from_stored([self._files.read(source) for source in group.stored], self._shapes(group))
        return parts[group.parameters.index(name)]

    def _refuse(self, problem: str) -> UserError:
        return UserError(f"The checkpoint of {self._source.name} {problem}.")
