"""LoRA's fused products against plain autograd, whether or not the adapter is merged into a copy of the weight."""

import pytest
import torch
from torch import nn

from tuner.config.schema.transforms import LoraConfig
from tuner.core.ops.linear import Projection
from tuner.transforms.lora import Lora

LORA = LoraConfig(rank=2, alpha=3)


def frozen_projection(out_features, adapted, dtype=torch.float32):
    projection = Projection(8, out_features, style="colwise")
    projection.weight = nn.Parameter(torch.randn(out_features, 8, dtype=dtype), requires_grad=False)
    if adapted:
        projection.adapter = Lora(projection, LORA)
        projection.adapter.a = nn.Parameter(torch.randn(2, 8, dtype=dtype))
        projection.adapter.b = nn.Parameter(torch.randn(out_features, 2, dtype=dtype))
    return projection


@pytest.mark.parametrize("tokens", [0, 3, 10, 40])  # merged in neither pass, in the forward pass, and in both
@pytest.mark.parametrize("adapted", [(True, True, True), (False, True, False)])
def test_outputs_and_gradients_are_those_of_the_adapted_weights(tokens, adapted):
    torch.manual_seed(0)
    projections = [frozen_projection(width, each) for width, each in zip([12, 4, 4], adapted, strict=True)]
    weights = [p.weight.clone() for p in projections]
    x = torch.randn(tokens, 8, requires_grad=True)
    leaves = [x, *(each for p in projections for each in p.parameters() if each.requires_grad)]
    expected = [x @ (p.weight + 1.5 * p.adapter.b @ p.adapter.a if p.adapter else p.weight).T for p in projections]
    ours, grads = projections[1].adapter.fused_products(x, projections), [torch.randn_like(y) for y in expected]
    close = {"atol": 1e-4, "rtol": 1e-5}
    torch.testing.assert_close(ours, expected, **close)
    torch.testing.assert_close(*(torch.autograd.grad(each, leaves, grads) for each in (ours, expected)), **close)
    assert all(torch.equal(p.weight, before) for p, before in zip(projections, weights, strict=True))


def test_bf16_keeps_an_adapter_that_is_too_small_to_change_a_weight():
    projection = frozen_projection(4, adapted=True, dtype=torch.bfloat16)
    with torch.no_grad():
        projection.weight.copy_(torch.tensor([1, -1]).repeat(4, 4))  # so the frozen product is 0
        projection.adapter.a.fill_(2**-6)
        projection.adapter.b.fill_(2**-6)
    [output] = projection.adapter.fused_products(torch.ones(40, 8, dtype=torch.bfloat16), [projection])
    assert output.unique().tolist() == [1.5 * 8 * 2 * 2**-12]
