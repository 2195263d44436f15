"""For `tune verify`: a narrow tower of each family, and a random picture that it turns into a few tokens."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from tuner.core.images import Pixels, VisionSpec
from tuner.models.vision.towers import TOWERS, Gemma3Tower, Gemma4Tower, QwenTower

TOKENS_A_SIDE = 2
_PATCH = _MERGED = 2  # pixels along a patch's side, and patches along a token's
_PATCHES = TOKENS_A_SIDE * _MERGED  # along the picture's side
_PLACEHOLDER = 1  # any id serves, since it is text outside a picture


def with_small_tower(config: Mapping[str, Any], spec: VisionSpec) -> dict[str, Any]:
    """`config` has a small language model already. The tower keeps its depth, so that its layers keep their names."""
    vision = {**config["vision_config"], "hidden_size": 16, "intermediate_size": 24, "patch_size": _PATCH}
    whole = {key: value for key, value in config.items() if key != "image_token_index"}
    kind, placeholder_key = TOWERS[spec.model_type], "image_token_id"
    if kind is QwenTower:
        vision |= {"num_heads": 2, "spatial_merge_size": _MERGED, "temporal_patch_size": 1}
        vision |= {"num_position_embeddings": 9, "out_hidden_size": config["text_config"]["hidden_size"]}
    elif kind is Gemma4Tower:
        vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": _MERGED}
        vision |= {"position_embedding_size": _PATCHES, "use_clipped_linears": False, "standardize": False}
    else:
        vision |= {"num_attention_heads": 2, "image_size": _PATCHES * _PATCH}
        whole |= {"mm_tokens_per_image": TOKENS_A_SIDE**2} if kind is Gemma3Tower else {"scale_factor": _MERGED}
        placeholder_key = "image_token_index" if kind is Gemma3Tower else placeholder_key
    return whole | {"vision_config": vision, placeholder_key: _PLACEHOLDER}


def random_pixels(spec: VisionSpec, seed: int) -> Pixels:
    """As the image processor of `with_small_tower`'s model would give them."""
    kind, random = TOWERS[spec.model_type], partial(torch.rand, generator=torch.Generator().manual_seed(seed))
    if kind is QwenTower:
        return {
            "pixel_values": random(_PATCHES**2, 3 * _PATCH**2),
            "image_grid_thw": torch.tensor([[1, _PATCHES, _PATCHES]]),
        }
    if kind is Gemma4Tower:
        places = torch.cartesian_prod(torch.arange(_PATCHES), torch.arange(_PATCHES))
        return {"pixel_values": random(1, _PATCHES**2, 3 * _PATCH**2), "image_position_ids": places[None]}
    picture = random(1, 3, _PATCHES * _PATCH, _PATCHES * _PATCH)
    return {"pixel_values": picture if kind is Gemma3Tower else picture[None]}
