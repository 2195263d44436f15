"""Microsoft's Phi families."""

from dataclasses import replace

from tuner.models.decoder import DecoderArchitecture
from tuner.models.families.mistral import mistral
from tuner.models.hf_config import HFConfig, NotNative

# What transformers takes for a key that is absent.
_PHI3 = {
    "num_key_value_heads": None,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}


def phi3(hf: HFConfig) -> DecoderArchitecture:
    """Mistral with fused matrices in its files, and RoPE on a part of each head. Also Phi 3.5 and Phi 4."""
    hf = hf.with_defaults(**_PHI3)
    if hf.get("resid_pdrop"):
        raise NotNative("resid_pdrop")
    key = "rope_scaling" if hf.get("rope_scaling") else "rope_parameters"
    rope = hf.get(key, {})
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # what the first releases called it
        rope = {**rope, "rope_type": "longrope"}
    a = mistral(hf.with_values({**hf.values, key: rope, "layer_types": None}))
    a = a.with_attention(rope=a.attentions[0].rope.with_partial_factor())
    return replace(a, fused_weights=True)


FAMILIES = (phi3,)
