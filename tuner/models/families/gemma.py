"""Google's Gemma families."""

from dataclasses import replace

from tuner.models.decoder import DecoderArchitecture
from tuner.models.families.llama import llama
from tuner.models.families.vision import with_vision
from tuner.models.hf_config import HFConfig

# What transformers takes for a key that is absent. Gemma 3's published configs leave out even sizes.
_GEMMA = {
    "vocab_size": 256000,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
_GEMMA2 = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
_GEMMA3 = {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}


def gemma(hf: HFConfig) -> DecoderArchitecture:
    """Llama with scaled embeddings, GELU, and norms whose weights start at zero."""
    hf = hf.with_defaults(**_GEMMA)
    a = llama(hf).with_mlp(bias=False)
    if hf.get("hidden_act") == "gelu":  # the first releases say so, and mean its tanh approximation
        a = a.with_mlp(activation="gelu_pytorch_tanh")
    return replace(a, embedding_scale=a.hidden_size**0.5, norm=a.norm._replace(offset=1.0))


def gemma2(hf: HFConfig, full_every: int = 2) -> DecoderArchitecture:
    """Gemma with norms after attention and the MLP too, soft caps, and a window in every other layer."""
    hf = hf.with_defaults(**_GEMMA2)
    a = gemma(hf).with_mlp(activation=hf.get("hidden_activation", "gelu_pytorch_tanh"))
    a = a.with_attention(scale=hf.get("query_pre_attn_scalar", 256) ** -0.5, softcap=hf.get("attn_logit_softcapping"))
    a = a.with_windows(hf.windows([(layer + 1) % full_every != 0 for layer in range(a.num_layers)]))
    return replace(a, output_norms=True, logit_cap=hf.get("final_logit_softcapping"))


def gemma3_text(hf: HFConfig) -> DecoderArchitecture:
    """Gemma 2 with q/k norms in place of the caps, more windowed layers, and a RoPE of their own for those."""
    hf = hf.with_defaults(**_GEMMA3)
    if hf.get("attn_logit_softcapping"):
        raise hf.refuse("has attn_logit_softcapping, which Gemma 3 does not use. Set it to null")
    a = gemma2(hf.with_full_attention_rope(), full_every=hf.size("sliding_window_pattern", 6))
    local_rope = hf.sliding_attention_rope(hf.get("rope_local_base_freq", 10000.0))
    return a.with_attention(qk_norm=a.norm).with_window_rope(local_rope)


def gemma3(hf: HFConfig) -> DecoderArchitecture:
    """A Gemma 3 that also sees. In every layer, a picture's tokens all attend to each other."""
    a = gemma3_text(hf.with_values(hf.get("text_config", {})))
    if a.logit_cap:
        raise hf.refuse("has final_logit_softcapping, which Gemma 3 does not use beside a vision tower. Set it to null")
    a = with_vision(replace(a, tied_embeddings=hf.get("tie_word_embeddings", True)), hf, 262144)
    return a.with_attention(bidirectional_token=a.vision.image_token_id) if a.vision else a


FAMILIES = (gemma, gemma2, gemma3_text, gemma3)
