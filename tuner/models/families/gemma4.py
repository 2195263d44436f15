"""Google's Gemma 4, whose sizes differ in which of its parts they have."""

from dataclasses import replace
from typing import Any

from tuner.core.layer_spec import FeedForwardSpec, LayerSpec
from tuner.models.decoder import DecoderArchitecture
from tuner.models.families.llama import llama
from tuner.models.families.vision import with_vision
from tuner.models.hf_config import HFConfig, NotNative
from tuner.models.linked_decoder import ExpertsBesideMLPSpec, LinkedArchitecture
from tuner.models.mlp import MLPSpec
from tuner.models.moe import SharedExpertSpec, moe_from_config
from tuner.models.shared_kv import SharedKVAttentionSpec

# What transformers takes for a key that is absent.
_GEMMA4 = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 256,
}
_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def gemma4_text(hf: HFConfig) -> DecoderArchitecture:
    """Gemma 3 with plain norms and wider global heads. By size, also per-layer embeddings, shared KV or experts."""
    activation = hf.get("hidden_activation", "gelu_pytorch_tanh")
    hf = hf.with_values({**_GEMMA4, **hf.values, "hidden_act": activation, "mlp_bias": False})
    a = llama(hf.with_values({**hf.values, "rope_parameters": None, "rope_scaling": None}))
    mixers = _sharing_kv(hf, _attentions(hf, a))
    layers = tuple(LayerSpec(mixer, _feed_forward(hf, mixer.reuses_kv)) for mixer in mixers)
    # The published files still have weights for keys and values in the layers that make none.
    reusing = [number for number, mixer in enumerate(mixers) if mixer.reuses_kv]
    unused = tuple(f"model.layers.{number}.self_attn.{start}" for number in reusing for start in ("k_", "v_"))
    a = replace(a, layers=layers, untrained_prefixes=unused, output_norms=True, embedding_scale=a.hidden_size**0.5)
    a = replace(a, logit_cap=hf.get("final_logit_softcapping"))
    size = hf.size("hidden_size_per_layer_input") if hf.get("hidden_size_per_layer_input") else 0
    vocab_size = hf.size("vocab_size_per_layer_input", 262144) if size else 0
    if size and vocab_size < a.vocab_size:
        raise hf.refuse(f"has per-layer embeddings for {vocab_size} of its {a.vocab_size} tokens. Restore its own")
    per_layer: dict[str, Any] = {"per_layer_size": size, "per_layer_vocab_size": vocab_size}
    return LinkedArchitecture(**vars(a), **per_layer, per_layer_activation=activation)


def gemma4(hf: HFConfig) -> DecoderArchitecture:
    """A Gemma 4 that also sees. In some sizes, a picture's tokens all attend to each other in the windowed layers."""
    text = hf.with_values(hf.get("text_config", {}))
    a = replace(gemma4_text(text), tied_embeddings=hf.get("tie_word_embeddings", True))
    a = with_vision(a, hf, 258880, lookup_token_id=text.get("pad_token_id", 0))
    if not a.vision or text.get("use_bidirectional_attention") != "vision":
        return a
    windowed = [number for number, attention in a.attentions.items() if attention.window]
    return a.with_attention(windowed, bidirectional_token=a.vision.image_token_id)


def _attentions(hf: HFConfig, a: DecoderArchitecture) -> list[SharedKVAttentionSpec]:
    """Each layer's. The last has full attention whatever `layer_types` says, as in transformers."""
    windows = (*hf.windows([(number + 1) % 6 != 0 for number in range(a.num_layers)])[:-1], None)
    usual = replace(SharedKVAttentionSpec(**vars(a.attentions[0])), qk_norm=a.norm, scale=1.0)

    def of_type(layer_type: str, sizes: HFConfig, **changes: Any) -> SharedKVAttentionSpec:
        if not (section := hf.get("rope_parameters", _ROPE).get(layer_type)):
            raise hf.refuse(f"has no section for {layer_type} in rope_parameters. Restore the model's own")
        head_dim, parameters = sizes.size("head_dim"), hf.with_values({"rope_parameters": section}).rope()
        rope = replace(usual.rope, parameters=parameters, head_dim=head_dim)
        return replace(usual, head_dim=head_dim, num_kv_heads=sizes.size("num_key_value_heads"), rope=rope, **changes)

    global_sizes = hf.with_values({**hf.values, **_global_sizes(hf, windows)})
    full = of_type("full_attention", global_sizes, values_from_keys=hf.get("attention_k_eq_v", False))
    return [of_type("sliding_attention", hf, window=window) if window else full for window in windows]


def _global_sizes(hf: HFConfig, windows: tuple[int | None, ...]) -> dict[str, Any]:
    """The keys in which full attention differs. transformers saves them for each layer, and Google once for all."""
    by_layer, head_dim = hf.get("per_layer_config", {}), hf.size("global_head_dim", 512)
    kv_heads = hf.get("num_global_key_value_heads")
    if "per_layer_config" not in hf.values:
        has_own_heads = hf.get("attention_k_eq_v", False) and kv_heads is not None
        return {"head_dim": head_dim, "num_key_value_heads": kv_heads} if has_own_heads else {"head_dim": head_dim}
    by_layer = {str(number).lstrip("0") or "0": sizes for number, sizes in by_layer.items() if sizes}
    sizes = by_layer.get(str(len(windows) - 1), {})
    alike = {str(number): sizes for number, window in enumerate(windows) if sizes and not window}
    if by_layer != alike or not isinstance(sizes, dict) or sizes.keys() - {"head_dim", "num_key_value_heads"}:
        raise NotNative("per_layer_config")
    return sizes


def _sharing_kv(hf: HFConfig, mixers: list[SharedKVAttentionSpec]) -> list[SharedKVAttentionSpec]:
    """Each of the last layers uses the keys and values of the latest layer of its type that makes any."""
    count = hf.size("num_kv_shared_layers") if hf.get("num_kv_shared_layers") else 0
    first, mixers = max(len(mixers) - count, 0), list(mixers)
    sources = {mixer.window: number for number, mixer in enumerate(mixers[:first])}
    for number in range(first, len(mixers)):
        if (source := sources.get(mixers[number].window)) is None:
            raise hf.refuse(
                f"has {count} for num_kv_shared_layers, which leaves no layer to make the keys and values of layer "
                f"{number}. Restore the model's own"
            )
        mixers[source] = replace(mixers[source], kv_source=source)
        mixers[number] = replace(mixers[number], kv_source=source, reuses_kv=True)
    return mixers


def _feed_forward(hf: HFConfig, reuses_kv: bool) -> FeedForwardSpec:
    width = hf.size("intermediate_size") * (2 if hf.get("use_double_wide_mlp", False) and reuses_kv else 1)
    mlp = MLPSpec(hidden_size=hf.size("hidden_size"), intermediate_size=width, activation=hf.get("hidden_act"))
    if not hf.get("enable_moe_block", False):
        return mlp
    moe = replace(moe_from_config(hf), shared=SharedExpertSpec(mlp=mlp, width_key="intermediate_size"))
    return ExpertsBesideMLPSpec(**vars(moe))


FAMILIES = (gemma4_text, gemma4)
