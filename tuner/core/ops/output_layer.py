"""The output layer, a chunk of targets at a time, so that the full logits never exist.

`hidden` is [targets, hidden size] throughout, and `targets` has their token ids, [targets].
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from tuner.core.hardware import hardware
from tuner.core.ops.collectives import all_gather, gather_replicated
from tuner.core.ops.kernels import Kernel
from tuner.core.ops.linear import Projection
from tuner.core.ops.matmul import add_product, can_pack, multiply
from tuner.core.ops.products import gradient_so_far, laid_out_like
from tuner.core.params import local

# Each chunk reads and writes the whole weight gradient, so small chunks are slow.
_CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**29}
# A GPU's fast products need each matrix's rows to start at multiples of 16 bytes, whatever the number of columns.
_ALIGNMENT = {"cpu": 1, "cuda": 8}


def _logsumexp(logits: Tensor) -> Tensor:
    return logits.float().logsumexp(-1)


def _capped(logits: Tensor, cap: float) -> Tensor:
    return ((logits.float() / cap).tanh() * cap).to(logits.dtype)


def _slope(capped: Tensor, cap: float) -> Tensor:
    """The soft cap's derivative, from its result."""
    return 1 - (capped.float() / cap).square()


def _to_scaled_probabilities(logits: Tensor, logsumexp: Tensor, scale: Tensor, cap: float | None) -> None:
    factor = scale[:, None] * _slope(logits, cap) if cap else scale[:, None]
    logits.copy_(logits.float().sub_(logsumexp[:, None]).exp_().mul_(factor))


