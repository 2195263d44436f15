"""The one decoder, under Hugging Face's module names. Hidden states are [tokens, hidden size] throughout."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor, nn

from tuner.core.architecture import Architecture
from tuner.core.decode_cache import DecodeCache, Tier
from tuner.core.head import Head, Score
from tuner.core.images import is_vision_name
from tuner.core.layer_spec import FeedForwardSpec, LayerSpec
from tuner.core.model_inputs import ModelInputs
from tuner.core.ops.embedding import Embedding
from tuner.core.ops.output_layer import OutputLayer
from tuner.core.stage import Stage
from tuner.core.state_dict_adapter import TensorGroup
from tuner.errors import UserError
from tuner.models.attention import AttentionSpec
from tuner.models.delta_net.hybrid_cache import HybridCache
from tuner.models.delta_net.layer import GatedDeltaNetSpec
from tuner.models.kv_cache import SlotKVCache
from tuner.models.mlp import MLPSpec
from tuner.models.norm import NormSpec, RMSNorm
from tuner.models.router import number_routers
from tuner.models.vision.image_encoder import ImageEncoder
from tuner.models.vision.image_tokens import image_features, is_placeholder, with_gradients_for
from tuner.models.weight_names import TextNames, decoder_groups, fused_name, with_transposed_experts

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True, kw_only=True)
class DecoderArchitecture(Architecture):
    """The decoder reads these fields and the layers' specs, and never a family's name."""

    norm: NormSpec
    input_norms: bool = True  # the inputs of the mixer and the feed-forward are normalised
    output_norms: bool = False  # and their outputs
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what the mixer and the feed-forward add to the hidden states
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logit / cap)
    fused_weights: bool = False  # its files hold q, k and v as one matrix, and gate and up as another
    transposed_experts: bool = False  # its files may hold a stack of experts as [experts, in, out]
    untrained_prefixes: tuple[str, ...] = ()  # of tensors that its files may have, and that an export keeps unchanged

    @property
    def attentions(self) -> dict[int, AttentionSpec]:
        """By the number of their layer."""
        return {n: layer.mixer for n, layer in enumerate(self.layers) if isinstance(layer.mixer, AttentionSpec)}

    def with_attention(self, layers: Collection[int] | None = None, **changes: Any) -> Self:
        """A copy with other settings for attention, in these layers or in all."""
        changed = list(self.layers)
        for number, attention in self.attentions.items():
            if layers is None or number in layers:
                changed[number] = replace(changed[number], mixer=replace(attention, **changes))
        return replace(self, layers=tuple(changed))

    def with_windows(self, windows: Sequence[int | None]) -> Self:
        """A copy in which each layer's attention has its entry as a sliding window."""
        changed = list(self.layers)
        for number, attention in self.attentions.items():
            changed[number] = replace(changed[number], mixer=replace(attention, window=windows[number]))
        return replace(self, layers=tuple(changed))

    def with_window_rope(self, parameters: Mapping[str, Any]) -> Self:
        """A copy in which the layers with a sliding window have these RoPE parameters."""
        windowed = [number for number, attention in self.attentions.items() if attention.window]
        return self.with_attention(windowed, rope=replace(self.attentions[0].rope, parameters=parameters))

    def with_rope_axes(self, default_sections: Sequence[int]) -> Self:
        """A copy with M-RoPE, in which a picture's tokens have positions by time, row and column."""
        rope = next(iter(self.attentions.values())).rope if self.attentions else None
        if rope is None:
            return self
        sections = tuple(rope.parameters.get("mrope_section", default_sections))
        return self.with_attention(rope=replace(rope, axis_sections=sections))

    def with_mlp(self, **changes: Any) -> Self:
        """A copy with other settings for every MLP."""
        changed = list(self.layers)
        for number, layer in enumerate(self.layers):
            if isinstance(layer.feed_forward, MLPSpec):
                changed[number] = replace(layer, feed_forward=replace(layer.feed_forward, **changes))
        return replace(self, layers=tuple(changed))

    def with_feed_forward(self, feed_forward: FeedForwardSpec, layers: Collection[int] | None = None) -> Self:
        """A copy with another feed-forward, in these layers or in all."""
        changed = list(self.layers)
        for number in range(self.num_layers) if layers is None else layers:
            changed[number] = replace(changed[number], feed_forward=feed_forward)
        return replace(self, layers=tuple(changed))


