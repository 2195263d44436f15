"""NF4's packed form."""

import pytest
import torch

from tests.transforms.oracles import nf4
from tuner.transforms.nf4 import LEVELS, NF4, pack, packed_width


@pytest.mark.parametrize("block", [1, 2, 8, 64])
def test_values_are_the_nearest_of_torchaos_levels(block):
    weight = torch.randn(40, 192, generator=torch.Generator().manual_seed(block))
    packed = pack(weight, block, torch.float32)
    assert packed.shape == (40, packed_width(192, block, torch.float32))
    assert torch.equal(NF4(block).matrix(packed), nf4(weight, block))


def test_it_is_as_close_as_torchaos_own_at_four_and_a_half_bits():
    from torchao.quantization import to_nf4

    weight = torch.randn(256, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    packed, theirs = pack(weight, 64, torch.bfloat16), to_nf4(weight).get_original_weight()
    ours = NF4(64).matrix(packed)
    assert packed.nbytes * 8 / weight.numel() == 4.5
    assert (ours - theirs).float().norm() < 0.03 * theirs.float().norm()
    assert (ours - weight).float().norm() <= 1.001 * (theirs - weight).float().norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_any_codes_travel_as_finite_floats(dtype):
    """Every 16-bit word, in order and shuffled, in blocks that a last weight of 1 gives the scale 1."""
    words = torch.cat([torch.arange(2**16), torch.randperm(2**16, generator=torch.Generator().manual_seed(0))])
    weight = torch.tensor(LEVELS)[(words[:, None] >> torch.tensor([0, 4, 8, 12])) & 15].view(-1, 64)
    weight[:, -1] = 1
    packed = pack(weight, 64, dtype)
    assert packed.isfinite().all()
    assert torch.equal(NF4(64).matrix(packed.double().to(dtype)), weight.to(dtype))


def test_zeros_stay_zero():
    assert not NF4(16).matrix(pack(torch.zeros(2, 32), 16, torch.float32)).any()
    assert not NF4(16).matrix(torch.zeros(2, packed_width(32, 16, torch.float32))).any()
