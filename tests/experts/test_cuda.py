"""The grouped kernel of a GPU, against a plain loop over the experts in fp32."""

import pytest
import torch
from torch import nn

from tests.support.parity import assert_same_tensors
from tuner.core.ops.grouped_products import has_grouped_kernel
from tuner.models.gated_experts import GatedExperts, NamedActivation
from tuner.transforms.expert_lora import ExpertLora

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
COUNT, HIDDEN, WIDTH, TOKENS = 7, 64, 24, 37
BUSY = torch.tensor([1, 2, 4, 5])  # the first expert, the last and one between get no token


def make_experts(rank, transposed):
    experts = GatedExperts(COUNT, HIDDEN, WIDTH, NamedActivation("silu"), transposed=transposed)
    if rank:
        experts.requires_grad_(False)
        experts.adapter = ExpertLora(scale=2.0)
        for stack, (inputs, outputs) in experts.features.items():
            factors = {"a": torch.empty(COUNT, rank, inputs), "b": torch.empty(COUNT, outputs, rank)}
            experts.adapter.add_module(stack, nn.ParameterDict(factors))
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.1)
    return experts.to(DEVICE, torch.bfloat16)


def plain_loop(experts, x, chosen, weights):
    def matrices(stack):
        held = getattr(experts, stack).mT if experts.transposed else getattr(experts, stack)
        factors = getattr(experts.adapter, stack, None)
        return held if factors is None else held + 2.0 * factors.b @ factors.a

    total = torch.zeros_like(x)
    for expert, (gate_up, down) in enumerate(zip(matrices("gate_up_proj"), matrices("down_proj"), strict=True)):
        gate, up = (x @ gate_up.T).chunk(2, dim=1)
        total = total + (weights * (chosen == expert)).sum(1, keepdim=True) * ((nn.functional.silu(gate) * up) @ down.T)
    return total


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rank", [0, 3, 8])
def test_experts_without_a_token_get_zero_gradients_and_disturb_no_other(rank, transposed):
    torch.manual_seed(0)
    experts = make_experts(rank, transposed)
    if not has_grouped_kernel(experts.down_proj):
        pytest.skip("needs an H100 or later")
    chosen = BUSY[torch.rand(TOKENS, len(BUSY)).topk(2).indices].to(DEVICE)
    x, weights = torch.randn(TOKENS, HIDDEN).bfloat16(), torch.rand(TOKENS, 2).bfloat16()

    def results(forward, dtype):
        experts.to(dtype).zero_grad()
        inputs = [each.detach().to(DEVICE, dtype).requires_grad_() for each in (x, weights)]
        for _ in range(2):  # the second pass adds to the gradients in place
            # Freed at once, so that whatever the kernel leaves unwritten is likely to be NaN.
            [torch.full((COUNT, 2 * WIDTH, HIDDEN), torch.nan, dtype=dtype, device=DEVICE) for _ in range(32)]
            (y := forward(experts, inputs[0], chosen, inputs[1])).float().square().sum().backward()
        trained = {name: each.grad.clone() for name, each in experts.named_parameters() if each.requires_grad}
        return {"output": y.detach(), "input": inputs[0].grad, "weights": inputs[1].grad}, trained

    of_tokens, of_experts = results(GatedExperts.forward, torch.bfloat16)
    expected_of_tokens, expected_of_experts = results(plain_loop, torch.float32)
    assert_same_tensors(of_tokens | of_experts, expected_of_tokens | expected_of_experts, 0.04, "bf16")
    for gradient in of_experts.values():
        assert gradient.flatten(1).any(1).nonzero().flatten().tolist() == BUSY.tolist()
