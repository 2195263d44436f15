"""The forward and backward pass of routed experts: two grouped products, with an activation between them.

Of a token's `top_k` rows, only the first product's outputs are kept. The backward pass gathers the inputs and applies
the activation again, which is cheap beside the products. A row is weighted before the second product, so that the
weight's gradient needs none of that one's outputs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tuner.core.ops.grouped_products import ALIGNMENT, ExpertGroup, groups_of, has_grouped_kernel
from tuner.core.ops.products import gradient_so_far
from tuner.core.ops.token_dispatch import Dispatch


class LowRank(NamedTuple):
    """Each expert's matrix acts as `matrix + scale * b @ a`."""

    a: Tensor  # [experts, rank, in]
    b: Tensor  # [experts, out, rank]
    scale: float


class Stack(NamedTuple):
    """A matrix for each of this rank's experts."""

    held: Tensor  # the parameter
    read: Callable[[int | slice], Tensor]  # one expert's matrix, or several, as [out, in] however they are held
    features: tuple[int, int]  # in and out
    transposed: bool  # `held` is [experts, in, out]
    low_rank: LowRank | None

    @property
    def parameters(self) -> tuple[Tensor | None, ...]:
        return (self.held, None, None) if self.low_rank is None else (self.held, self.low_rank.a, self.low_rank.b)


Activate = Callable[[Tensor, Tensor], Tensor]
"""From the first product's outputs and the rows' weights to the second product's weighted inputs."""


def routed_mlp(
    x: Tensor,
    row_weights: Tensor,
    dispatch: Dispatch,
    up: Stack,
    up_bias: Tensor | None,
    activate: Activate,
    down: Stack,
) -> Tensor:
    """Each token's weighted sum over its rows, like `x`, [tokens, hidden size]."""
    if has_grouped_kernel(x):
        up, down = _with_aligned_rank(up), _with_aligned_rank(down)
    settings = dispatch, up, activate, down, torch.is_grad_enabled()
    return _RoutedMLP.apply(settings, x, row_weights, up_bias, *up.parameters, *down.parameters)


def _with_aligned_rank(stack: Stack) -> Stack:
    if stack.low_rank is None or not (missing := -stack.low_rank.a.shape[1] % ALIGNMENT):
        return stack
    a, b, scale = stack.low_rank
    padded = LowRank(nn.functional.pad(a, (0, 0, 0, missing)), nn.functional.pad(b, (0, missing)), scale)
    return stack._replace(low_rank=padded)


class _RoutedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Any, x: Tensor, row_weights: Tensor, up_bias: Tensor | None, *_: Any) -> Tensor:
        dispatch, up, activate, down, has_backward = settings
        groups, total = groups_of(dispatch, x, [*up.features, *down.features]), None
        # In one piece: a tensor for each expert would lie between the temporaries, and pin their holes in the heap.
        kept = x.new_empty(groups[-1].padded.stop, up.features[1]) if len(groups) > 1 and has_backward else None
        for group in (group for group in groups if group.size):
            place = None if kept is None else kept[group.padded]
            widened = _product(group, up, x.index_select(0, group.take(dispatch.tokens)), place)
            if up_bias is not None:
                widened += up_bias[group.take(dispatch.experts)]
            if len(groups) == 1:
                kept = widened
            narrowed = _product(group, down, activate(widened, group.take(row_weights)))
            total = group.add_to_tokens(total, narrowed, len(x))
        ctx.settings, ctx.groups = settings, groups
        ctx.save_for_backward(x, row_weights, kept)
        return torch.zeros_like(x) if total is None else total.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (dispatch, up, activate, down, _), (x, row_weights, kept) = ctx.settings, ctx.saved_tensors
        _, needs_x, needs_weights, needs_bias, *needs = ctx.needs_input_grad
        up_gradients, down_gradients = _Gradients(up, needs[:3]), _Gradients(down, needs[3:])
        grad_x, grad_weights = None, torch.empty_like(row_weights)
        grad_bias = x.new_zeros(len(up.held), up.features[1], dtype=torch.float32) if needs_bias else None
        for group in ctx.groups:
            if not group.size:
                up_gradients.leave_out(group)
                down_gradients.leave_out(group)
                continue
            tokens = group.take(dispatch.tokens)
            sources = [each.detach().requires_grad_() for each in (kept[group.padded], group.take(row_weights))]
            with torch.enable_grad():
                hidden = activate(*sources)
            grad_hidden = down_gradients.add(group, hidden.detach(), grad.index_select(0, tokens))
            grad_widened, grad_own_weights = torch.autograd.grad(hidden, sources, grad_hidden)
            grad_weights[group.rows] = grad_own_weights[: group.size]
            del hidden, grad_hidden
            if grad_bias is not None:
                grad_bias.index_add_(0, group.take(dispatch.experts), grad_widened.float())
            grad_rows = up_gradients.add(group, x.index_select(0, tokens), grad_widened, needs_input=needs_x)
            if grad_rows is not None:
                grad_x = group.add_to_tokens(grad_x, grad_rows, len(x))
        if needs_x and grad_x is None:  # a rank without rows still takes part in the backward exchange
            grad_x = torch.zeros_like(x)
        grad_parameters = grad_bias, *up_gradients.new, *down_gradients.new
        return None, grad_x, grad_weights if needs_weights else None, *grad_parameters


def _product(group: ExpertGroup, stack: Stack, x: Tensor, out: Tensor | None = None) -> Tensor:
    if stack.low_rank is not None:
        a, b, scale = stack.low_rank
        low = group.multiply(x, a[group.experts].mT).mul_(scale)
        out = group.multiply(low, b[group.experts].mT, out, overwrite=True)
    return group.multiply(x, stack.read(group.experts).mT, out, overwrite=stack.low_rank is None)


class _Gradients:
    """Of a stack's `parameters`. Each is added in place to what earlier micro-batches left, or else it is `new`."""

    def __init__(self, stack: Stack, needed: Sequence[bool]) -> None:
        self._stack = stack
        self._totals: list[Tensor | None] = [None] * len(needed)
        self.new: list[Tensor | None] = [None] * len(needed)
        for index, parameter in enumerate(stack.parameters):
            if parameter is not None and needed[index]:
                so_far = gradient_so_far(parameter)
                self.new[index] = torch.empty_like(parameter) if so_far is None else None
                self._totals[index] = self.new[index] if so_far is None else so_far

    def leave_out(self, group: ExpertGroup) -> None:
        for gradient in self.new:
            if gradient is not None:
                gradient[group.experts].zero_()

    def add(self, group: ExpertGroup, x: Tensor, grad: Tensor, needs_input: bool = True) -> Tensor | None:
        """Add a group's terms, from its product's input and the gradient of its output. Returns the input's."""
        stack, grad_x = self._stack, None
        self._add_outer(0, group, *((x, grad) if stack.transposed else (grad, x)))
        if stack.low_rank is not None:
            a, b, scale = stack.low_rank
            grad_low = group.multiply(grad, b[group.experts]).mul_(scale)
            self._add_outer(1, group, grad_low, x)
            self._add_outer(2, group, grad, group.multiply(x, a[group.experts].mT).mul_(scale))
            grad_x = group.multiply(grad_low, a[group.experts]) if needs_input else None
        return group.multiply(grad, stack.read(group.experts), grad_x) if needs_input else None

    def _add_outer(self, index: int, group: ExpertGroup, left: Tensor, right: Tensor) -> None:
        if (total := self._totals[index]) is not None:
            group.outer(left, right, total, overwrite=self.new[index] is not None)
