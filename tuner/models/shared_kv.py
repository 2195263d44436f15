"""Attention that hands its keys and values on to later layers, or uses an earlier layer's, as Gemma 4's does."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tuner.core.hardware import hardware
from tuner.core.layer_spec import LinearSpec
from tuner.core.model_inputs import ModelInputs
from tuner.core.ops.kernels import Kernel
from tuner.core.ops.linear import apply_projection, project_together
from tuner.models.attention import Attention, AttentionSpec
from tuner.models.norm import RMSNorm
from tuner.models.rope import rotated, rotation


@dataclass(frozen=True, kw_only=True)
class SharedKVAttentionSpec(AttentionSpec):
    """It needs `qk_norm`. Values are normalised too, without a weight."""

    values_from_keys: bool = False  # k_proj's output also makes the values, and there is no v_proj
    kv_source: int | None = None  # the layer whose keys and values several layers use, if this is one of those
    reuses_kv: bool = False  # it is not that layer itself, so it has no weights for keys and values

    def build(self) -> nn.Module:
        return SharedKVAttention(self)

    @property
    def linears(self) -> Mapping[str, LinearSpec]:
        linears = dict(super().linears)
        if self.reuses_kv:
            del linears["k_proj"]
        if self.reuses_kv or self.values_from_keys:
            del linears["v_proj"]
        return linears

    def cache_bytes(self, tokens: int, tp: int, itemsize: int) -> int:
        return 0 if self.reuses_kv else super().cache_bytes(tokens, tp, itemsize)


def _keys_and_values(k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
    v = hardware().rms_norm(v, v.new_ones(v.shape[-1]), eps)
    return torch.stack([rotated(k, cos, sin), v], dim=2)


class SharedKVAttention(Attention):
    spec: SharedKVAttentionSpec

    def __init__(self, spec: SharedKVAttentionSpec) -> None:
        super().__init__(spec)
        assert isinstance(self.q_norm, RMSNorm)
        self.q_norm.usual_values["weight"] = spec.head_dim**-0.5  # nothing else scales the scores
        if spec.reuses_kv:
            del self.k_norm
        if spec.kv_source is not None:
            self.q_proj.sharded_with = "Layers that share keys and values are sharded alike", spec.kv_source
        self.rotate = Kernel(rotated, varying=3)
        self.keys_and_values = Kernel(_keys_and_values, varying=4)

    @property
    def cache_key(self) -> Hashable:
        """Layers that share keys and values write the same ones to the same places."""
        return self if self.spec.kv_source is None else self.spec.kv_source

    def forward(self, x: Tensor, inputs: ModelInputs, kv: Tensor | None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """From and to [tokens, hidden size], and the keys and values that it used, [tokens, KV heads, 2, head_dim].

        A layer that reuses them is given `kv`, in which padding may follow this rank's heads.
        """
        spec, heads, angles = self.spec, (-1, self.spec.head_dim), rotation(self.spec.rope, inputs)
        assert spec.qk_norm is not None
        projections = [getattr(self, name) for name in ("q_proj", "k_proj", "v_proj") if hasattr(self, name)]
        projected = project_together(x, inputs, *projections)
        q = self.rotate(self.q_norm(projected[0]).unflatten(1, heads), *angles)
        if kv is None:
            k, v = self.k_norm(projected[1]).unflatten(1, heads), projected[-1].unflatten(1, heads)
            kv = self.keys_and_values(k, v, *angles, spec.qk_norm.eps)
        k, v = kv[:, : q.shape[1] * spec.num_kv_heads // spec.num_heads].unbind(2)
        return apply_projection(self.o_proj, self.mix(q, k, v, inputs).flatten(1), inputs), kv