class Block(nn.Module):
    """A token mixer and a feed-forward, each behind a norm."""

    def __init__(self, spec: LayerSpec, a: DecoderArchitecture) -> None:
        super().__init__()
        self._mixer_name, self._feed_forward_name = spec.mixer.module_name, spec.feed_forward.module_name
        self.add_module(self._mixer_name, spec.mixer.build())
        self.add_module(self._feed_forward_name, spec.feed_forward.build())
        self.input_layernorm = RMSNorm(a.hidden_size, a.norm) if a.input_norms else nn.Identity()
        self.post_attention_layernorm = RMSNorm(a.hidden_size, a.norm)
        self.output_norms = a.output_norms
        self.residual_scale = a.residual_scale
        if a.output_norms:
            self.pre_feedforward_layernorm = RMSNorm(a.hidden_size, a.norm) if a.input_norms else nn.Identity()
            self.post_feedforward_layernorm = RMSNorm(a.hidden_size, a.norm)

    def forward(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        """From and to [tokens, hidden size]."""
        # By name, because a recipe may have put modules of its own in their places.
        mixer, feed_forward = getattr(self, self._mixer_name), getattr(self, self._feed_forward_name)
        mixed = mixer(self.input_layernorm(x), inputs)
        if self.output_norms:  # Hugging Face gives post_attention_layernorm another place in these models
            x = x + self.post_attention_layernorm(mixed)
            return x + self.post_feedforward_layernorm(feed_forward(self.pre_feedforward_layernorm(x), inputs))
        x = x.add(mixed, alpha=self.residual_scale)
        return x.add(feed_forward(self.post_attention_layernorm(x), inputs), alpha=self.residual_scale)


class Body(nn.Module):
    """Only holds modules: the Decoder calls them, because a stage may lack any of them."""

    def __init__(self, a: DecoderArchitecture, block_class: Callable[..., Block]) -> None:
        super().__init__()
        self.embed_tokens = Embedding(a.vocab_size, a.hidden_size)
        self.layers = nn.ModuleList(block_class(spec, a) for spec in a.layers)
        self.norm = RMSNorm(a.hidden_size, a.norm)


class Decoder(Stage):
    architecture: DecoderArchitecture
    block_class: ClassVar[type[Block]] = Block

    def __init__(self, architecture: DecoderArchitecture) -> None:
        super().__init__(architecture)
        self.embedding_scale = architecture.embedding_scale
        self.logit_scale = architecture.logit_scale
        self._numbers = range(architecture.num_layers)  # of this stage's blocks
        self.model = Body(architecture, self.block_class)
        number_routers(self.model)
        self.lm_head = OutputLayer(architecture.hidden_size, architecture.vocab_size, cap=architecture.logit_cap)
        if architecture.tied_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(self, hidden: Tensor | None, inputs: ModelInputs, score: Score) -> Tensor:
        x = self.through_blocks(hidden, inputs)
        if not self.is_last:
            return x
        x = self.model.norm(x)
        return score(Head(self.lm_head, x if self.logit_scale == 1 else x * self.logit_scale, inputs))

    def through_blocks(self, hidden: Tensor | None, inputs: ModelInputs) -> Tensor:
        x = self.embed(inputs) if hidden is None else hidden
        deepstack: dict[int, Tensor] = {}  # by the block after which it is added
        if x.shape[1] > self.hidden_size:
            x, *columns = (each.contiguous() for each in x.split(self.hidden_size, dim=1))
            deepstack = dict(enumerate(columns, 0 if hidden is None else self._numbers.start))
        for number, block in enumerate(self.model.layers, self._numbers.start):
            x = block(x, inputs)
            if number in deepstack:
                x = x + deepstack[number]
        later = [] if self.is_last else [deepstack[number] for number in self._deepstack_numbers(self._numbers.stop)]
        return torch.cat([x, *later], dim=1) if later else x

    def embed(self, inputs: ModelInputs) -> Tensor:
        """Any deepstack features follow as further columns, which are zero for text."""
        x = self.model.embed_tokens(self.lookup_tokens(inputs))
        if self.embedding_scale != 1:
            # The scale is rounded to the weights' type first, as it was when these models were trained.
            x = x * torch.tensor(self.embedding_scale, dtype=x.dtype)
        return self._with_images(x, inputs) if self.architecture.has_tower else x

    def lookup_tokens(self, inputs: ModelInputs) -> Tensor:
        """The ids for the embedding tables, in which a placeholder need have no row."""
        if not inputs.batch.images:
            return inputs.tokens
        if not (self.architecture.has_tower and (vision := self.architecture.vision)):
            raise UserError(
                "The rows have images, but the model was built without its vision tower.\n"
                "Call tuner.apply_transforms(model, cfg, data), as `tune cp full_finetune_distributed .` shows."
            )
        return inputs.tokens.masked_fill(is_placeholder(inputs, vision.image_token_id), vision.lookup_token_id)

    def _with_images(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        assert self.architecture.vision
        x = with_gradients_for(x, [weight for _, weight in self.image_encoder.weights() if weight.requires_grad])
        found = image_features(self.image_encoder, inputs, self.architecture.vision.image_token_id, x)
        if deepstack := self._deepstack_numbers(0):
            x = nn.functional.pad(x, (0, len(deepstack) * self.hidden_size))
        return x.index_copy(0, found.rows, found.values) if found else x

    def _deepstack_numbers(self, boundary: int) -> range:
        """The blocks from number `boundary` on, after which the tower's features are added."""
        a = self.architecture
        return range(boundary, a.vision.deepstack_layers if a.vision and a.has_tower else 0)

    def received_width(self, sequence_parallel: int) -> int:
        return self.hidden_size * (1 + len(self._deepstack_numbers(self._numbers.start)))

    def sent_width(self, sequence_parallel: int) -> int:
        return self.hidden_size * (1 + len(self._deepstack_numbers(self._numbers.stop)))

    def add_tower(self) -> None:
        a = self.architecture
        if a.vision is None:
            return super().add_tower()
        if a.has_tower:
            return None
        if any(each.dropout and each.bidirectional_token is not None for each in a.attentions.values()):
            raise UserError(
                "The model's config.json has attention_dropout, which tune lacks within images. Set it to 0."
            )
        self.architecture = replace(a, has_tower=True)
        self.image_encoder = ImageEncoder(a.vision)
        for name, module in self.image_encoder.tower.modules.items():
            self.model.add_module(name, module.requires_grad_(False))

    def vision_part(self, name: str) -> str | None:
        if not (self.image_encoders() and is_vision_name(name)):
            return None
        projectors = tuple(f"model.{each}." for each in self.image_encoder.tower.projector_names)
        return "projector" if f"{name}.".startswith(projectors) else "tower"

    def image_encoders(self) -> Sequence[ImageEncoder]:
        return [self.image_encoder] if self.architecture.has_tower and self.is_first else []

    def settings_of(self, module: nn.Module) -> Mapping[str, Any]:
        settings = super().settings_of(module)
        if not type(module).__module__.startswith("transformers."):
            return settings
        # A tower's tensors and functions never compare equal, so only plain values count.
        return {key: value for key, value in settings.items() if isinstance(value, int | float | str)}

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.model.layers)

    def head_cost(self) -> int:
        return self.lm_head.weight.numel()

    def part(self, index: int, count: int, blocks: range) -> Stage:
        stage = _with_own_children(self)
        stage._index, stage._count, stage._numbers = index, count, blocks
        stage.model = _with_own_children(self.model)
        stage.model.layers = nn.ModuleList()
        for number in blocks:
            stage.model.layers.add_module(str(number), self.model.layers[number])
        if not stage.is_first:
            del stage.model.embed_tokens
        if not stage.is_first and self.architecture.has_tower:
            del stage.image_encoder
            for name in self.image_encoder.tower.modules:
                delattr(stage.model, name)
        if not stage.is_last:
            del stage.model.norm, stage.lm_head
        return stage

    def stored_groups(self, names: Collection[str], stored: Mapping[str, Any]) -> dict[str, TensorGroup]:
        forms = {
            f"model.layers.{number}.{name}": [[f"model.layers.{number}.{each}" for each in form] for form in candidates]
            for number, layer in enumerate(self.architecture.layers)
            for sublayer in layer.sublayers
            for name, candidates in sublayer.stored_forms().items()
        }
        constants = [f"model.{name}" for encoder in self.image_encoders() for name in encoder.stored_constants()]
        groups = decoder_groups([*names, *constants], stored, self.architecture.fused_weights, forms)
        return (
            with_transposed_experts(groups, stored, self.hidden_size)
            if self.architecture.transposed_experts
            else groups
        )

    def stray_tensors(self, unused: Collection[str], stored: Collection[str]) -> list[str]:
        text = TextNames.find(stored)
        kept = self.architecture.untrained_prefixes
        return [name for name in unused if (own := text.own(name)) is not None and not own.startswith(kept)]

    def hf_name(self, name: str) -> str:
        name = super().hf_name(name)
        return fused_name(name) if self.architecture.fused_weights else name

    def new_cache(self, tiers: Sequence[Tier], device: torch.device) -> DecodeCache:
        if any(isinstance(layer.mixer, GatedDeltaNetSpec) for layer in self.architecture.layers):
            return HybridCache(tiers, device)
        return SlotKVCache(tiers, device)


def _with_own_children(module: M) -> M:
    twin = copy.copy(module)
    vars(twin).update({name: copy.copy(value) for name, value in vars(module).items() if isinstance(value, dict | set)})
    return twin
