"""Dropout that drops the same values on every layout."""

import torch
from torch import Tensor, nn

from tuner.core.model_inputs import ModelInputs
from tuner.core.ops.collectives import own_rows
from tuner.core.ops.kernels import Kernel
from tuner.core.randomness import keep_mask, mix


def _dropped(x: Tensor, keys: Tensor, first_feature: int, p: float) -> Tensor:
    features = torch.arange(first_feature, first_feature + x.shape[1], device=x.device)
    return x * keep_mask(mix(keys[:, None], features), p) / (1 - p)


class Dropout(nn.Module):
    """Dropout whose masks are the same on every layout and after a resume. Use it in place of `torch.nn.Dropout`.

    A mask follows from the seed, the step, this module's name, and each value's sequence, position and feature.
    Call the module as `dropout(x, inputs)`. `x` is `[tokens, features]`, and `inputs` is the second argument of the
    block, attention or MLP that holds it.

    Args:
        p: The probability that a value is dropped.
    """

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p
        self.drop = Kernel(_dropped, varying=2)  # uncompiled, the mask takes some twenty passes in int64
        self._name = ""  # its place in the whole model, set when the model is split into stages

    def forward(self, x: Tensor, inputs: ModelInputs, first_feature: int = 0) -> Tensor:
        """`x` is [tokens, features]. Where it is a rank's share of the features, give the index of the first."""
        if not self.training or not self.p:
            return x
        keys = inputs.token_keys(self._name)
        if len(x) != len(keys):
            keys = own_rows(keys, inputs.sequence_parallel)
        return self.drop(x, keys, first_feature, self.p)

    def attention_mask(self, query_keys: Tensor, heads: Tensor, key_count: int) -> Tensor:
        """Which attention weights stay, [heads, queries, keys]. A key's index in its run is its position."""
        by_head = mix(query_keys[None, :], heads[:, None])
        return keep_mask(mix(by_head[:, :, None], torch.arange(key_count, device=heads.device)), self.p)
