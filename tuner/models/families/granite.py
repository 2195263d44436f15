"""IBM's Granite families."""

from dataclasses import replace

from tuner.models.decoder import DecoderArchitecture
from tuner.models.families.llama import llama
from tuner.models.hf_config import HFConfig
from tuner.models.moe import moe_from_config

_PUBLISHED_NAMES = (
    ("router.weight", "router.layer.weight"),
    ("experts.gate_up_proj", "input_linear.weight"),
    ("experts.down_proj", "output_linear.weight"),
)


def granite(hf: HFConfig) -> DecoderArchitecture:
    """Llama with multipliers on the embedding, the attention scores, each residual branch and the logits."""
    return replace(
        llama(hf).with_attention(scale=hf.get("attention_multiplier", 1.0)),
        embedding_scale=hf.get("embedding_multiplier", 1.0),
        residual_scale=hf.get("residual_multiplier", 1.0),
        logit_scale=1 / hf.get("logits_scaling", 1.0),
    )


def granitemoe(hf: HFConfig) -> DecoderArchitecture:
    """Granite with routed experts in place of the MLP."""
    moe = moe_from_config(hf, "intermediate_size")
    moe = replace(moe, module_name="block_sparse_moe", router_name="router", stored_renamings=_PUBLISHED_NAMES)
    return granite(hf).with_feed_forward(moe)


FAMILIES = (granite, granitemoe)
