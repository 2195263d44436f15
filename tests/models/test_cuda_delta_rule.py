"""Both kernels of the delta rule on a GPU, against the token-by-token recurrence, at Qwen3.5's size of heads."""

import pytest
import torch

from tests.models.delta_rule_oracle import assert_same_function, random_inputs, recurrence_over
from tuner.models.delta_net.delta_rule import DeltaInputs, chunked_delta_rule
from tuner.models.delta_net.fla_kernel import fla_delta_rule, fla_suits
from tuner.models.delta_net.segment_tree import SegmentTree

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("parents", [[-1, -1, -1, -1], [-1, 0, 1, 0]])
@pytest.mark.parametrize(
    ("kernel", "dtype", "tolerance"),
    [
        (chunked_delta_rule, torch.float32, 1e-4),
        (chunked_delta_rule, torch.bfloat16, 0.03),
        (fla_delta_rule, torch.bfloat16, 0.03),
    ],
)
def test_kernels_give_the_recurrence(kernel, dtype, tolerance, parents):
    tree = SegmentTree([130, 1, 64, 75], parents, torch.device("cuda"))
    q, k, v, *gates = (each.detach().cuda() for each in random_inputs(tree, key_size=128, value_size=128))
    x = DeltaInputs(*(each.requires_grad_() for each in (q.to(dtype), k.to(dtype), v.to(dtype), *gates)))
    if kernel is fla_delta_rule:
        pytest.importorskip("fla")
        assert fla_suits(x)
    assert_same_function(kernel(x, tree), recurrence_over(x, tree), x, tolerance)
