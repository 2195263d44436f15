"""DeepSeek V3, and the GLM families that have its experts. Also DeepSeek R1 and V3.1."""

from collections.abc import Collection
from dataclasses import replace

from tuner.models.decoder import DecoderArchitecture
from tuner.models.families.llama import llama
from tuner.models.hf_config import HFConfig, NotNative
from tuner.models.latent_attention import LatentAttentionSpec
from tuner.models.mlp import MLPSpec
from tuner.models.moe import SharedExpertSpec, moe_from_config
from tuner.models.rope import yarn_growth

# What transformers takes for a key that is absent.
_DEEPSEEK_V3 = {
    "num_key_value_heads": 128,
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "rope_interleave": True,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 3,
}
_GLM4_MOE = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "num_experts_per_tok": 8,
    "first_k_dense_replace": 1,
}
_GLM4_MOE_LITE = {
    "num_key_value_heads": 20,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "rope_interleave": True,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
}
# DeepSeek's own code reads these keys. transformers ignores them, so any other value would make another model there.
_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def deepseek_v3(hf: HFConfig) -> DecoderArchitecture:
    """Llama with latent attention and, after the first layers, routed experts beside a shared one."""
    hf = hf.with_defaults(**_DEEPSEEK_V3)
    a = _with_latent_attention(hf)
    return _with_experts(hf, a, range(hf.get("first_k_dense_replace", 0), a.num_layers))


def glm4_moe(hf: HFConfig) -> DecoderArchitecture:
    """Llama with RoPE on a part of each head, optional q/k norms, and DeepSeek's experts. GLM-4.5 to GLM-4.7."""
    hf = hf.with_defaults(**_GLM4_MOE)
    a = llama(hf)
    qk_norm = a.norm if hf.get("use_qk_norm", False) else None
    a = a.with_attention(output_bias=False, qk_norm=qk_norm, rope=a.attentions[0].rope.with_partial_factor())
    return _with_experts(hf, a, range(hf.get("first_k_dense_replace", 0), a.num_layers))


def glm4_moe_lite(hf: HFConfig) -> DecoderArchitecture:
    """DeepSeek V3 with a list of the layers that have experts. GLM-4.7-Flash."""
    hf = hf.with_defaults(**_GLM4_MOE_LITE)
    a = _with_latent_attention(hf)
    kinds = hf.get("mlp_layer_types", ["dense"] + ["sparse"] * (a.num_layers - 1))
    if len(kinds) != a.num_layers:
        raise hf.refuse(f"has {len(kinds)} mlp_layer_types for {a.num_layers} layers. Give one for each")
    return _with_experts(hf, a, [number for number, kind in enumerate(kinds) if kind == "sparse"])


def _with_latent_attention(hf: HFConfig) -> DecoderArchitecture:
    rotated_dim, unrotated_dim = hf.size("qk_rope_head_dim", 64), hf.size("qk_nope_head_dim")
    a = llama(hf.with_values({**hf.values, "head_dim": rotated_dim}))
    latent = LatentAttentionSpec(
        **vars(a.attentions[0]),
        query_rank=None if hf.get("q_lora_rank") is None else hf.size("q_lora_rank"),
        kv_rank=hf.size("kv_lora_rank", 512),
        unrotated_dim=unrotated_dim,
        value_dim=hf.size("v_head_dim"),
        interleaved_rope=hf.get("rope_interleave", False),
    )
    rope, key_dim = latent.rope.parameters, unrotated_dim + rotated_dim
    growth = 1.0 if rope["rope_type"] == "default" else yarn_growth(rope, rope.get("mscale_all_dim", 0))
    latent = replace(latent, head_dim=max(key_dim, latent.value_dim), scale=key_dim**-0.5 * growth**2)
    return replace(a, layers=tuple(replace(layer, mixer=latent) for layer in a.layers))


def _with_experts(hf: HFConfig, a: DecoderArchitecture, sparse_layers: Collection[int]) -> DecoderArchitecture:
    for key, value in _FIXED.items():
        if hf.get(key, value) != value:
            raise hf.refuse(f"has {hf.get(key)!r} for {key}, and this family has only {value!r}. Choose another model")
    if hf.get("n_shared_experts") == 0:
        raise NotNative("a shared expert of no width")
    moe = moe_from_config(
        hf,
        scoring="sigmoid",
        selection_bias=True,
        renormalize=hf.with_defaults(norm_topk_prob=True).get("norm_topk_prob", False),
        scale=hf.get("routed_scaling_factor", 1.0),
        num_groups=hf.size("n_group", 1),
        top_groups=hf.size("topk_group", 1),
    )
    width, activation = moe.intermediate_size * hf.size("n_shared_experts", 1), hf.get("hidden_act", "silu")
    shared = SharedExpertSpec(mlp=MLPSpec(hidden_size=a.hidden_size, intermediate_size=width, activation=activation))
    # The files number the layers that predict further tokens on from the last one. Only speculative decoding uses them.
    further = range(a.num_layers, a.num_layers + hf.get("num_nextn_predict_layers", hf.get("num_mtp_layers", 1)))
    a = replace(a, untrained_prefixes=tuple(f"model.layers.{number}." for number in further))
    return a.with_mlp(bias=False).with_feed_forward(replace(moe, shared=shared), sparse_layers)


FAMILIES = (deepseek_v3, glm4_moe, glm4_moe_lite)
