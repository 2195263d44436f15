"""A Hugging Face folder whose linear layers are torchao's integer tensors, written a file at a time."""

import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from tuner.config.schema.transforms import QatConfig
from tuner.core.atomic_files import json_bytes
from tuner.core.libraries import quiet_torchao
from tuner.models.model_folder import INDEX, WEIGHTS
from tuner.transforms.qat import group_of, torchao_config

with quiet_torchao():
    from torchao.core.config import config_to_dict
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from torchao.quantization import quantize_

_Shard = tuple[dict[str, Tensor], dict[str, str]]  # tensors and metadata


def quantization_config(qat: QatConfig) -> dict[str, Any]:
    """For config.json. Each tensor records its own group size."""
    return {"quant_method": "torchao", "quant_type": {"default": config_to_dict(torchao_config(qat, qat.group_size))}}


@torch.no_grad()
def quantized(weight: Tensor, qat: QatConfig) -> Tensor:
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    quantize_(linear, torchao_config(qat, group_of(qat, weight.shape[1])))
    return linear.weight.detach()


def write_quantized_files(
    folder: Path, tensors: Iterable[tuple[str, Tensor]], names: Collection[str], shard_bytes: float
) -> None:
    """`names` are those of all the tensors, which transformers expects every file to list."""
    held, total = [], 0
    for number, (shard, metadata) in enumerate(_shards(tensors, shard_bytes)):
        save_file(shard, folder / str(number), {**metadata, "tensor_names": json.dumps(list(names))})
        # safetensors leaves a file that only its owner can read; the folder's mode follows the umask.
        (folder / str(number)).chmod(folder.stat().st_mode & 0o666)
        held.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
    places: dict[str, str] = {}
    for number, keys in enumerate(held):
        name = f"model-{number + 1:05}-of-{len(held):05}.safetensors" if len(held) > 1 else WEIGHTS
        (folder / str(number)).rename(folder / name)
        places |= dict.fromkeys(keys, name)
    if len(held) > 1:
        (folder / INDEX).write_bytes(json_bytes({"metadata": {"total_size": total}, "weight_map": places}))


def _shards(tensors: Iterable[tuple[str, Tensor]], shard_bytes: float) -> Iterator[_Shard]:
    shard: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    for name, tensor in tensors:
        parts, described = flatten_tensor_state_dict({name: tensor})
        if shard and sum(each.nbytes for each in (*shard.values(), *parts.values())) > shard_bytes:
            yield shard, metadata
            shard, metadata = {}, {}
        shard |= parts
        metadata |= described
    yield shard, metadata
