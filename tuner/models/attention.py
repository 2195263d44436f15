"""The attention block: projections, q/k norms, RoPE, and the keys that other ranks or a shared prefix hold."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tuner.core.architecture import Architecture
from tuner.core.dropout import Dropout
from tuner.core.model_inputs import ModelInputs
from tuner.core.ops.collectives import gather_from_group
from tuner.core.ops.kernels import Kernel
from tuner.core.ops.linear import Projection, apply_projection, project_together
from tuner.core.ops.row_gather import picked
from tuner.models.attention_kernels import AttentionDropout, attend, eager_attention
from tuner.models.norm import HeadNorm
from tuner.models.rope import rotate, rotation

# For each token. Past this, a shared prefix's keys are picked again in the backward pass. A GPU must stay within
# its plan; on CPU that would cost more time than the memory is worth.
_MOST_KEYS_KEPT = {"cuda": 1.5, "cpu": 4}


class Attention(nn.Module):
    def __init__(self, architecture: Architecture, window: int | None) -> None:
        super().__init__()
        a = self.architecture = architecture
        queries, keys, bias = a.heads * a.head_dim, a.num_kv_heads * a.head_dim, a.attention_bias or a.qkv_bias
        # A KV head and its query heads stay on one rank.
        self.q_proj = Projection(a.hidden_size, queries, style="colwise", bias=bias, units=a.num_kv_heads)
        self.k_proj = Projection(a.hidden_size, keys, style="colwise", bias=bias, units=a.num_kv_heads)
        self.v_proj = Projection(a.hidden_size, keys, style="colwise", bias=bias, units=a.num_kv_heads)
        self.o_proj = Projection(queries, a.hidden_size, style="rowwise", bias=a.attention_bias, units=a.num_kv_heads)
        if a.qk_norm:
            self.q_norm = HeadNorm(a.head_dim, a)
            self.k_norm = HeadNorm(a.head_dim, a)
        self.dropout = Dropout(a.attention_dropout)
        self.scale = a.attention_scale or a.head_dim**-0.5
        self.window = window
        self.rotate = Kernel(rotate, varying=4)

    def forward(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        a = self.architecture
        q, k, v = project_together(x, inputs, self.q_proj, self.k_proj, self.v_proj)
        if a.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = self.rotate(q, k, *rotation(a, inputs, bool(self.window)), a.head_dim)  # [tokens, heads, head_dim]
        v = v.view_as(k)
        if inputs.cache is not None:
            mixed = inputs.cache.attend(self, q, k, v)
        elif (index := inputs.spans.key_index) is None:
            mixed = self._mix(q, k, v, inputs)
        else:  # the collective stays outside the checkpoint, which only some ranks may take
            pairs = gather_from_group(torch.stack([k, v], dim=1), inputs.cp)
            if len(index) > _MOST_KEYS_KEPT[q.device.type] * len(pairs):
                mixed = checkpoint(
                    self._pick_and_mix, q, pairs, index, inputs, use_reentrant=False, preserve_rng_state=False
                )
            else:
                mixed = self._pick_and_mix(q, pairs, index, inputs)
        return apply_projection(self.o_proj, mixed.flatten(1), inputs)

    def _pick_and_mix(self, q: Tensor, pairs: Tensor, index: Tensor, inputs: ModelInputs) -> Tensor:
        k, v = picked(pairs, index).unbind(1)
        return self._mix(q, k, v, inputs)

    def _mix(self, q: Tensor, k: Tensor, v: Tensor, inputs: ModelInputs) -> Tensor:
        cap = self.architecture.attention_cap
        attention_dropout = self._attention_dropout(q.shape[1], inputs) if self.training and self.dropout.p else None
        if attention_dropout or cap:
            return eager_attention(q, k, v, inputs.spans, self.scale, self.window, cap, attention_dropout)
        return attend(q, k, v, inputs.spans, self.scale, self.window)

    def _attention_dropout(self, head_count: int, inputs: ModelInputs) -> AttentionDropout:
        first_head = getattr(self.q_proj, "first_index", 0) // self.architecture.head_dim
        heads = torch.arange(first_head, first_head + head_count, device=inputs.tokens.device)
        keys = inputs.token_keys(self.dropout._name)
        return lambda tokens, key_count: (
            self.dropout.attention_mask(keys[tokens], heads, key_count) / (1 - self.dropout.p)
        )
