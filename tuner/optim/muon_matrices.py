"""Which parameters Muon trains, and which matrices they make: those of the checkpoint, with each expert's apart."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from tuner.core.ops.linear import Adapter
from tuner.core.params import Shard
from tuner.core.stage import Stages
from tuner.core.state_dict_adapter import TensorGroup


def block_matrices(stages: Stages) -> set[Tensor]:
    """This rank's weights of projections, routers and experts, and the factors of their adapters."""
    found: set[Tensor] = set()
    for module in (module for stage in stages for block in stage.blocks() for module in block.modules()):
        if isinstance(module, Adapter):
            found.update(parameter for parameter in module.parameters() if parameter.ndim > 1)
        elif not isinstance(module, nn.Embedding | nn.LayerNorm | nn.Conv1d | nn.Conv2d):
            found.update(p for key, p in module.named_parameters(recurse=False) if _is_matrix(key, p))
    return found


def _is_matrix(key: str, parameter: Tensor) -> bool:
    """The experts' biases have two dimensions too, and a depthwise convolution's filters have three."""
    return key == "weight" if parameter.ndim == 2 else parameter.ndim == 3 and parameter.shape[1] > 1


@dataclass(frozen=True)
class StoredMatrices:
    """One matrix, or a stack of experts', whose rows are those of `shards` in turn."""

    shards: Sequence[Shard]  # several where the files fuse projections that the model keeps apart
    pieces: int  # equal runs of an expert's rows, where the files keep apart what the model fuses
    transposed: bool  # in the files

    @property
    def held(self) -> int:
        """Of how many of them this rank has a part, even an empty one."""
        sizes = self.shards[0].sizes
        return sizes[0] if len(sizes) == 3 else 1

    @property
    def shape(self) -> tuple[int, int]:
        """Of each matrix that is orthogonalised, as the files have it."""
        rows = sum(shard.spec.shape[-2] for shard in self.shards) // self.pieces
        columns = self.shards[0].spec.shape[-1]
        return (columns, rows) if self.transposed else (rows, columns)


def stored_matrices(stages: Stages, parameters: Container[Tensor]) -> Iterator[StoredMatrices]:
    """The matrices that those parameters make, in the model's order."""
    shards = {shard.spec.name: shard for shard in stages.shards if shard.parameter in parameters}
    groups = {name: group for group in stages.state_dict_adapter.groups for name in group.parameters}
    for name, shard in shards.items():
        group = groups.get(name) or TensorGroup([name], [name])
        members = [shards[each] for each in group.parameters if each in shards]
        if members[0] is shard:
            pieces = max(1, len(group.stored) // shard.spec.shape[0])
            yield StoredMatrices(members, pieces, group.transposed)
