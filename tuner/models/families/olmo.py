"""Ai2's OLMo families."""

from dataclasses import replace

from tuner.models.decoder import DecoderArchitecture
from tuner.models.families.llama import llama
from tuner.models.hf_config import HFConfig

_ROPE_THETA = 500000.0


def olmo3(hf: HFConfig) -> DecoderArchitecture:
    """Llama with norms after each branch and not before, q/k norms across all heads, and windows without scaling."""
    hf = hf.with_defaults(rms_norm_eps=1e-5, sliding_window=4096, rope_theta=_ROPE_THETA)
    a = llama(hf.with_full_attention_rope()).with_mlp(bias=False)
    a = a.with_windows(hf.windows([(layer + 1) % 4 != 0 for layer in range(a.num_layers)]))
    a = a.with_window_rope(hf.sliding_attention_rope(_ROPE_THETA))
    return replace(a.with_attention(qk_norm=a.norm, qk_norm_spans_heads=True), input_norms=False, output_norms=True)


FAMILIES = (olmo3,)
