"""DeepSeek's multi-head latent attention (MLA): every head's key and value are made from one narrow vector."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tuner.core.layer_spec import LinearSpec, Shrinker
from tuner.core.model_inputs import ModelInputs
from tuner.core.ops.kernels import Kernel
from tuner.core.ops.linear import Projection, Splittable, apply_projection
from tuner.models.attention import Attention, AttentionSpec
from tuner.models.norm import NormSpec, RMSNorm
from tuner.models.rope import rotated, rotation

_LATENT_NORM = NormSpec(eps=1e-6)  # transformers leaves rms_norm_eps out of these


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(AttentionSpec):
    """Kernels take one width for keys and values, so `head_dim` is the larger, and zeros fill up the other."""

    kind = "latent attention"

    query_rank: int | None  # None: queries come straight from the hidden states
    kv_rank: int
    unrotated_dim: int  # of a query or a key. Its other `rope.head_dim` features are rotated
    value_dim: int
    interleaved_rope: bool  # neighbouring features turn together, and not those of the two halves

    def build(self) -> nn.Module:
        return LatentAttention(self)

    @property
    def linears(self) -> Mapping[str, LinearSpec]:
        """The narrow projections serve all heads, so every TP rank holds them whole."""
        hidden, heads, rotated_dim = self.hidden_size, self.num_heads, self.rope.head_dim
        queries, keys_and_values = self.unrotated_dim + rotated_dim, self.unrotated_dim + self.value_dim
        if self.query_rank is None:
            for_queries = {"q_proj": LinearSpec(hidden, heads * queries, "colwise", units=heads)}
        else:
            for_queries = {
                "q_a_proj": LinearSpec(hidden, self.query_rank, "replicate", self.qkv_bias),
                "q_b_proj": LinearSpec(self.query_rank, heads * queries, "colwise", units=heads),
            }
        return for_queries | {
            "kv_a_proj_with_mqa": LinearSpec(hidden, self.kv_rank + rotated_dim, "replicate", self.qkv_bias),
            "kv_b_proj": LinearSpec(self.kv_rank, heads * keys_and_values, "colwise", units=heads),
            "o_proj": LinearSpec(heads * self.value_dim, hidden, "rowwise", self.output_bias, heads),
        }

    @property
    def flops_per_pair(self) -> Mapping[int | None, int]:
        return {None: 6 * self.num_heads * (self.unrotated_dim + self.rope.head_dim + self.value_dim)}

    @property
    def sizes(self) -> Mapping[str, int]:
        return {"heads": self.num_heads, "head size": self.head_dim, "KV rank": self.kv_rank}

    def shrunk_config(self, config: Mapping[str, Any], shrinker: Shrinker) -> Mapping[str, Any]:
        rotated_dim, unrotated_dim = min(self.rope.head_dim, 8), min(self.unrotated_dim, 8)
        return {
            "hidden_size": shrinker.size(self.hidden_size, at_least=32, step=self.num_heads),
            "q_lora_rank": self.query_rank and shrinker.size(self.query_rank, at_least=24),
            "kv_lora_rank": shrinker.size(self.kv_rank, at_least=16),
            "qk_rope_head_dim": rotated_dim,
            "qk_nope_head_dim": unrotated_dim,
            "v_head_dim": min(self.value_dim, 8),
            "head_dim": rotated_dim,  # transformers saves these two as well
            "qk_head_dim": unrotated_dim + rotated_dim,
        }

    def check(self, refuse: Callable[[str], Exception]) -> None:
        if self.num_kv_heads != self.num_heads:
            raise refuse(f"needs {self.num_heads} for num_key_value_heads, one for each head. Restore the model's own")
        super().check(refuse)


def _assemble_heads(
    q: Tensor, kv: Tensor, shared_key: Tensor, cos: Tensor, sin: Tensor, spec: LatentAttentionSpec
) -> tuple[Tensor, ...]:
    """To queries, keys and values, each [tokens, heads, head_dim]. All heads' keys end with the same rotated part."""

    def turned(x: Tensor) -> Tensor:
        return rotated(x.unflatten(2, (-1, 2)).mT.flatten(2) if spec.interleaved_rope else x, cos, sin)

    widths = [spec.unrotated_dim, spec.rope.head_dim]
    q, q_rotary = q.unflatten(1, (-1, sum(widths))).split(widths, dim=2)
    k, v = kv.unflatten(1, (q.shape[1], -1)).split([spec.unrotated_dim, spec.value_dim], dim=2)
    q = torch.cat([q, turned(q_rotary)], dim=2)
    k = torch.cat([k, turned(shared_key[:, None]).expand_as(q_rotary)], dim=2)
    return tuple(nn.functional.pad(x, (0, spec.head_dim - x.shape[2])) for x in (q, k, v))


class LatentAttention(Attention):
    spec: LatentAttentionSpec
    q_a_proj: Projection
    q_b_proj: Projection
    kv_a_proj_with_mqa: Projection
    kv_b_proj: nn.Module

    def __init__(self, spec: LatentAttentionSpec) -> None:
        super().__init__(spec)
        if spec.query_rank:
            self.q_a_layernorm = RMSNorm(spec.query_rank, _LATENT_NORM)
        self.kv_a_layernorm = RMSNorm(spec.kv_rank, _LATENT_NORM)
        self.assemble_heads = Kernel(_assemble_heads, varying=5)

    def forward(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        """From and to [tokens, hidden size]."""
        spec = self.spec
        if spec.query_rank:
            q = apply_projection(self.q_b_proj, self.q_a_layernorm(apply_projection(self.q_a_proj, x, inputs)), inputs)
        else:
            q = apply_projection(self.q_proj, x, inputs)
        compressed = apply_projection(self.kv_a_proj_with_mqa, x, inputs)
        latent, shared_key = compressed.split([spec.kv_rank, spec.rope.head_dim], dim=1)
        kv = apply_projection(self.kv_b_proj, self.kv_a_layernorm(latent), inputs)
        if isinstance(self.kv_b_proj, Splittable):  # as for its own input: every TP rank's heads use all tokens' keys
            shared_key = self.kv_b_proj.enter(shared_key)
        q, k, v = self.assemble_heads(q, kv, shared_key, *rotation(spec.rope, inputs), spec)
        mixed = self.mix(q, k, v, inputs)[..., : spec.value_dim]
        return apply_projection(self.o_proj, mixed.flatten(1), inputs)
