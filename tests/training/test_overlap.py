"""Tensor parallelism's all-reduces copy nothing, and those of the backward pass run beside the weights' gradients."""

from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.parity import make_steps, micro_batches, with_engine
from tests.support.ranks import on_shared_ranks

(ROWS,) = make_steps(sizes=(3,))
PRODUCTS = ("mm", "addmm_")


class Operators(TorchDispatchMode):
    """Products and all-reduces: the name, the address of the result, and whether it runs in the background."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if name in PRODUCTS:
            self.calls.append((name, result.data_ptr(), False))
        elif name == "allreduce_":
            is_async = args[4] if len(args) > 4 else True
            self.calls.append((name, args[0][0].data_ptr(), is_async))
        return result


def one_step(engine):
    with Operators() as seen:
        engine.forward_backward(micro_batches(ROWS, engine.mesh, size=3))
    return seen.calls


def test_a_block_sums_its_products_where_they_lie(tiny_model):
    calls = on_shared_ranks(2, with_engine, tiny_model, "tensor_parallel_dim=2", one_step)[0]
    in_place = [
        (is_async, calls[index + 1][0])
        for index, (name, address, is_async) in enumerate(calls[:-1])
        if index and name == "allreduce_" and calls[index - 1][0] in PRODUCTS and calls[index - 1][1] == address
    ]
    # Three blocks, each with attention and an MLP. In the backward pass, a weight's product follows at once.
    assert [is_async for is_async, _ in in_place] == [False] * 6 + [True] * 6
    assert all(following in PRODUCTS for _, following in in_place[6:])