class OutputLayer(Projection):
    """From hidden states to logits. Under the `vocab` style each rank scores a range of the vocabulary."""

    def __init__(self, features: int, vocab_size: int, cap: float | None = None, bias: bool = False) -> None:
        super().__init__(features, vocab_size, style="vocab", units=vocab_size, bias=bias)
        self.cap = cap  # logits become cap * tanh(logit / cap)
        self.capped = Kernel(_capped, varying=1)
        self.logsumexp = Kernel(_logsumexp, varying=1)
        self.to_scaled_probabilities = Kernel(_to_scaled_probabilities, varying=3)

    def chunks(self, hidden: Tensor, whole_vocabulary: bool = False) -> Iterator[slice]:
        """Even slices of the targets, the same on every TP rank."""
        # What a user makes of whole logits takes several fp32 copies of them, and autograd keeps most.
        width = 4 * self.out_features if whole_vocabulary else self.out_features // self.tp.size
        count = min(len(hidden), -(-len(hidden) * width // _CHUNK_LOGITS[hardware().kind(hidden.device)]))
        return (slice(len(hidden) * i // count, len(hidden) * (i + 1) // count) for i in range(count))

    def scores(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's logit and logsumexp, both [targets]. The backward pass computes the logits again."""
        return _Scores.apply(*self._with_bias(hidden, self.weight), targets, self)

    def nll_sum(self, hidden: Tensor, targets: Tensor, weights: Tensor, expected_grad: float) -> Tensor:
        """The weighted sum of the targets' losses. Gradients are taken while each chunk's logits are at hand.

        They are scaled by `expected_grad` in fp32. Scaled later, in bf16, the factor itself would be rounded.
        """
        return _NllSum.apply(*self._with_bias(hidden, self.weight), targets, weights, expected_grad, self)

    def mapped_sum(
        self, hidden: Tensor, function: Callable[[Tensor, slice], Tensor], weights: Tensor, expected_grad: float
    ) -> tuple[Tensor, Tensor]:
        """As `nll_sum`, for a function from a chunk's whole logits to its terms, [n, terms].

        The results are the sum of the terms by `weights`, and each term's own sum, which has no gradient.
        """
        return _MappedSum.apply(*self._with_bias(hidden, self.weight), function, weights, expected_grad, self)

    def whole_logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """[targets, vocabulary] in fp32, gathered from all TP ranks."""
        gains = self.bias is None and (self.adapter is not None or can_pack(hidden))  # from being prepared once
        if not (prepared := self._frozen((self,)) if self._frozen and gains else None):
            return self._gathered_logits(*self._with_bias(hidden, weight))
        logits = gather_replicated(prepared(hidden)[0].T, self.tp)[: self.out_features].T.contiguous().float()
        return _capped(logits, self.cap) if self.cap else logits

    def _gathered_logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        count = len(hidden)
        if padding := -count % _ALIGNMENT[hardware().kind(hidden.device)]:
            hidden = torch.nn.functional.pad(hidden, (0, 0, 0, padding))
        by_token = gather_replicated(local(weight) @ hidden.T, self.tp)
        logits = by_token[: self.out_features, :count].T.contiguous().float()
        return _capped(logits, self.cap) if self.cap else logits

    def adapted(self, weight: Tensor) -> Tensor:
        """The weight, with any rows that LoRA trains in their places."""
        if self.adapter is None:
            return weight
        return self.adapter.in_table(local(weight), self.tp.rank * len(local(weight)))

    def _with_bias(self, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """A bias is the weight of a feature that is always 1. Eight are added, to keep the rows aligned."""
        weight = self.adapted(weight)
        if self.bias is None:
            return hidden, weight
        pad = torch.nn.functional.pad
        return pad(hidden, (0, 8), value=1), torch.cat([weight, pad(self.bias[:, None], (0, 7))], dim=1)


class _ChunkedProducts:
    """The products with this rank's range of the vocabulary, without padding, and their gradients, chunk by chunk."""

    def __init__(self, layer: OutputLayer, hidden: Tensor, weight: Tensor) -> None:
        self.layer, self.hidden, self.whole = layer, hidden, local(weight)
        self.first = layer.tp.rank * len(self.whole)
        self.weight = self.whole[: layer.out_features - self.first]
        self.grad_hidden: Tensor | None = None
        self.grad_weight: Tensor | None = None

    def product(self, chunk: slice) -> Tensor:
        """[the chunk's targets, this rank's vocabulary]."""
        hidden, width = self.hidden[chunk], len(self.weight)
        stride = width + -width % _ALIGNMENT[hardware().kind(hidden.device)]
        # On CPU, rows a multiple of 1 KiB apart compete for a few sets of the cache, and lose a fifth in speed.
        if width % 256 == 0 and not hardware().is_cuda(hidden):
            stride += 16
        return multiply(hidden, self.weight.T, out=hidden.new_empty_strided((len(hidden), width), (stride, 1)))

    def whole_vocabulary(self, own: Tensor) -> Tensor:
        """A new tensor with all TP ranks' products, [the chunk's targets, vocabulary] in fp32."""
        if self.layer.tp.size > 1:
            by_token = torch.nn.functional.pad(own.T, (0, 0, 0, len(self.whole) - own.shape[1]))
            own = all_gather(by_token, self.layer.tp)[: self.layer.out_features].T
        return own.new_empty(own.shape, dtype=torch.float32).copy_(own)

    def start_gradients(self, of_hidden: bool, of_weight: bool) -> None:
        self.grad_hidden = torch.empty_like(self.hidden) if of_hidden else None
        if of_weight:
            self.grad_weight = torch.empty_like(self.whole)
            self.grad_weight[len(self.weight) if len(self.hidden) else 0 :] = 0  # the first chunk overwrites the rest

    def add_products(self, chunk: slice, grad: Tensor) -> None:
        """The chunk's terms of both gradients, from that of its `product`."""
        if self.grad_hidden is not None:
            multiply(grad, self.weight, out=self.grad_hidden[chunk])
        if self.grad_weight is not None:
            add_product(self.grad_weight[: len(self.weight)], grad.T, self.hidden[chunk], overwrite=not chunk.start)


class _ChunkedLogits(_ChunkedProducts):
    """For cross-entropy, which needs only each target's logit and logsumexp from the other ranks."""

    def __init__(self, layer: OutputLayer, hidden: Tensor, weight: Tensor, targets: Tensor) -> None:
        super().__init__(layer, hidden, weight)
        index = targets - self.first
        self.is_here = (index >= 0) & (index < len(self.weight))
        self.index = (index * self.is_here)[:, None]

    def logits(self, chunk: slice) -> Tensor:
        """[the chunk's targets, this rank's vocabulary]."""
        logits = self.product(chunk)
        return self.layer.capped(logits, self.layer.cap) if self.layer.cap else logits

    def scores(self, chunk: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
        target_logit = logits.gather(1, self.index[chunk])[:, 0].float().where(self.is_here[chunk], 0)
        logsumexp = self.layer.logsumexp(logits)
        if self.layer.tp.size == 1:
            return target_logit, logsumexp
        by_rank = all_gather(torch.stack([target_logit, logsumexp])[None], self.layer.tp)
        return by_rank[:, 0].sum(0), by_rank[:, 1].logsumexp(0)

    def add_gradients(
        self, chunk: slice, logits: Tensor, logsumexp: Tensor, grad_target: Tensor, grad_logsumexp: Tensor
    ) -> None:
        """Turns `logits` into their gradient."""
        index = self.index[chunk]
        # In fp32: in bf16, a probability near 1 less 1 would round to nothing.
        target_logit, cap = logits.gather(1, index)[:, 0].float(), self.layer.cap
        at_target = (target_logit - logsumexp).exp() * grad_logsumexp + grad_target * self.is_here[chunk]
        if cap:
            at_target *= _slope(target_logit, cap)
        self.layer.to_scaled_probabilities(logits, logsumexp, grad_logsumexp, cap)
        self.add_products(chunk, logits.scatter_(1, index, at_target[:, None].to(logits.dtype)))


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, layer: OutputLayer) -> tuple[Tensor, Tensor]:
        chunked = _ChunkedLogits(layer, hidden, weight, targets)
        target_logit, logsumexp = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        for chunk in layer.chunks(hidden):
            target_logit[chunk], logsumexp[chunk] = chunked.scores(chunk, chunked.logits(chunk))
        ctx.save_for_backward(hidden, targets, logsumexp)
        ctx.layer, ctx.weight = layer, weight
        return target_logit, logsumexp

    @staticmethod
    def backward(ctx: Any, grad_target: Tensor, grad_logsumexp: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        hidden, targets, logsumexp = ctx.saved_tensors
        chunked = _ChunkedLogits(ctx.layer, hidden, ctx.weight, targets)
        chunked.start_gradients(*ctx.needs_input_grad[:2])
        for chunk in ctx.layer.chunks(hidden):
            scale = grad_logsumexp[chunk].clone()  # a view would tie a compiled kernel to its offset
            chunked.add_gradients(chunk, chunked.logits(chunk), logsumexp[chunk].clone(), grad_target[chunk], scale)
        grad_weight = None if chunked.grad_weight is None else laid_out_like(ctx.weight, chunked.grad_weight)
        return chunked.grad_hidden, grad_weight, None, None


class _NllSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, weights: Tensor, expected: float, layer: OutputLayer
    ) -> Tensor:
        chunked = _ChunkedLogits(layer, hidden, weight, targets)
        chunked.start_gradients(*ctx.needs_input_grad[:2])
        total = hidden.new_zeros((), dtype=torch.float32)
        for chunk in layer.chunks(hidden):
            logits = chunked.logits(chunk)
            target_logit, logsumexp = chunked.scores(chunk, logits)
            total += ((logsumexp - target_logit) * weights[chunk]).sum()
            scale = weights[chunk] * expected
            chunked.add_gradients(chunk, logits, logsumexp, -scale, scale)
            del logits  # before the next chunk's are made
        ctx.gradients, ctx.weight, ctx.expected = (chunked.grad_hidden, chunked.grad_weight), weight, expected
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        grad_hidden, grad_weight = ctx.gradients
        del ctx.gradients
        factor = grad / ctx.expected
        if grad_weight is not None and (so_far := gradient_so_far(ctx.weight)) is not None:
            so_far.addcmul_(grad_weight, factor)
            grad_weight = None
        return (
            None if grad_hidden is None else grad_hidden.mul_(factor),
            None if grad_weight is None else laid_out_like(ctx.weight, grad_weight.mul_(factor)),
            *[None] * 4,
        )


class _MappedSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        function: Callable[[Tensor, slice], Tensor],
        weights: Tensor,
        expected: float,
        layer: OutputLayer,
    ) -> tuple[Tensor, Tensor]:
        chunked, sums = _ChunkedProducts(layer, hidden, weight), torch.zeros_like(weights)
        chunked.start_gradients(*ctx.needs_input_grad[:2])
        for chunk in layer.chunks(hidden, whole_vocabulary=True):
            own = chunked.product(chunk)
            logits = chunked.whole_vocabulary(own).requires_grad_(any(ctx.needs_input_grad[:2]))
            # What is saved here is used at once, so no hook of the caller's may offload it.
            with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
                terms = function(_capped(logits, layer.cap) if layer.cap else logits, chunk).sum(0)
            if terms.requires_grad:
                (grad,) = torch.autograd.grad(terms, logits, weights * expected)
                own.copy_(grad[:, chunked.first : chunked.first + own.shape[1]])
                del grad
            sums += terms.detach()
            chunked.add_products(chunk, own if terms.requires_grad else own.zero_())
            del own, logits, terms  # before the next chunk's are made
        ctx.gradients, ctx.weight, ctx.expected = (chunked.grad_hidden, chunked.grad_weight), weight, expected
        ctx.mark_non_differentiable(sums)
        return (sums * weights).sum(), sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return _NllSum.backward(ctx, grad)
