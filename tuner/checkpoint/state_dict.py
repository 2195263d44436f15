"""Weights and optimizer state as chunks under parameter names, in true shapes, so that any layout can read them."""

import inspect
import logging
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from tuner.checkpoint.checkpoint_format import Checkpoint
from tuner.checkpoint.dcp_chunks import Chunk, ChunkReader
from tuner.core.params import BlockState, Shard, local
from tuner.core.stage import Stages
from tuner.errors import UserError

log = logging.getLogger("tuner")
WEIGHTS = "model/"
_OF_GROUP = "param_group/"  # before the key of a running value that the optimizer keeps in the parameter's group

Entry = dict[str, Any]  # describes one item of one parameter's state; "kind" says how it is stored


@dataclass
class Snapshot:
    """What this rank writes. The chunks are views of the live tensors."""

    chunks: list[Chunk] = field(default_factory=list)
    entries: dict[str, dict[str, Entry]] = field(default_factory=dict)  # by parameter, then by the optimizer's key


def take_snapshot(stages: Stages, optimizer: Optimizer | None = None) -> Snapshot:
    snapshot = Snapshot()
    running = _running_values(optimizer) if optimizer else {}
    for shard in stages.shards:
        if shard.owner and shard.spec.saved:
            snapshot.chunks.append(_part(WEIGHTS + shard.spec.name, shard, shard.parameter))
        state = optimizer.state.get(shard.parameter, {}) if optimizer else {}
        for key, value in (state | running.get(shard.parameter, {})).items():
            entry = _describe(shard, key, value)
            snapshot.entries.setdefault(shard.spec.name, {})[key] = entry
            if entry["kind"] == "like_parameter" and shard.owner:
                snapshot.chunks.append(_part(_state_name(shard, key), shard, value))
            elif entry["kind"] == "coarse" and shard.owner:
                snapshot.chunks.append(_block_state_part(_state_name(shard, key), shard, value))
            elif entry["kind"] == "whole" and shard.owner:
                snapshot.chunks.append(Chunk.whole(_state_name(shard, key), local(value.detach())))
    return snapshot


def restore_weights(checkpoint: Checkpoint, stages: Stages) -> None:
    saved = {name: tuple(shape) for name, shape in checkpoint.manifest["parameters"].items()}
    ours = {name: tuple(spec.shape) for name, spec in stages.specs.items() if spec.saved}
    # A run that began through transformers saved no buffers, and changed none.
    ours = {name: shape for name, shape in ours.items() if name in saved or not stages.specs[name].is_buffer}
    for name in [*ours, *saved]:
        if saved.get(name) != ours.get(name):
            there, here = (str(list(table[name])) if name in table else "absent" for table in (saved, ours))
            raise UserError(
                f"{checkpoint.folder} is a checkpoint of another model: {name} is {there} there, and {here} here.\n"
                "Use the model and recipe that it was trained with, or start afresh in a new output_dir."
            )
    reader = ChunkReader(checkpoint.folder)
    for shard in stages.shards:
        if shard.spec.name in ours:
            reader.fill(_part(WEIGHTS + shard.spec.name, shard, shard.parameter))


def restore_optimizer(checkpoint: Checkpoint, stages: Stages, optimizer: Optimizer) -> None:
    """Only the state is restored; the hyperparameters stay those of the config."""
    saved = checkpoint.manifest["optimizer"]
    if saved["class"] != optimizer_class(optimizer):
        log.warning(
            f"The checkpoint holds the state of {saved['class']}, so {optimizer_class(optimizer)} starts afresh."
        )
        return
    reader = ChunkReader(checkpoint.folder)
    groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    for shard in stages.shards:
        if shard.parameter in groups:
            for key, entry in saved["state"].get(shard.spec.name, {}).items():
                if entry["kind"] == "whole" and not _is_whole(shard):
                    raise UserError(
                        f"{checkpoint.folder} was saved under {saved['layout']}, and the optimizer's `{key}` cannot be "
                        "divided among ranks.\nResume on a layout without FSDP, CP or TP."
                    )
                group = groups[shard.parameter]
                holder = group if key.startswith(_OF_GROUP) else optimizer.state[shard.parameter]
                holder[key.removeprefix(_OF_GROUP)] = _rebuild(reader, shard, key, entry, group)


