"""What an objective sees of the model."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tuner.core.hardware import hardware
from tuner.core.model_inputs import ModelInputs
from tuner.core.ops.collectives import reduce_from_group
from tuner.core.ops.kernels import Kernel
from tuner.core.ops.output_layer import OutputLayer
from tuner.core.ops.row_gather import gather_rows


class Head:
    """The model's predictions for all the targets of a micro-batch, in the batch's order. An `Objective` is given one.

    Results are fp32, differentiable, and the same on any layout. The head makes logits a chunk at a time, and hides
    how TP splits the vocabulary and CP splits the tokens.
    """

    def __init__(self, layer: OutputLayer, hidden: Tensor, inputs: ModelInputs) -> None:
        self._layer = layer
        self._inputs = inputs
        hidden, index = layer.enter(hidden), inputs.target_positions
        on_cuda = hardware().is_cuda(hidden)
        repeats = on_cuda and len(inputs.batch.target_positions.unique()) < inputs.batch.target_count
        self._hidden = gather_rows(hidden, index) if repeats else hidden.index_select(0, index)

    @cached_property
    def tokens(self) -> Tensor:
        """The id of the token to predict, `[targets]`."""
        return self._on_device(self._inputs.batch.target_tokens)

    @cached_property
    def row_ids(self) -> Tensor:
        """Each target's row, as its index in the data set, `[targets]`."""
        batch = self._inputs.batch
        return self._on_device(torch.tensor(batch.row_ids, dtype=torch.int64)[batch.target_rows])

    def column(self, name: str) -> Tensor:
        """The entry `name` of `batch.columns`, on the device: `[targets, ...]` or `[sequences, ...]`."""
        return self._on_device(self._inputs.batch.columns[name])

    def log_probs(self) -> Tensor:
        """The log-probability of each target, `[targets]`."""
        logit, logsumexp = self._scores
        return logit - logsumexp

    def logsumexp(self) -> Tensor:
        """The logsumexp of each target's logits over the vocabulary, `[targets]`."""
        return self._scores[1]

    def nll_sum(self, weights: Tensor | None = None) -> Tensor:
        """The sum of the targets' cross-entropies. This is the fastest way to that loss.

        It takes three matrix products, where `log_probs` needs four.

        Args:
            weights: A weight for each target, `[targets]`. The default is 1 for all.

        Returns:
            A scalar that equals `-(weights * head.log_probs()).sum()`.
        """
        if weights is None:
            weights = torch.ones_like(self.tokens, dtype=torch.float32)
        context = self._inputs.context
        # The faster way holds a gradient as large as the head until the backward pass.
        if context.holds_graph or not torch.is_grad_enabled() or weights.requires_grad or "_scores" in vars(self):
            return -(weights * self.log_probs()).sum()
        own = self._inputs.own_targets
        total = self._layer.nll_sum(self._hidden, self.tokens[own], weights[own].float(), context.loss_scale)
        return reduce_from_group(total, self._inputs.cp)

    def map_logits(self, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Apply any function to the targets' logits, without holding all the logits at once.

        Args:
            function: Gets a chunk of logits, `[n, vocabulary]`, and the indices of those targets, `[n]`. It returns
                `[n, ...]`, and runs again in the backward pass.

        Returns:
            The chunks' results, joined: `[targets, ...]`.
        """
        weight = self._layer.weight

        def values(hidden: Tensor, index: Tensor) -> Tensor:
            return function(self._layer.whole_logits(hidden, weight), index)

        chunks = list(self._layer.chunks(self._hidden, whole_vocabulary=True)) or [slice(0)]
        parts = [checkpoint(values, self._hidden[c], self._inputs.own_targets[c], use_reentrant=False) for c in chunks]
        return self._for_all_targets(torch.cat(parts))

    def mapped_sum(
        self, function: Callable[[Tensor, Tensor], Tensor], weights: Sequence[float]
    ) -> tuple[Tensor, Tensor]:
        """The weighted sum of `map_logits(function)`, [targets, terms], and each term's sum, which has no gradient.

        Where it can, it takes the gradient while the logits are at hand, so that the function runs only once. The
        function must then depend on nothing else that is trained.
        """
        factors, context, cp = self._on_device(torch.tensor(weights)), self._inputs.context, self._inputs.cp
        if context.holds_graph or not torch.is_grad_enabled():  # as in `nll_sum`
            sums = self.map_logits(function).sum(0)
            return (sums * factors).sum(), sums.detach()
        own = self._inputs.own_targets
        total, sums = self._layer.mapped_sum(
            self._hidden, lambda logits, chunk: function(logits, own[chunk]), factors, context.loss_scale
        )
        return reduce_from_group(total, cp), reduce_from_group(sums, cp)

    def fused(self, function: Callable[..., Tensor], varying: int) -> Kernel:
        """The function as a kernel that is compiled if the model's are."""
        kernel = Kernel(function, varying)
        kernel.compiled, kernel.may_fail = self._layer.logsumexp.compiled, self._layer.logsumexp.may_fail
        return kernel

    def sequence_sums(self, values: Tensor) -> Tensor:
        """Sum `values`, which is `[targets]`, over each sequence of the batch. The result is `[sequences]`."""
        batch = self._inputs.batch
        return values.new_zeros(batch.sequence_count).index_add(0, self._on_device(batch.target_sequences), values)

    @torch.no_grad()
    def frozen_logits(self, index: Tensor) -> Tensor:
        """Logits with no gradient, [n, vocabulary], for n of this rank's targets, as `map_logits` names them."""
        hidden = self._hidden[torch.searchsorted(self._inputs.own_targets, index)]
        return self._layer.whole_logits(hidden, self._layer.weight)

    @cached_property
    def _scores(self) -> tuple[Tensor, ...]:
        scores = self._layer.scores(self._hidden, self.tokens[self._inputs.own_targets])
        return self._for_all_targets(torch.stack(scores, dim=1)).unbind(1)

    def _for_all_targets(self, own: Tensor) -> Tensor:
        if self._inputs.cp.size == 1:
            return own
        spread = own.new_zeros(self._inputs.batch.target_count, *own.shape[1:]).index_copy(
            0, self._inputs.own_targets, own
        )
        return reduce_from_group(spread, self._inputs.cp)

    def _on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._hidden.device, non_blocking=True)


Score = Callable[[Head], Tensor]
"""What a pass makes of the model's predictions. The last stage calls it, so that FSDP sees its result as the output."""
