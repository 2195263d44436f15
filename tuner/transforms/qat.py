"""Quantisation-aware training: products use rounded values, and gradients pass the rounding as if it were not there.

The rounding is torchao's, under the settings that `torchao_config` also gives the `quantize` recipe.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tuner.config.schema.transforms import QatConfig
from tuner.core.libraries import quiet_torchao, unstable_api
from tuner.core.mesh import Axis
from tuner.core.model_inputs import ModelInputs
from tuner.core.ops.collectives import all_gather
from tuner.core.ops.kernels import Kernel
from tuner.core.ops.linear import Projection, WeightFormat
from tuner.core.params import local
from tuner.transforms.lora import Lora

with quiet_torchao(), unstable_api("qat", "torchao", "remove the qat section"):
    from torchao import quantization as ao

# torchao's default puts each group's largest weight exactly between two levels, so that its last bit decides which it
# gets. Layouts differ in that bit. This mapping puts it on a level.
_WEIGHT_MAPPING = ao.MappingType.SYMMETRIC_NO_CLIPPING_ERR


def group_of(qat: QatConfig, in_features: int) -> int:
    return math.gcd(qat.group_size, in_features)


def torchao_config(qat: QatConfig, group: int) -> Any:
    dtype, groups = getattr(torch, f"int{qat.weight_bits}"), ao.PerGroup(group)
    if qat.int8_activations:
        return ao.Int8DynamicActivationIntxWeightConfig(
            weight_dtype=dtype, weight_granularity=groups, weight_mapping_type=_WEIGHT_MAPPING
        )
    return ao.IntxWeightOnlyConfig(weight_dtype=dtype, granularity=groups, mapping_type=_WEIGHT_MAPPING)


class RoundedLora(Lora):
    """The export is merged before it is quantised, so this adapter is too: by FakeQuantized, inside its product."""

    def forward(self, x: Tensor, y: Tensor, projection: Projection, inputs: ModelInputs) -> Tensor:
        return y


class FakeQuantized(WeightFormat):
    def __init__(self, qat: QatConfig) -> None:
        self.qat = qat
        self.round = Kernel(_rounded, varying=2)

    def product(self, x: Tensor, projection: Projection) -> Tensor:
        adapter = projection.adapter
        factors = (adapter.scale, *adapter.factors) if isinstance(adapter, RoundedLora) else (0.0, None, None)
        return _Product.apply(x, local(projection.weight), *factors, self, projection)

    def rounded_input(self, x: Tensor, projection: Projection) -> Tensor:
        if not self.qat.int8_activations:
            return x
        return self.round(x, _extremes(x, projection.in_features, projection), 8, ao.MappingType.ASYMMETRIC)

    def rounded_weight(self, weight: Tensor, projection: Projection) -> Tensor:
        extremes = _extremes(weight, group_of(self.qat, projection.in_features), projection)
        return self.round(weight, extremes, self.qat.weight_bits, _WEIGHT_MAPPING)


def _extremes(x: Tensor, group: int, projection: Projection) -> Tensor:
    """For each run of a row, the least and greatest value of its group: [rows, runs, 2]. TP may cut a group in runs."""
    split = projection.tp if projection.style == "rowwise" else Axis()
    run = math.gcd(group, x.shape[1])
    least, greatest = x.unflatten(1, (-1, run)).aminmax(dim=2)
    if run == group:
        return torch.stack([least, greatest], dim=2)
    runs, per_group = least.shape[1], group // run
    whole = all_gather(torch.stack([-least.T, greatest.T], dim=2), split)
    whole = torch.nn.functional.pad(whole, (0, 0, 0, 0, 0, -len(whole) % per_group))
    whole = whole.unflatten(0, (-1, per_group)).amax(1).repeat_interleave(per_group, dim=0)
    own = whole[split.rank * runs : (split.rank + 1) * runs]
    return torch.stack([-own[..., 0].T, own[..., 1].T], dim=2)


def _rounded(x: Tensor, extremes: Tensor, bits: int, mapping: Any) -> Tensor:
    limits, runs = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1), (1, x.shape[1] // extremes.shape[1])
    scale, zero = ao.choose_qparams_affine(
        extremes.flatten(1), mapping, (1, 2), torch.int8, *limits, zero_point_dtype=torch.int8
    )
    codes = ao.quantize_affine(x.contiguous(), runs, scale, zero, torch.int8, *limits)
    return ao.dequantize_affine(codes, runs, scale, zero, torch.int8, *limits, output_dtype=x.dtype)


class _Product(torch.autograd.Function):
    """Rounds the weight again in the backward pass: a kept copy would undo FSDP's sharding."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        scale: float,
        a: Tensor | None,
        b: Tensor | None,
        rounding: FakeQuantized,
        projection: Projection,
    ) -> Tensor:
        def rounded_weight() -> Tensor:
            merged = weight if a is None or b is None else torch.addmm(weight, b, a, alpha=scale)
            return rounding.rounded_weight(merged.detach(), projection)

        x = rounding.rounded_input(x.detach(), projection)
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:]) else None)
        ctx.rounded_weight, ctx.factors = rounded_weight, (scale, a, b)
        return x @ rounded_weight().T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x,), (scale, a, b), (of_x, of_weight, _, of_a, of_b, *_) = ctx.saved_tensors, ctx.factors, ctx.needs_input_grad
        return (
            grad @ ctx.rounded_weight() if of_x else None,
            grad.T @ x if of_weight else None,
            None,
            (grad @ b).mul_(scale).T @ x if of_a else None,
            grad.T @ (x @ a.T).mul_(scale) if of_b else None,
            None,
            None,
        )
