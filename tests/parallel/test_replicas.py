"""Replicas of a sharded model, as on several nodes: what crosses between them, and how it is rounded."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.parity import make_steps, micro_batches, with_engine
from tests.support.ranks import on_shared_ranks
from tuner.core.mesh import Axis
from tuner.core.params import local
from tuner.parallel import gradients

(ROWS,) = make_steps(sizes=(12,))
HSDP = "data_parallel_replicate_dim=2 data_parallel_shard_dim=2"
SHAPES = [(3,), (0, 4), (70, 1000), (9, 31)]


class Collectives(TorchDispatchMode):
    """Notes the name and size of each collective on one group, whoever makes it."""

    def __init__(self, group):
        super().__init__()
        self.group, self.calls = group, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            group = next(x for x in args if isinstance(x, torch.ScriptObject))
            if dist.ProcessGroup.unbox(group).group_name == self.group.group_name:
                self.calls.append((func.overloadpacket.__name__, sum(tensor.numel() for tensor in args[0])))
        return func(*args, **kwargs or {})


def between_replicas(engine):
    """For steps of 1 and of 3 micro-batches; and the number of values in this rank's shards."""
    calls = []
    for size in (3, 1):
        with Collectives(engine.mesh.dp_replicate.group) as seen:
            engine.forward_backward(micro_batches(ROWS, engine.mesh, size))
        calls.append(seen.calls)
    return calls, sum(local(shard.parameter).numel() for shard in engine.stages.shards)


def terms_of(rank):
    generator = torch.Generator().manual_seed(rank)
    return [torch.randint(-255, 256, shape, generator=generator).bfloat16() for shape in SHAPES]


def on_a_rank(model):
    sums = terms_of(dist.get_rank())
    sums[-1] = sums[-1].T.contiguous().T
    with patch.object(gradients, "_BUCKET", 2**12), Collectives(dist.group.WORLD) as seen:
        gradients._sum(sums, Axis(dist.get_rank(), 4, dist.group.WORLD), torch.device("cpu"))
    steps = {dtype: with_engine(model, f"{HSDP} dtype={dtype}", between_replicas) for dtype in ("bf16", "mixed")}
    return steps, sums, max(size for _, size in seen.calls)


@pytest.fixture(scope="module")
def on_four_ranks(tiny_model):
    return on_shared_ranks(4, on_a_rank, tiny_model)


@pytest.mark.parametrize("dtype", ["bf16", "mixed"])
def test_each_gradient_value_crosses_between_replicas_once_a_step(on_four_ranks, dtype):
    for steps, *_ in on_four_ranks:
        calls, values = steps[dtype]
        assert calls == [[("allreduce_", values)]] * 2


def test_bf16_gradients_are_summed_in_fp32_a_bucket_at_a_time(on_four_ranks):
    expected = [torch.stack(terms).float().sum(0).bfloat16() for terms in zip(*map(terms_of, range(4)), strict=True)]
    for _, sums, largest in on_four_ranks:
        torch.testing.assert_close(sums, expected, rtol=0, atol=0)
        assert largest <= 2**12
