"""The Gated DeltaNet block: projections, a short convolution, the delta rule, and a gated norm."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tuner.core.hardware import hardware
from tuner.core.layer_spec import Feature, LinearSpec, MixerSpec, Shrinker
from tuner.core.mesh import Axis
from tuner.core.model_inputs import ModelInputs
from tuner.core.ops.kernels import Kernel
from tuner.core.ops.linear import Projection, apply_projection, project_together
from tuner.models.delta_net.causal_conv import CausalConv, conv_step
from tuner.models.delta_net.delta_rule import DeltaInputs, chunked_delta_rule, continue_delta_rule, delta_rule_step
from tuner.models.delta_net.fla_kernel import fla_delta_rule, fla_suits
from tuner.models.delta_net.head_split import HeadSplit
from tuner.models.delta_net.hybrid_cache import HybridCache
from tuner.models.delta_net.segment_tree import SegmentTree
from tuner.models.hf_config import NotNative

_STATE_ITEMSIZE = 4  # a state is always fp32


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNetSpec(MixerSpec):
    """Linear attention: all that a token sees of earlier ones is a state of fixed size."""

    kind = "Gated DeltaNet"
    module_name = "linear_attn"
    features = frozenset(Feature)

    num_key_heads: int
    num_value_heads: int
    key_head_dim: int
    value_head_dim: int
    conv_width: int
    norm_eps: float
    activation: str = "silu"  # after the convolution

    def build(self) -> nn.Module:
        return GatedDeltaNet(self)

    @property
    def value_heads_per_key(self) -> int:
        return self.num_value_heads // self.num_key_heads

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        """For each key head, with the value heads that it serves."""
        return self.key_head_dim, self.key_head_dim, self.value_heads_per_key * self.value_head_dim

    @property
    def conv_channels(self) -> int:
        return self.num_key_heads * sum(self.qkv_widths)

    @property
    def linears(self) -> Mapping[str, LinearSpec]:
        values, units = self.num_value_heads * self.value_head_dim, self.num_key_heads
        return {
            "in_proj_qkv": LinearSpec(self.hidden_size, self.conv_channels, "colwise", units=units),
            "in_proj_z": LinearSpec(self.hidden_size, values, "colwise", units=units),
            "in_proj_b": LinearSpec(self.hidden_size, self.num_value_heads, "colwise", units=units),
            "in_proj_a": LinearSpec(self.hidden_size, self.num_value_heads, "colwise", units=units),
            "out_proj": LinearSpec(values, self.hidden_size, "rowwise", units=units),
        }

    @property
    def flops_per_pair(self) -> Mapping[int | None, int]:
        # A token sees one thing, the state: three products with it forward, and six backward.
        return {1: 18 * self.num_value_heads * self.key_head_dim * self.value_head_dim}

    @property
    def max_tp(self) -> int:
        return self.num_key_heads

    def cache_bytes(self, tokens: int, tp: int, itemsize: int) -> int:
        state = self.key_head_dim * self.qkv_widths[2] * _STATE_ITEMSIZE
        return -(-self.num_key_heads // tp) * (state + (self.conv_width - 1) * sum(self.qkv_widths) * itemsize)

    def activation_values(self, cp: int) -> float:
        return 2 * self.conv_channels + 7 * self.num_value_heads * self.value_head_dim

    @property
    def sizes(self) -> Mapping[str, int]:
        return {"DeltaNet key heads": self.num_key_heads, "DeltaNet value heads": self.num_value_heads}

    def shrunk_config(self, config: Mapping[str, Any], shrinker: Shrinker) -> Mapping[str, Any]:
        return {
            "linear_key_head_dim": shrinker.size(self.key_head_dim, at_least=8),
            "linear_value_head_dim": shrinker.size(self.value_head_dim, at_least=8),
            # A small random head's output is often near zero, and its norm would then magnify rounding past any limit.
            "rms_norm_eps": max(self.norm_eps, 0.05),
        }

    def check(self, refuse: Callable[[str], Exception]) -> None:
        if self.activation not in ("silu", "swish"):
            raise NotNative(f"the activation {self.activation!r} in Gated DeltaNet")
        if self.num_value_heads % self.num_key_heads:
            raise refuse(
                f"has {self.num_value_heads} linear_num_value_heads, which its {self.num_key_heads} "
                "linear_num_key_heads do not divide"
            )


def _gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return hardware().rms_norm(x, weight, eps) * nn.functional.silu(gate)


class GatedNorm(nn.Module):
    """Normalises each head with the same weights. Unlike the family's other norms, it adds nothing to them."""

    acts_on_tp_share = True

    def __init__(self, head_dim: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(head_dim))
        self.eps = eps
        self.normalize = Kernel(_gated_norm, varying=2)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        """From and to [tokens, heads x head_dim]."""
        by_head = (each.reshape(-1, len(self.weight)) for each in (x, gate))
        return self.normalize(*by_head, self.weight, self.eps).view_as(gate)


