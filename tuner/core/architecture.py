"""A model's shape and behaviour, as read from its config.json. Nothing here imports torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What the decoder needs to know. It reads these fields, and never a family's name."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    tied_embeddings: bool
    norm_eps: float
    activation: str
    attention_bias: bool
    mlp_bias: bool
    attention_dropout: float
    rope: Mapping[str, Any]  # rope_type, rope_theta and the scaling's own keys

    # How other families differ from Llama.
    windows: tuple[int | None, ...] = ()  # by layer: how many tokens a query sees, its own included
    window_rope: Mapping[str, Any] | None = None  # in place of `rope` in the layers that have a window
    rotary_share: float = 1.0  # of each head, which RoPE turns
    qkv_bias: bool = False  # attention_bias, less the output projection's
    qk_norm: bool = False  # queries and keys are normalised per head, before RoPE
    attention_scale: float | None = None  # in place of head_dim ** -0.5
    attention_cap: float | None = None  # scores become cap * tanh(score / cap)
    logit_cap: float | None = None
    embedding_scale: float = 1.0
    norm_offset: float = 0.0  # added to every norm's weight
    output_norms: bool = False  # the outputs of attention and the MLP are normalised, as well as their inputs
    fused_weights: bool = False  # its files hold q, k and v as one matrix, and gate and up as another

    # What stands for "model." and "lm_head." in the class that config.json names, which may also have a vision tower.
    module_prefixes: tuple[str, str] = ("model.", "lm_head.")

    # Set where transformers runs the model. Of the other fields, only the sizes then mean anything.
    fallback: str | None = None  # what the decoder lacks
    counted_parameters: int = 0

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    @property
    def rotary_width(self) -> int:
        return int(self.head_dim * self.rotary_share)

    @property
    def long_from(self) -> int | None:
        """LongRoPE turns all of a sequence with this many inputs by other angles."""
        if self.rope.get("rope_type") != "longrope":
            return None
        return self.rope.get("original_max_position_embeddings", self.max_positions)

    @property
    def parameter_count(self) -> int:
        """The parameters of the matrices, which is close enough to size memory and disk."""
        attention = 2 * (self.heads + self.num_kv_heads) * self.head_dim
        embeddings = self.vocab_size * (1 if self.tied_embeddings else 2)
        estimate = self.hidden_size * (self.layers * (attention + 3 * self.intermediate_size) + embeddings)
        return self.counted_parameters or estimate