def optimizer_class(optimizer: Optimizer) -> str:
    """Optimizers of one such name keep the same state."""
    name = getattr(optimizer, "state_name", type(optimizer).__name__)
    return f"{name} with amsgrad" if optimizer.defaults.get("amsgrad") else name


def _running_values(optimizer: Optimizer) -> dict[Tensor, dict[str, Any]]:
    """By parameter, the numbers in its group that are no argument of the optimizer, such as Prodigy's step size."""
    kind = type(optimizer)
    if kind.__module__.startswith(("torch.", "tuner.")):  # these keep all their state by parameter
        return {}
    arguments = {name for base in kind.__mro__[:-1] for name in inspect.signature(base).parameters}
    found: dict[Tensor, dict[str, Any]] = {}
    for group in optimizer.param_groups:
        values = {
            _OF_GROUP + key: value
            for key, value in group.items()
            if key not in {*arguments, "lr", "weight_decay"}
            and (isinstance(value, int | float) or (isinstance(value, Tensor) and value.ndim == 0))
        }
        found |= dict.fromkeys(group["params"], values)
    return found


def _part(name: str, shard: Shard, tensor: Tensor) -> Chunk:
    return Chunk(name, shard.spec.shape, shard.offsets, shard.view(tensor))


def _block_state_part(name: str, shard: Shard, state: BlockState) -> Chunk:
    (*rows, columns), (*first_row, first_column) = shard.spec.shape, shard.offsets
    return Chunk(name, (*rows, columns // state.per), (*first_row, first_column // state.per), state.values)


def _state_name(shard: Shard, key: str) -> str:
    return f"optimizer/{shard.spec.name}/{key}"


def _is_whole(shard: Shard) -> bool:
    return tuple(shard.sizes) == tuple(shard.spec.shape) == tuple(local(shard.parameter).shape)


def _describe(shard: Shard, key: str, value: Any) -> Entry:
    if value is None or isinstance(value, bool | int | float | str):
        return {"kind": "value", "value": value}
    if isinstance(value, BlockState):
        return {"kind": "coarse", "dtype": str(value.values.dtype).removeprefix("torch."), "per": value.per}
    if isinstance(value, Tensor) and type(local(value.detach())) is Tensor:
        dtype = str(value.dtype).removeprefix("torch.")
        placements = getattr(value, "placements", ())
        if value.ndim == 0 and not placements:
            return {"kind": "scalar", "dtype": dtype, "value": value.item()}
        placed_alike = placements == getattr(shard.parameter, "placements", ())
        if placed_alike and value.shape == shard.parameter.shape:
            return {"kind": "like_parameter", "dtype": dtype}
        if _is_whole(shard) and local(value).shape == value.shape:  # such as Adafactor's factors
            return {"kind": "whole", "dtype": dtype}
    kind = type(local(value) if isinstance(value, Tensor) else value).__name__
    raise UserError(
        f"the optimizer keeps `{key}` of {shard.spec.name} as a {kind}, in a form that a checkpoint cannot hold, so "
        "this run could not be resumed.\nChoose another optimizer._component_, or turn saving off: "
        "save_every_n_steps=null save_every_n_minutes=null save_at_end=false."
    )


def _rebuild(reader: ChunkReader, shard: Shard, key: str, entry: Entry, group: dict[str, Any]) -> Any:
    if entry["kind"] == "value":
        return entry["value"]
    parameter, dtype = shard.parameter, getattr(torch, entry["dtype"])
    device = local(parameter).device
    if entry["kind"] == "scalar":
        on_host = key == "step" and not (group.get("fused") or group.get("capturable"))  # as torch's optimizers do
        return torch.tensor(entry["value"], dtype=dtype, device="cpu" if on_host else device)
    if entry["kind"] == "like_parameter":
        # State that had the weight's type keeps doing so, where the run goes on in another precision.
        follows_weight = dtype == reader.tensors[WEIGHTS + shard.spec.name].properties.dtype
        value = torch.zeros_like(parameter, dtype=parameter.dtype if follows_weight else dtype)
        reader.fill(_part(_state_name(shard, key), shard, value))
        return value
    if entry["kind"] == "coarse":
        block_state = BlockState.zeros(shard, entry["per"], dtype)
        reader.fill(_block_state_part(_state_name(shard, key), shard, block_state))
        return block_state
    value = reader.read(_state_name(shard, key)).to(device)
    if isinstance(parameter, DTensor):
        return DTensor.from_local(value, parameter.device_mesh, [Replicate()] * parameter.device_mesh.ndim)
    return value
