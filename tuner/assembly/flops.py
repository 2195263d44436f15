"""The arithmetic that a step needs, and the share of the devices' peak that this comes to."""

import re
from collections import Counter

import torch
from torch import nn

from tuner.config.schema import Config
from tuner.core.mesh import Mesh
from tuner.core.ops.linear import Projection
from tuner.core.ops.output_layer import OutputLayer
from tuner.core.stage import FlopCount, Stage
from tuner.models.decoder import Decoder
from tuner.models.families import architecture_of
from tuner.models.hf_config import text_part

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


def work_of(model: Stage) -> FlopCount:
    """Of the whole model, as the recipe has changed it."""
    a, blocks = model.provenance.source.architecture, model.blocks()
    if isinstance(model, Decoder):
        a = architecture_of(model.provenance.config, model.provenance.source.name)
    config = text_part(model.provenance.config)
    experts = config.get("num_experts") or config.get("num_local_experts")
    in_use = (config.get("num_experts_per_tok") or config.get("top_k_experts") or 1) / (experts or 1)
    per_token = 0.0
    for module in (module for block in blocks for module in block.modules()):
        if isinstance(module, Projection):  # whose weight may be packed
            per_token += module.in_features * module.out_features * _per_weight(module.weight)
            continue
        for weight in (each for each in module.parameters(recurse=False) if each.ndim > 1):
            per_token += weight.numel() * _per_weight(weight) * (in_use if weight.shape[:-2] == (experts,) else 1)
    heads = [module for module in model.modules() if isinstance(module, OutputLayer)]
    windows = Counter(a.window(layer % a.layers) for layer in range(len(blocks)))
    return FlopCount(
        per_token=round(per_token),
        per_target=sum(head.in_features * head.out_features * _per_weight(head.weight) for head in heads),
        per_pair={window: layers * 12 * a.heads * a.head_dim for window, layers in windows.items()},
    )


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
