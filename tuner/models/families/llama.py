"""Llama, from which the other families state their differences."""

from tuner.core.layer_spec import LayerSpec
from tuner.models.attention import AttentionSpec
from tuner.models.decoder import DecoderArchitecture
from tuner.models.hf_config import HFConfig
from tuner.models.mlp import MLPSpec
from tuner.models.norm import NormSpec
from tuner.models.rope import RopeSpec


def llama(hf: HFConfig) -> DecoderArchitecture:
    hidden_size, num_heads = hf.size("hidden_size"), hf.size("num_attention_heads")
    head_dim, max_positions = hf.size("head_dim", hidden_size // num_heads), hf.size("max_position_embeddings", 2048)
    attention = AttentionSpec(
        hidden_size=hidden_size,
        num_heads=num_heads,
        num_kv_heads=hf.size("num_key_value_heads", num_heads),
        head_dim=head_dim,
        rope=RopeSpec(parameters=hf.rope(), head_dim=head_dim, max_positions=max_positions),
        qkv_bias=hf.get("attention_bias", False),
        output_bias=hf.get("attention_bias", False),
        dropout=hf.get("attention_dropout", 0.0),
    )
    mlp = MLPSpec(
        hidden_size=hidden_size,
        intermediate_size=hf.size("intermediate_size"),
        activation=hf.get("hidden_act", "silu"),
        bias=hf.get("mlp_bias", False),
    )
    return DecoderArchitecture(
        vocab_size=hf.size("vocab_size"),
        hidden_size=hidden_size,
        layers=(LayerSpec(attention, mlp),) * hf.size("num_hidden_layers"),
        max_positions=max_positions,
        tied_embeddings=hf.get("tie_word_embeddings", False),
        norm=NormSpec(eps=hf.get("rms_norm_eps", 1e-6)),
    )


FAMILIES = (llama,)
