"""The families, layouts and methods that must work together. A new one is one more line here.

In `make test-all`, every two values meet in some case. `make test` runs QUICK_CASES.
"""

import json
from itertools import product
from typing import NamedTuple

from tests.models import zoo
from tests.support.layouts import degrees_of
from tests.support.pairwise import pairwise


class Method(NamedTuple):
    loss: str = "next_token"  # a key of oracles.LOSSES
    adapter: dict | None = None  # peft's settings for the adapter that both sides start from
    settings: str = ""
    has_oracle: bool = True  # without one, a layout is held to one process


# The zoo's families are all in `make test-all`. Name one here if its layers are of a kind that none of these has.
FAMILIES = {"llama": ("llama", zoo.SIZES | {"attention_bias": True})} | zoo.NATIVE | zoo.FALLBACK
MAIN_FAMILIES = [
    "gemma3",  # windows, tied embeddings, more norms
    "qwen3.5",  # recurrent layers
    "phi4-mini",  # fused matrices, and rotary frequencies that depend on a row's length
    "qwen3-moe",  # experts
]

MAIN_LAYOUTS = [
    "fsdp2 ac",
    "tp2 sp cp2",
    "pp2 ddp2",
]
LAYOUTS = [
    *MAIN_LAYOUTS,
    "one",
    "ddp2",
    "tp2 fsdp2",
    "cp2 fsdp2 zero2",
    "tp2 pp2 gpipe ac",
    "cp2 fsdp2 ep2",
    "tp2 sp fsdp2 ep4 ac",
]

MAIN_METHODS = {
    "full": Method(),
    "lora": Method(adapter={}),
    "qdora": Method(settings="lora.rank=2 lora.use_dora=true lora.quantize_base=true", has_oracle=False),
    "dpo": Method("dpo"),
    "distill": Method("distill"),
}
METHODS = MAIN_METHODS | {
    "dora": Method(adapter={"use_dora": True}),
    "dpo-lora": Method("dpo", adapter={}),
    "distill-lora": Method("distill", adapter={}),
}


def is_supported(family, layout, method):
    """What is left out here is refused, which the tests of that family or method show."""
    if family in zoo.FALLBACK:
        return degrees_of(layout).keys() <= {"ddp", "fsdp"}
    return "ep" not in degrees_of(layout) or "num_experts_per_tok" in json.dumps(FAMILIES[family])


def _supported(*tables):
    return [case for case in product(*tables) if is_supported(*case)]


# Each value of the MAIN tables is in one of these.
QUICK_CASES = [
    ("gemma3", "tp2 sp cp2", "lora"),
    ("gemma3", "pp2 ddp2", "distill"),
    ("phi4-mini", "fsdp2 ac", "lora"),
    ("phi4-mini", "pp2 ddp2", "qdora"),
    ("qwen3-moe", "fsdp2 ac", "dpo"),
    ("qwen3.5", "pp2 ddp2", "full"),
]
_MAIN_CASES = pairwise(_supported(MAIN_FAMILIES, MAIN_LAYOUTS, MAIN_METHODS))
_OTHER_CASES = pairwise(_supported(FAMILIES, LAYOUTS, METHODS), given=_MAIN_CASES)
SLOW_CASES = [case for case in _MAIN_CASES + _OTHER_CASES if case not in QUICK_CASES]