class GatedDeltaNet(nn.Module):
    in_proj_qkv: Projection
    in_proj_z: Projection
    in_proj_b: Projection
    in_proj_a: Projection
    out_proj: Projection

    acts_on_tp_share = True  # of its own parameters, each rank uses its heads' entries
    fp32_parameters = ("A_log",)  # a rate's logarithm, which bf16 would round by up to 1% of the rate

    def __init__(self, spec: GatedDeltaNetSpec) -> None:
        super().__init__()
        self.spec = spec
        self.dt_bias = nn.Parameter(torch.empty(spec.num_value_heads))
        self.A_log = nn.Parameter(torch.empty(spec.num_value_heads))
        self.conv1d = CausalConv(spec.conv_channels, spec.conv_width)
        self.norm = GatedNorm(spec.value_head_dim, spec.norm_eps)
        for name, linear in spec.linears.items():
            self.add_module(name, Projection(**linear._asdict()))

    def forward(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        """From and to [tokens, hidden size]. In between, a rank has only its own heads."""
        spec, projections = self.spec, (self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a)
        split = HeadSplit(spec.num_key_heads, getattr(self.in_proj_qkv, "tp", Axis()), inputs.cp)
        qkv, gate, b, a = project_together(x, inputs, *projections)
        qkv = split.regroup_columns(qkv, spec.qkv_widths)
        if (cache := inputs.context.cache) is not None:
            assert isinstance(cache, HybridCache)
            mixed = self._continue(qkv, b, a, split, cache)
        elif (order := inputs.batch_order) is None:
            mixed = self._mix(qkv, b, a, split, _tree_of(inputs))
        else:
            widths = [*spec.qkv_widths, spec.value_heads_per_key, spec.value_heads_per_key]
            gathered = split.gather_tokens(torch.cat([qkv, b, a], dim=1), widths, order)
            qkv, b, a = gathered.split([split.own_heads * w for w in (sum(widths[:3]), *widths[3:])], dim=1)
            mixed = split.scatter_tokens(self._mix(qkv, b, a, split, _tree_of(inputs)), order)
        return apply_projection(self.out_proj, self.norm(mixed, gate), inputs)

    def _mix(self, qkv: Tensor, b: Tensor, a: Tensor, split: HeadSplit, tree: SegmentTree) -> Tensor:
        x = self._delta_inputs(self.conv1d(qkv, self._conv_weight(split), tree), b, a, split)
        kernel = fla_delta_rule if fla_suits(x) else chunked_delta_rule
        return kernel(x, tree).flatten(1)

    def _continue(self, qkv: Tensor, b: Tensor, a: Tensor, split: HeadSplit, cache: HybridCache) -> Tensor:
        """Generation. The prompts are computed first, since a single token may be the one that follows a prompt."""
        spec, weight, singles = self.spec, self._conv_weight(split), cache.singles
        state_shape = a.shape[1], spec.key_head_dim, spec.value_head_dim
        states, tails = cache.recurrence(self, state_shape, spec.conv_width - 1, qkv)
        parts = []
        if singles < len(qkv):
            prompts = cache.prompts(spec.conv_width - 1)
            extended = torch.cat([tails[prompts.slots].flatten(0, 1), qkv[singles:]])
            tails[prompts.slots] = extended[prompts.new_tails]
            convolved = self.conv1d(extended, weight, prompts.with_tails)[singles - len(qkv) :]
            x = self._delta_inputs(convolved, b[singles:], a[singles:], split)
            output, states[prompts.slots] = continue_delta_rule(x, prompts.tree, states[prompts.slots])
            parts.append(output)
        if singles:
            convolved = conv_step(qkv[:singles], weight, tails[:singles], cache.advances)
            x = self._delta_inputs(convolved, b[:singles], a[:singles], split)
            parts.insert(0, delta_rule_step(x, states[:singles], cache.advances))
        return torch.cat(parts).flatten(1)

    def _conv_weight(self, split: HeadSplit) -> Tensor:
        return split.own_rows(self.conv1d.weight.squeeze(1), self.spec.qkv_widths)

    def _delta_inputs(self, convolved: Tensor, b: Tensor, a: Tensor, split: HeadSplit) -> DeltaInputs:
        spec = self.spec
        q, k, v = convolved.split([split.own_heads * width for width in spec.qkv_widths], dim=1)
        log_rate, dt_bias = (split.own_rows(p, [spec.value_heads_per_key]) for p in (self.A_log, self.dt_bias))
        return DeltaInputs(
            q=q.unflatten(1, (-1, spec.key_head_dim)),
            k=k.unflatten(1, (-1, spec.key_head_dim)),
            v=v.unflatten(1, (-1, spec.value_head_dim)),
            log_decay=-log_rate.to(a.device).exp() * nn.functional.softplus(a.float() + dt_bias),  # it may be offloaded
            log_beta=nn.functional.logsigmoid(b.float()),
        )


def _tree_of(inputs: ModelInputs) -> SegmentTree:
    """The micro-batch's segments, and then all CP ranks' padding as one more."""
    if SegmentTree not in inputs.shared:
        lengths = [segment.length for segment in inputs.batch.segments]
        parents = [segment.parent for segment in inputs.batch.segments]
        if padding := len(inputs.tokens) * inputs.cp.size - sum(lengths):
            lengths, parents = [*lengths, padding], [*parents, -1]
        inputs.shared[SegmentTree] = SegmentTree(lengths, parents, inputs.tokens.device)
    return inputs.shared[SegmentTree]
