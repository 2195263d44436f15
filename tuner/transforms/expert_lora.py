"""LoRA and NF4 on stacked experts. Each expert has factors of its own, which act on the tokens routed to it."""

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from tuner.core.ops.routed_mlp import LowRank
from tuner.core.ops.stacked_experts import ExpertAdapter, StackedExperts
from tuner.core.params import Derived
from tuner.core.stage import Stage
from tuner.transforms import nf4


class ExpertLora(ExpertAdapter):
    """It has a child for each adapted stack, with `a`, [experts, rank, in], and `b`, [experts, out, rank]."""

    def __init__(self, scale: float) -> None:
        super().__init__({})
        self.scale = scale

    def low_rank(self, stack: str) -> LowRank | None:
        factors = getattr(self, stack, None)
        return None if factors is None else LowRank(factors.a, factors.b, self.scale)


def stacks_of(model: Stage) -> dict[str, StackedExperts]:
    """Each stack of experts by its parameter's name, with the module that holds it."""
    modules = {name: module for name, module in model.named_modules() if isinstance(module, StackedExperts)}
    return {f"{name}.{stack}": experts for name, experts in modules.items() for stack in experts.features}


def factor_names(stack: str) -> tuple[str, str]:
    """Of `a` and `b`, from the name of the stack's parameter."""
    module, _, key = stack.rpartition(".")
    return f"{module}.adapter.{key}.a", f"{module}.adapter.{key}.b"


def adapt_stack(model: Stage, stack: str, experts: StackedExperts, rank: int, scale: float) -> None:
    key, factors = stack.rpartition(".")[2], nn.Module()
    inputs, outputs = experts.features[key]
    factors.a = nn.Parameter(torch.empty(experts.num_experts, rank, inputs, device="meta"))
    factors.b = nn.Parameter(torch.empty(experts.num_experts, outputs, rank, device="meta"))
    if experts.adapter is None:
        experts.adapter = ExpertLora(scale)
    experts.adapter.add_module(key, factors)
    a, b = factor_names(stack)
    bound = 1 / math.sqrt(inputs)  # as a linear layer's `a` has it
    model.provenance.initializers |= {a: partial(nn.init.uniform_, a=-bound, b=bound), b: nn.init.zeros_}


def quantize_stack(model: Stage, stack: str, experts: StackedExperts, dtype: torch.dtype) -> int:
    """Hold it in NF4, and return the size of its blocks."""
    key = stack.rpartition(".")[2]
    (inputs, outputs), block = experts.features[key], nf4.block_for(experts.column_block(key))
    pack = partial(pack_stack, block=block, dtype=dtype, transposed=experts.transposed)
    model.provenance.derived[stack] = Derived(stack, tuple(getattr(experts, key).shape), pack)
    shape = experts.num_experts, outputs, nf4.packed_width(inputs, block, dtype)
    setattr(experts, key, nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False))
    experts.use_format(key, nf4.NF4(block))
    return block


def pack_stack(weight: Tensor, block: int, dtype: torch.dtype, transposed: bool) -> Tensor:
    """To [experts, out, packed width]."""
    return torch.stack([nf4.pack(matrix.T if transposed else matrix, block, dtype) for matrix in weight])


def unpack_stack(held: Tensor, block: int, transposed: bool) -> Tensor:
    weight = torch.stack([nf4.NF4(block).matrix(matrix) for matrix in held])
    return weight.mT if transposed else weight


def merged_stack(stack: str, weight: Tensor, adapters: Mapping[str, Tensor], scale: float, transposed: bool) -> Tensor:
    a, b = (adapters[name].float() for name in factor_names(stack))
    left, right = (a.mT, b.mT) if transposed else (b, a)
    return torch.baddbmm(weight.float(), left, right, alpha=scale)


def to_peft(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """[experts x rank, in] and [out, rank x experts]: an expert has consecutive rows of A, but strided columns of B."""
    return a.flatten(0, 1), b.permute(1, 2, 0).flatten(1).contiguous()


def from_peft(factor: str, saved: Tensor, num_experts: int) -> Tensor:
    """`factor` is `a` or `b`."""
    if factor == "a":
        return saved.unflatten(0, (num_experts, -1))
    return saved.unflatten(1, (-1, num_experts)).permute(2, 0, 1)
