"""A decoder whose blocks get more than the hidden states, as Gemma 4's do.

Each block may get an embedding of its own for every token, and the keys and values of an earlier block. They are
arguments and results of the blocks, so that FSDP and activation checkpointing see them. Between pipeline stages they
travel as further columns beside the hidden states.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tuner.core.hardware import hardware
from tuner.core.layer_spec import LayerSpec, LinearSpec, Routing, Shrinker
from tuner.core.model_inputs import ModelInputs
from tuner.core.ops.collectives import own_rows
from tuner.core.ops.embedding import Embedding
from tuner.core.ops.linear import Projection, apply_projection
from tuner.core.stage import Stage
from tuner.models.decoder import Block, Decoder, DecoderArchitecture
from tuner.models.mlp import gated
from tuner.models.moe import MoESpec
from tuner.models.norm import RMSNorm
from tuner.models.router import Router
from tuner.models.shared_kv import SharedKVAttentionSpec
from tuner.models.vision.image_tokens import is_placeholder


@dataclass(frozen=True, kw_only=True)
class ExpertsBesideMLPSpec(MoESpec):
    """The shared expert is the block's MLP. The block itself holds the router and the routed experts."""

    def build(self) -> nn.Module:
        assert self.shared is not None
        return self.shared.mlp.build()

    @property
    def linears(self) -> Mapping[str, LinearSpec]:
        assert self.shared is not None
        return self.shared.mlp.linears

    @property
    def routing(self) -> Routing:
        return super().routing._replace(router_module="router")

    def stored_forms(self) -> Mapping[str, Sequence[Sequence[str]]]:
        return {}


@dataclass(frozen=True, kw_only=True)
class LinkedArchitecture(DecoderArchitecture):
    """Every token mixer is a `SharedKVAttentionSpec`."""

    per_layer_size: int  # the width of each block's own embedding, or 0 without any
    per_layer_vocab_size: int
    per_layer_activation: str

    @property
    def mixers(self) -> list[SharedKVAttentionSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, SharedKVAttentionSpec)]

    @property
    def can_skip_blocks(self) -> bool:
        return not any(mixer.reuses_kv for mixer in self.mixers)

    @property
    def parameter_count(self) -> int:
        return super().parameter_count + 3 * self.num_layers * self.per_layer_size * self.hidden_size

    @property
    def table_parameter_count(self) -> int:
        return super().table_parameter_count + self.per_layer_vocab_size * self.num_layers * self.per_layer_size

    def kv_sources_across(self, boundary: int) -> list[int]:
        """The blocks before number `boundary` whose keys and values are used from there on."""
        sources = {mixer.kv_source for mixer in self.mixers[boundary:]}
        return [number for number in range(boundary) if number in sources]

    def shrunk_config(self, config: Mapping[str, Any], shrinker: Shrinker) -> dict[str, Any]:
        """The last layer has full attention, and so the sizes that config.json calls global."""
        mixers, small = self.mixers[: config["num_hidden_layers"]], super().shrunk_config(config, shrinker)
        small.pop("per_layer_config", None)
        return small | {
            "head_dim": shrinker.size(mixers[0].head_dim, at_least=8, step=2),
            "global_head_dim": shrinker.size(self.mixers[-1].head_dim, at_least=16, step=2),
            "num_global_key_value_heads": self.mixers[-1].num_kv_heads,
            "num_kv_shared_layers": sum(mixer.reuses_kv for mixer in mixers),
            "hidden_size_per_layer_input": self.per_layer_size and shrinker.size(self.per_layer_size, at_least=8),
            "vocab_size_per_layer_input": config["vocab_size"],
        }


class ScaledRouter(nn.Module):
    """A router that normalises and scales its own input, and has a trained factor for each expert's weight."""

    usual_values: Mapping[str, float] = {"scale": 1.0, "per_expert_scale": 1.0}

    def __init__(self, spec: MoESpec, eps: float) -> None:
        super().__init__()
        self.proj = Router(spec.hidden_size, spec.router, is_bare_weight=False)
        self.scale = nn.Parameter(torch.empty(spec.hidden_size))
        self.per_expert_scale = nn.Parameter(torch.empty(spec.router.num_experts))
        self.eps = eps

    def route(self, x: Tensor, inputs: ModelInputs) -> tuple[Tensor, Tensor]:
        """As `Router.route`."""
        chosen, weights = self.proj.route(hardware().rms_norm(x, self.scale, self.eps) * x.shape[1] ** -0.5, inputs)
        return chosen, weights * self.per_expert_scale.float()[chosen]


