"""A Hugging Face folder whose linear layers are torchao's integer tensors, written a tensor at a time."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tuner.checkpoint.weight_writer import Flattened, write_weight_files
from tuner.config.schema.transforms import QatConfig
from tuner.core.libraries import quiet_torchao, unstable_api
from tuner.transforms.qat import group_of, torchao_config

with quiet_torchao(), unstable_api("Writing a quantised model", "torchao", "use the unquantised export"):
    from torchao.core.config import config_to_dict
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from torchao.quantization import quantize_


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
    listed = {"tensor_names": json.dumps(list(names))}

    def flatten(name: str, tensor: Tensor) -> Flattened:
        parts, description = flatten_tensor_state_dict({name: tensor})
        return parts, description | listed

    write_weight_files(folder, tensors, names, shard_bytes, flatten)
