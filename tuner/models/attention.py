"""The attention block: projections, q/k norms, RoPE, and the keys that other ranks or a shared prefix hold."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tuner.core.dropout import Dropout
from tuner.core.hardware import hardware
from tuner.core.layer_spec import Feature, LinearSpec, MixerSpec, Shrinker
from tuner.core.mesh import Axis
from tuner.core.model_inputs import ModelInputs, Spans
from tuner.core.ops.collectives import gather_from_group
from tuner.core.ops.kernels import Kernel
from tuner.core.ops.linear import Projection, apply_projection, project_together
from tuner.core.ops.row_gather import gather_rows
from tuner.models import image_attention
from tuner.models.attention_kernels import AttentionDropout, attend, eager_attention
from tuner.models.flex_kernel import block_mask, can_flex, flex
from tuner.models.norm import AllHeadsNorm, HeadNorm, NormSpec
from tuner.models.rope import RopeSpec, rotate, rotation

# For each token. Past this, a shared prefix's keys are gathered again in the backward pass. A GPU must stay within
# its plan; on CPU that would cost more time than the memory is worth.
_MAX_KEYS_KEPT = {"cuda": 1.5, "cpu": 4}
# For each token, in one call. Flash attention's backward pass holds a gradient of each key for every query head.
_MAX_KEYS_AT_ONCE = {"cuda": 1.5, "cpu": float("inf")}


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(MixerSpec):
    """Causal softmax attention with grouped KV heads."""

    kind = "attention"
    module_name = "self_attn"
    features = frozenset(Feature)

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: RopeSpec
    qkv_bias: bool = False
    output_bias: bool = False
    dropout: float = 0.0
    window: int | None = None  # how many tokens a query sees, its own included
    qk_norm: NormSpec | None = None  # queries and keys are normalised per head, before RoPE
    qk_norm_spans_heads: bool = False  # or else all heads together
    rotates: bool = True  # without RoPE, a layer knows of positions only through the causal mask
    query_growth: float = 0.0  # queries grow by this times log(1 + the multiples of RoPE's original length passed)
    output_gate: bool = False  # in q_proj, each head's query is followed by a gate, whose sigmoid scales its output
    scale: float | None = None  # in place of head_dim ** -0.5
    softcap: float | None = None  # scores become softcap * tanh(score / softcap)
    sinks: bool = False  # each head's softmax has one more score, a trained one, which belongs to no key
    bidirectional_token: int | None = None  # the placeholder, if a picture's tokens also see its later ones

    def build(self) -> nn.Module:
        return Attention(self)

    @property
    def q_proj_width(self) -> int:
        """For each head."""
        return 2 * self.head_dim if self.output_gate else self.head_dim

    @property
    def linears(self) -> Mapping[str, LinearSpec]:
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        units = self.num_kv_heads  # a KV head and its query heads stay on one rank
        return {
            "q_proj": LinearSpec(self.hidden_size, self.num_heads * self.q_proj_width, "colwise", self.qkv_bias, units),
            "k_proj": LinearSpec(self.hidden_size, keys, "colwise", self.qkv_bias, units),
            "v_proj": LinearSpec(self.hidden_size, keys, "colwise", self.qkv_bias, units),
            "o_proj": LinearSpec(queries, self.hidden_size, "rowwise", self.output_bias, units),
        }

    @property
    def flops_per_pair(self) -> Mapping[int | None, int]:
        return {self.window: 12 * self.num_heads * self.head_dim}  # two products forward and four backward

    @property
    def max_tp(self) -> int:
        return self.num_kv_heads

    def cache_bytes(self, tokens: int, tp: int, itemsize: int) -> int:
        return 2 * tokens * -(-self.num_kv_heads // tp) * self.head_dim * itemsize

    @property
    def long_from(self) -> int | None:
        return self.rope.original_max_positions if self.rope.is_longrope else None

    def activation_values(self, cp: int) -> float:
        gathered = self.num_kv_heads * cp * self.head_dim  # a CP rank has all keys and values
        return 2 * (self.num_heads * self.q_proj_width + gathered)

    @property
    def sizes(self) -> Mapping[str, int]:
        return {"heads": self.num_heads, "KV heads": self.num_kv_heads, "head size": self.head_dim}

    def shrunk_config(self, config: Mapping[str, Any], shrinker: Shrinker) -> Mapping[str, Any]:
        rope_fixes_head_dim = {"short_factor", "partial_rotary_factor"} & self.rope.parameters.keys()
        changes = {
            "hidden_size": shrinker.size(self.hidden_size, at_least=32, step=self.num_heads),
            "head_dim": self.head_dim if rope_fixes_head_dim else shrinker.size(self.head_dim, at_least=8, step=2),
        }
        if self.window or config.get("sliding_window"):
            changes["sliding_window"] = shrinker.window
        return changes

    def check(self, refuse: Callable[[str], Exception]) -> None:
        rope, pairs = self.rope.parameters, self.rope.width // 2
        if self.num_heads % self.num_kv_heads:
            raise refuse(f"has {self.num_heads} heads, which its {self.num_kv_heads} KV heads do not divide")
        if self.rope.partial_factor != self.rope.share:
            raise refuse("has a partial_rotary_factor, which this family does not use. Remove it")
        if self.rope.is_longrope and not len(rope["short_factor"]) == len(rope["long_factor"]) == pairs:
            raise refuse(f"needs {pairs} numbers in each of short_factor and long_factor. Restore the model's own")


class Attention(nn.Module):
    q_proj: Projection
    k_proj: Projection
    v_proj: Projection
    o_proj: Projection
    sinks: nn.Parameter | None
    acts_on_tp_share = True  # every TP rank has all the sinks, and uses its own heads'

    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__()
        self.spec = spec
        for name, linear in spec.linears.items():
            self.add_module(name, Projection(**linear._asdict()))
        if spec.qk_norm and spec.qk_norm_spans_heads:
            self.q_norm: nn.Module = AllHeadsNorm(spec.num_heads * spec.head_dim, spec.qk_norm)
            self.k_norm: nn.Module = AllHeadsNorm(spec.num_kv_heads * spec.head_dim, spec.qk_norm)
        elif spec.qk_norm:
            self.q_norm = HeadNorm(spec.head_dim, spec.qk_norm)
            self.k_norm = HeadNorm(spec.head_dim, spec.qk_norm)
        self.register_parameter("sinks", nn.Parameter(torch.empty(spec.num_heads)) if spec.sinks else None)
        self.dropout = Dropout(spec.dropout)
        self.scale = spec.scale or spec.head_dim**-0.5
        self.window = spec.window
        self.rotate = Kernel(rotate, varying=4)

    def forward(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        """From and to [tokens, hidden size]. In between, a TP rank has only its own heads."""
        spec = self.spec
        q, k, v = project_together(x, inputs, self.q_proj, self.k_proj, self.v_proj)
        if spec.output_gate:
            q, gate = q.unflatten(1, (-1, 2, spec.head_dim)).unbind(2)
        q, k = self._positioned(*self._normalized(q.flatten(1), k), inputs)  # [tokens, heads, head_dim]
        mixed = self.mix(q, k, v.view_as(k), inputs)
        if spec.output_gate:
            mixed = mixed * gate.sigmoid()
        return apply_projection(self.o_proj, mixed.flatten(1), inputs)

    def mix(self, q: Tensor, k: Tensor, v: Tensor, inputs: ModelInputs) -> Tensor:
        """Attend to these keys and to those that the cache or other ranks hold. Each is [tokens, heads, head_dim]."""
        if inputs.context.cache is not None:
            mixed = inputs.context.cache.attend(self, q, k, v)
        elif inputs.spans.key_index is None:
            mixed = self._attend(q, k, v, inputs.spans, inputs)
        else:
            # The collective stays outside the checkpoint, which only some ranks may take.
            pairs = gather_from_group(torch.stack([k, v], dim=1), inputs.cp)
            mixed = self._attend_to_gathered(q, pairs, inputs.spans, inputs)
            k, v = pairs.unbind(1)
        return self._within_images(mixed, q, k, v, inputs) if inputs.batch.images else mixed

    @property
    def cache_key(self) -> Hashable:
        """Names its keys and values in a cache."""
        return self

    def own_sinks(self, head_count: int) -> Tensor | None:
        """Those of this rank's heads, in fp32. The heads that pad the last ranks get zeros."""
        if self.sinks is None:
            return None
        padded = nn.functional.pad(self.sinks.float(), (0, self._tp.size * head_count - len(self.sinks)))
        return padded.chunk(self._tp.size)[self._tp.rank]

    @property
    def _tp(self) -> Axis:
        return getattr(self.o_proj, "tp", Axis())

    def _normalized(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if not self.spec.qk_norm:
            return q, k
        if self.spec.qk_norm_spans_heads:
            return self.q_norm(q, self._tp), self.k_norm(k, self._tp)
        return self.q_norm(q), self.k_norm(k)

    def _positioned(self, q: Tensor, k: Tensor, inputs: ModelInputs) -> tuple[Tensor, Tensor]:
        """From [tokens, heads x head_dim] to [tokens, heads, head_dim]."""
        spec = self.spec
        if spec.query_growth:
            passed = inputs.position_ids[:, None] // spec.rope.original_max_positions
            q = q * (1 + spec.query_growth * passed.log1p()).to(q.dtype)
        if not spec.rotates:
            return q.unflatten(1, (-1, spec.head_dim)), k.unflatten(1, (-1, spec.head_dim))
        return self.rotate(q, k, *rotation(spec.rope, inputs), spec.head_dim)

    def _within_images(self, causal: Tensor, q: Tensor, k: Tensor, v: Tensor, inputs: ModelInputs) -> Tensor:
        """`k` and `v` are all context-parallel ranks'. With a cache, each segment is one of its runs."""
        if self.spec.bidirectional_token is None:
            return causal
        queries = image_attention.image_queries(inputs, self.spec.bidirectional_token)
        if not queries.blocks:
            return causal
        if cache := inputs.context.cache:
            seen = [(block.segment, image_attention.seen_positions(block, self.window)) for block in queries.blocks]
            k, v = cache.keys_of(self, seen)
        else:
            index = image_attention.key_index(inputs, queries.blocks, self.window)
            k, v = gather_rows(k, index), gather_rows(v, index)
        return image_attention.attend_within_images(causal, q, k, v, queries, self.scale, self.window)

    def _attend_to_gathered(self, q: Tensor, pairs: Tensor, spans: Spans, inputs: ModelInputs) -> Tensor:
        """`pairs` is [all ranks' tokens, 2, KV heads, head_dim]. Rows that share a prefix each take a copy of it."""
        kind, keys = hardware().kind(q.device), sum(spans.key_lengths)
        if keys <= _MAX_KEYS_KEPT[kind] * len(pairs):
            return self._gather_and_attend(q, pairs, spans, inputs)
        recomputed = partial(checkpoint, self._gather_and_attend, use_reentrant=False, preserve_rng_state=False)
        max_keys = _MAX_KEYS_AT_ONCE[kind] * len(pairs)
        if keys <= max_keys or self.dropout.p:  # dropout finds its masks by a query's place among all
            return recomputed(q, pairs, spans, inputs)
        groups = _once(inputs, spans, "groups", lambda: spans.in_groups(max_keys))
        pairs = pairs.float()  # so that the groups' gradients are summed in fp32
        queries = q.split([sum(group.query_lengths) for group in groups])
        return torch.cat([recomputed(own, pairs, group, inputs) for own, group in zip(queries, groups, strict=True)])

    def _gather_and_attend(self, q: Tensor, pairs: Tensor, spans: Spans, inputs: ModelInputs) -> Tensor:
        assert spans.key_index is not None
        k, v = gather_rows(pairs, spans.key_index).to(q.dtype).unbind(1)
        return self._attend(q, k, v, spans, inputs)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, spans: Spans, inputs: ModelInputs) -> Tensor:
        cap, sinks = self.spec.softcap, self.own_sinks(q.shape[1])
        attention_dropout = self._attention_dropout(q.shape[1], inputs) if self.training and self.dropout.p else None
        if not (cap or attention_dropout) and sinks is None:
            return attend(q, k, v, spans, self.scale, self.window)
        may_compile = self.rotate.compiled
        if may_compile and not attention_dropout and can_flex(q, k, self.scale, self.window, cap, self.spec.sinks):
            mask = _once(inputs, spans, ("mask", self.window), lambda: block_mask(spans, self.window, q.device))
            return flex(q, k, v, mask, self.scale, cap, sinks)
        return eager_attention(q, k, v, spans, self.scale, self.window, cap, attention_dropout, sinks)

    def _attention_dropout(self, head_count: int, inputs: ModelInputs) -> AttentionDropout:
        first_head = self._tp.rank * head_count
        heads = torch.arange(first_head, first_head + head_count, device=inputs.tokens.device)
        keys = inputs.token_keys(self.dropout._name)
        return lambda tokens, key_count: (
            self.dropout.attention_mask(keys[tokens], heads, key_count) / (1 - self.dropout.p)
        )


def _once(inputs: ModelInputs, spans: Spans, name: object, make: Callable[[], Any]) -> Any:
    """What all blocks derive alike from the spans. Those are kept with it, so that no others can get their id."""
    if (key := (name, id(spans))) not in inputs.shared:
        inputs.shared[key] = make(), spans
    return inputs.shared[key][0]