class LinkedBlock(Block):
    self_attn: Callable[..., tuple[Tensor, Tensor]]
    mlp: nn.Module
    layer_scalar: Tensor
    usual_values: Mapping[str, float] = {"layer_scalar": 1.0}

    def __init__(self, spec: LayerSpec, a: LinkedArchitecture) -> None:
        super().__init__(spec, a)
        assert isinstance(spec.mixer, SharedKVAttentionSpec)
        self.hands_on_kv = spec.mixer.kv_source is not None and not spec.mixer.reuses_kv
        self.register_buffer("layer_scalar", torch.empty(1))
        if a.per_layer_size:
            self.per_layer_activation = a.per_layer_activation
            self.per_layer_input_gate = Projection(a.hidden_size, a.per_layer_size, style="replicate")
            self.per_layer_projection = Projection(a.per_layer_size, a.hidden_size, style="replicate")
            self.post_per_layer_input_norm = RMSNorm(a.hidden_size, a.norm)
        if isinstance(spec.feed_forward, ExpertsBesideMLPSpec):
            self.router = ScaledRouter(spec.feed_forward, a.norm.eps)
            self.experts = spec.feed_forward.build_experts()
            self.post_feedforward_layernorm_1 = RMSNorm(a.hidden_size, a.norm)
            self.post_feedforward_layernorm_2 = RMSNorm(a.hidden_size, a.norm)
            self.pre_feedforward_layernorm_2 = RMSNorm(a.hidden_size, a.norm)
        # A rehearsal needs most of the blocks, to reach those that reuse keys and values, so each must add little.
        for name in ("post_attention_layernorm", "post_feedforward_layernorm", "post_per_layer_input_norm"):
            if norm := getattr(self, name, None):
                norm.usual_values["weight"] = 1 / a.num_layers

    def forward(  # type: ignore[override]
        self, x: Tensor, inputs: ModelInputs, per_layer_input: Tensor | None, kv: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """From and to [tokens, hidden size]. It also returns its keys and values, if later blocks use them."""
        mixed, kv = self.self_attn(self.input_layernorm(x), inputs, kv)
        x = x + self.post_attention_layernorm(mixed)
        x = x + self.post_feedforward_layernorm(self._feed_forward(x, inputs))
        if per_layer_input is not None:
            gate = apply_projection(self.per_layer_input_gate, x, inputs)
            chosen = gated(gate, per_layer_input, self.per_layer_activation)
            x = x + self.post_per_layer_input_norm(apply_projection(self.per_layer_projection, chosen, inputs))
        return x * self.layer_scalar.to(x.dtype), kv if self.hands_on_kv else None

    def _feed_forward(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        dense = self.mlp(self.pre_feedforward_layernorm(x), inputs)
        if not hasattr(self, "experts"):
            return dense
        routed = self.experts(self.pre_feedforward_layernorm_2(x), *self.router.route(x, inputs))
        return self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(routed)


class LinkedDecoder(Decoder):
    architecture: LinkedArchitecture
    block_class = LinkedBlock

    def __init__(self, a: LinkedArchitecture) -> None:
        super().__init__(a)
        if a.per_layer_size:
            width = a.num_layers * a.per_layer_size
            self.model.embed_tokens_per_layer = Embedding(a.per_layer_vocab_size, width)
            self.model.per_layer_model_projection = Projection(a.hidden_size, width, style="replicate")
            self.model.per_layer_projection_norm = RMSNorm(a.per_layer_size, a.norm)

    def through_blocks(self, hidden: Tensor | None, inputs: ModelInputs) -> Tensor:
        shared: dict[int, Tensor] = {}  # keys and values, by the block that made them
        if hidden is None:
            x = self.embed(inputs)
            per_layer = self._per_layer_inputs(x, inputs)
        else:
            x, per_layer, shared = self._unpacked(hidden, inputs)
        mixers = self.architecture.mixers
        for number, block in zip(self._numbers, self.model.layers, strict=True):
            source = mixers[number].kv_source if mixers[number].reuses_kv else None
            x, kv = block(x, inputs, per_layer.pop(number, None), None if source is None else shared[source])
            if kv is not None:
                shared[number] = kv
        return x if self.is_last else self._packed(x, per_layer, shared, inputs)

    def received_width(self, sequence_parallel: int) -> int:
        return sum(self._column_widths(self._numbers.start, sequence_parallel))

    def sent_width(self, sequence_parallel: int) -> int:
        return sum(self._column_widths(self._numbers.stop, sequence_parallel))

    def part(self, index: int, count: int, blocks: range) -> Stage:
        stage: Any = super().part(index, count, blocks)
        if self.architecture.per_layer_size and not stage.is_first:
            del stage.model.embed_tokens_per_layer, stage.model.per_layer_model_projection
            del stage.model.per_layer_projection_norm
        return stage

    def _per_layer_inputs(self, x: Tensor, inputs: ModelInputs) -> dict[int, Tensor]:
        """By the number of the block, [tokens, per-layer size]: a token's own, and a projection of its embedding."""
        body: Any = self.model
        if not (size := self.architecture.per_layer_size):
            return {}
        looked_up = body.embed_tokens_per_layer(self.lookup_tokens(inputs)) * torch.tensor(size**0.5, dtype=x.dtype)
        if inputs.batch.images and (vision := self.architecture.vision):  # the padding token's row never trains
            in_picture = own_rows(is_placeholder(inputs, vision.image_token_id), inputs.sequence_parallel)
            looked_up = looked_up.detach().where(in_picture[:, None], looked_up)
        projected = apply_projection(body.per_layer_model_projection, x, inputs) * x.shape[1] ** -0.5
        projected = body.per_layer_projection_norm(projected.unflatten(1, (-1, size))).flatten(1)
        return dict(enumerate(((projected + looked_up) * 2**-0.5).split(size, dim=1)))

    def _per_layer_numbers(self, boundary: int) -> range:
        return range(boundary, self.architecture.num_layers) if self.architecture.per_layer_size else range(0)

    def _kv_shapes(self, boundary: int, sequence_parallel: int) -> dict[int, tuple[int, int, int]]:
        """One token's keys and values on their way, by the block that made them.

        Under sequence parallelism a rank has its share of the heads. Otherwise that depends on the TP plan, which a
        stage that only passes them on can't see, so there is room for all heads.
        """
        mixers = {number: self.architecture.mixers[number] for number in self.architecture.kv_sources_across(boundary)}
        return {n: (-(-mixer.num_kv_heads // sequence_parallel), 2, mixer.head_dim) for n, mixer in mixers.items()}

    def _column_widths(self, boundary: int, sequence_parallel: int) -> list[int]:
        """Of what reaches block number `boundary`: hidden states, per-layer inputs, then keys and values.

        Sequence parallelism splits the tokens of the first two and not of the last, so several fill one row.
        """
        per_layer = [self.architecture.per_layer_size] * len(self._per_layer_numbers(boundary))
        shapes = self._kv_shapes(boundary, sequence_parallel).values()
        return [self.hidden_size, *per_layer, *(sequence_parallel * torch.Size(shape).numel() for shape in shapes)]

    def _packed(
        self, x: Tensor, per_layer: dict[int, Tensor], shared: dict[int, Tensor], inputs: ModelInputs
    ) -> Tensor:
        columns = [x, *(per_layer[number] for number in self._per_layer_numbers(self._numbers.stop))]
        for source, (heads, _, _) in self._kv_shapes(self._numbers.stop, inputs.sequence_parallel.size).items():
            kv = shared[source]
            columns.append(nn.functional.pad(kv, (0, 0, 0, 0, 0, heads - kv.shape[1])).reshape(len(x), -1))
        return torch.cat(columns, dim=1)

    def _unpacked(self, received: Tensor, inputs: ModelInputs) -> tuple[Tensor, dict[int, Tensor], dict[int, Tensor]]:
        boundary, sequence_parallel = self._numbers.start, inputs.sequence_parallel.size
        columns = iter(received.split(self._column_widths(boundary, sequence_parallel), dim=1))
        x = next(columns).contiguous()
        per_layer = {number: next(columns) for number in self._per_layer_numbers(boundary)}
        shapes = self._kv_shapes(boundary, sequence_parallel)
        return (
            x,
            per_layer,
            {source: next(columns).reshape(-1, *shape).contiguous() for source, shape in shapes.items()},
        )
