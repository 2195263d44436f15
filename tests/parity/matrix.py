"""The families, layouts and methods that must work together. A new one is one more line here.

In `make test`, every two values of the QUICK tables meet in some case. In `make test-all`, every two values do.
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
QUICK_FAMILIES = [
    "gemma3",  # windows, tied embeddings, more norms
    "qwen3.5",  # recurrent layers
    "phi4-mini",  # fused matrices, and rotary frequencies that depend on a row's length
    "qwen3-moe",  # experts
]

QUICK_LAYOUTS = [
    "fsdp2 ac",
    "tp2 sp cp2",
    "pp2 ddp2",
]
LAYOUTS = [
    *QUICK_LAYOUTS,
    "one",
    "ddp2",
    "tp2 fsdp2",
    "cp2 fsdp2 zero2",
    "tp2 pp2 gpipe ac",
    "cp2 fsdp2 ep2",
    "tp2 sp fsdp2 ep4 ac",
]

QUICK_METHODS = {
    "full": Method(),
    "lora": Method(adapter={}),
    "qdora": Method(settings="lora.rank=2 lora.use_dora=true lora.quantize_base=true", has_oracle=False),
    "dpo": Method("dpo"),
    "distill": Method("distill"),
}
METHODS = QUICK_METHODS | {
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


QUICK_CASES = pairwise(_supported(QUICK_FAMILIES, QUICK_LAYOUTS, QUICK_METHODS))
SLOW_CASES = pairwise(_supported(FAMILIES, LAYOUTS, METHODS), given=QUICK_CASES)
