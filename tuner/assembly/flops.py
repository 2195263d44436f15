"""The arithmetic that a step needs, and the share of the devices' peak that this comes to."""

import math
import re
from collections import Counter
from itertools import cycle

import torch
from torch import nn

from tuner.config.schema import Config
from tuner.core.layer_spec import LayerSpec
from tuner.core.mesh import Mesh
from tuner.core.ops.linear import Projection
from tuner.core.ops.output_layer import OutputLayer
from tuner.core.ops.stacked_experts import StackedExperts
from tuner.core.stage import FlopCount, Stage

# Dense bf16 TFLOP/s with fp32 sums, from the makers' data sheets. The first match counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H[12]00 NVL": 835,
    "G?H[12]00": 989,
    "A[18]00": 312,
    "GB200": 2500,
    "B200": 2250,
    "L40S": 362,
    "L4": 121,
    "A10": 125,
    "RTX 4090$": 165,
    "RTX 3090$": 71,
    "MI3(00|25)X": 1307,
}


def count_flops(model: Stage) -> FlopCount:
    """Of the whole model, as the recipe has changed it."""
    per_token, per_pair = 0.0, Counter[int | None]()
    for block, spec in zip(model.blocks(), cycle(model.architecture.layers)):  # a recipe may have added blocks
        per_token += _weight_flops(block, spec)
        per_pair.update(spec.mixer.flops_per_pair)
    heads = [module for module in model.modules() if isinstance(module, OutputLayer)]
    per_target = sum(head.in_features * head.out_features * _per_weight(head.weight) for head in heads)
    return FlopCount(per_token=round(per_token), per_target=per_target, per_pair=dict(per_pair))


def _weight_flops(block: nn.Module, spec: LayerSpec) -> float:
    """For one token. It counts the block's own weights, since a recipe or LoRA may have frozen some and added more."""
    flops = 0.0
    for module in block.modules():
        if isinstance(module, Projection):  # whose weight may be packed
            flops += module.in_features * module.out_features * _per_weight(module.weight)
            continue
        if isinstance(module, StackedExperts):  # likewise
            for stack, features in module.features.items():
                shape = module.num_experts, *features
                flops += math.prod(shape) * _per_weight(getattr(module, stack)) * spec.feed_forward.active_share(shape)
            continue
        for weight in (each for each in module.parameters(recurse=False) if each.ndim > 1):
            flops += weight.numel() * _per_weight(weight) * spec.feed_forward.active_share(weight.shape)
    return flops


def _per_weight(weight: nn.Parameter) -> int:
    """A multiplication and an addition, for the output, the input's gradient, and its own if it trains."""
    return 6 if weight.requires_grad else 4


def peak_flops(cfg: Config, mesh: Mesh) -> float | None:
    """Of one rank's device, in a second."""
    if cfg.peak_tflops:
        return cfg.peak_tflops * 1e12
    if mesh.device.type == "cuda" and mesh.compute_dtype == torch.bfloat16:
        return known_peak(torch.cuda.get_device_name(mesh.device))
    return None


def known_peak(device_name: str) -> float | None:
    if "MIG" in device_name:  # a slice, under the whole GPU's name
        return None
    return next((peak * 1e12 for name, peak in _PEAKS.items() if re.search(rf"\b({name})\b", device_name)), None)
