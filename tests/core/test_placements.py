"""Chunks that follow from placements, against cutting the tensor itself."""

from itertools import product

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tuner.core.mesh import Axis
from tuner.core.placement import Placement, Reduction, Replicate, Split

SIZES, DIMS = st.integers(1, 4), st.integers(0, 2)


def cut(tensor, dim, rank, ranks, units):
    """As TP and FSDP do it: pad with zeros to a whole number of units a rank, and take this rank's."""
    unit = tensor.shape[dim] // units
    padding = list(tensor.shape)
    padding[dim] = -units % ranks * unit
    return torch.cat([tensor, tensor.new_zeros(padding)], dim).chunk(ranks, dim)[rank]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.tuples(SIZES, SIZES, SIZES), st.integers(1, 5), DIMS, DIMS, SIZES, SIZES)
def test_chunks_are_those_of_nested_cuts_and_each_has_one_owner(sizes, units, outer_dim, inner_dim, outer, inner):
    """The outer split stands for TP or for a stack of experts, and the inner one for FSDP."""
    shape = [size * units if dim == outer_dim else size for dim, size in enumerate(sizes)]
    whole = torch.arange(1, torch.Size(shape).numel() + 1).view(shape)
    owners = torch.zeros_like(whole)
    for replica, outer_rank, inner_rank in product(range(2), range(outer), range(inner)):
        placement = Placement(
            {
                "replicas": Replicate(Axis(replica, 2), Reduction.SUM),
                "outer": Split(Axis(outer_rank, outer), outer_dim, units),
                "inner": Split(Axis(inner_rank, inner), inner_dim),
            }
        )
        held = cut(whole, outer_dim, outer_rank, outer, units)
        held = cut(held, inner_dim, inner_rank, inner, held.shape[inner_dim])
        chunk = tuple(slice(offset, offset + size) for offset, size in zip(*placement.chunk(shape), strict=True))
        assert whole[chunk].flatten().tolist() == held[held > 0].tolist()
        owners[chunk] += placement.is_first_replica
    assert (owners == 1).all()
