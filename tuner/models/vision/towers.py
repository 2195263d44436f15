"""Each family's vision tower and projector: transformers' own modules, and how to call them on one picture.

Nothing here imports transformers until a tower is built, so a text-only job needs none.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from tuner.core.images import Pixels


class TowerSizes(NamedTuple):
    layers: int
    hidden_size: int
    patches_per_token: int  # the tower's tokens for each of the language model's
    layer_activations: int  # the values that a layer keeps for its backward pass, for each patch
    outputs: int  # how many layers' outputs are projected


class Tower:
    """`modules` has the family's modules, under the names that they have beside the language model."""

    tower_name: ClassVar[str]
    projector_names: ClassVar[tuple[str, ...]]
    # How many tensors of the hidden size, and of the MLP's width, a layer keeps in bf16. One in fp32 counts twice.
    kept_tensors: ClassVar[tuple[int, int]] = (8, 2)

    def __init__(self, config: Any) -> None:
        self.config = config  # transformers' object, for the whole model
        self.modules = self._build()

    def encode(self, pixels: Pixels) -> Tensor:
        """The tower's part, as far as the projector. The pixels are on the device."""
        raise NotImplementedError

    def project(self, encoded: Tensor) -> Tensor:
        """To [placeholders, hidden size]. Any deepstack features follow, as further columns."""
        raise NotImplementedError

    @property
    def pixel_format(self) -> tuple[object, ...]:
        """Two towers with the same one take the same pixels, and fill the same placeholders."""
        raise NotImplementedError

    @property
    def sizes(self) -> TowerSizes:
        vision, (narrow, wide) = self.config.vision_config, self.kept_tensors
        return TowerSizes(
            layers=getattr(vision, "depth", None) or vision.num_hidden_layers,
            hidden_size=vision.hidden_size,
            patches_per_token=self._merged_side**2,
            layer_activations=narrow * vision.hidden_size + wide * vision.intermediate_size,
            outputs=1 + len(getattr(self.modules[self.tower_name], "deepstack_merger_list", ())),
        )

    @property
    def _merged_side(self) -> int:
        """A square of patches with this side becomes one token."""
        raise NotImplementedError

    def _build(self) -> Mapping[str, Any]:
        raise NotImplementedError

    def _modeling(self) -> Any:
        return import_module(f"transformers.models.{self.config.model_type}.modeling_{self.config.model_type}")

    def _vision_model(self) -> Any:
        from transformers import AutoModel

        return AutoModel.from_config(self.config.vision_config, dtype=torch.float32, attn_implementation="sdpa")


class SmolVLMTower(Tower):
    """SigLIP on each of a picture's tiles, and a linear map of neighbouring patches."""

    tower_name, projector_names = "vision_model", ("connector",)

    def _build(self) -> Mapping[str, Any]:
        family = "Idefics3" if self.config.model_type == "idefics3" else "SmolVLM"
        connector = getattr(self._modeling(), f"{family}Connector")(self.config)
        return {"vision_model": self._vision_model(), "connector": connector}

    def encode(self, pixels: Pixels) -> Tensor:
        model, patch_mask = self.modules["vision_model"], None
        tiles = pixels["pixel_values"].flatten(0, 1).to(model.embeddings.patch_embedding.weight.dtype)
        if (mask := pixels.get("pixel_attention_mask")) is not None:  # a patch counts if any of its pixels does
            patch_mask = nn.functional.max_pool2d(mask.flatten(0, 1).float(), self.config.vision_config.patch_size) > 0
        return model(pixel_values=tiles, patch_attention_mask=patch_mask).last_hidden_state

    def project(self, encoded: Tensor) -> Tensor:
        return self.modules["connector"](encoded).flatten(0, 1)

    @property
    def pixel_format(self) -> tuple[object, ...]:
        vision = self.config.vision_config
        return "SmolVLM", vision.image_size, vision.patch_size, self._merged_side

    @property
    def _merged_side(self) -> int:
        return self.config.scale_factor


class QwenTower(Tower):
    """It holds its own projectors: one for its last block's output, and one for each block that deepstack reads."""

    tower_name, projector_names = "visual", ("visual.merger", "visual.deepstack_merger_list")
    kept_tensors = 11, 2

    def _build(self) -> Mapping[str, Any]:
        return {"visual": self._vision_model()}

    def encode(self, pixels: Pixels) -> Tensor:
        with self._without_projectors():
            output = self.modules["visual"](pixels["pixel_values"], grid_thw=pixels["image_grid_thw"])
        return torch.stack([output.pooler_output, *getattr(output, "deepstack_features", ())])

    def project(self, encoded: Tensor) -> Tensor:
        visual = self.modules["visual"]
        mergers = [visual.merger, *getattr(visual, "deepstack_merger_list", ())]
        return torch.cat([merger(x) for merger, x in zip(mergers, encoded, strict=True)], dim=1)

    @contextmanager
    def _without_projectors(self) -> Iterator[None]:
        children = self.modules["visual"]._modules
        before = dict(children)
        children["merger"] = nn.Identity()
        if "deepstack_merger_list" in children:
            children["deepstack_merger_list"] = nn.ModuleList(nn.Identity() for _ in before["deepstack_merger_list"])
        try:
            yield
        finally:
            children.update(before)

    @property
    def pixel_format(self) -> tuple[object, ...]:
        vision = self.config.vision_config
        return "Qwen", vision.patch_size, vision.temporal_patch_size, self._merged_side

    @property
    def _merged_side(self) -> int:
        return self.config.vision_config.spatial_merge_size


class Gemma3Tower(Tower):
    """SigLIP on the picture and on any crops of it, and a linear map of pooled patches."""

    tower_name, projector_names = "vision_tower", ("multi_modal_projector",)

    def _build(self) -> Mapping[str, Any]:
        self.config.vision_config.vision_use_head = False  # Gemma never reads SigLIP's pooled output
        projector = self._modeling().Gemma3MultiModalProjector(self.config)
        return {"vision_tower": self._vision_model(), "multi_modal_projector": projector}

    def encode(self, pixels: Pixels) -> Tensor:
        return self.modules["vision_tower"](pixel_values=pixels["pixel_values"]).last_hidden_state

    def project(self, encoded: Tensor) -> Tensor:
        return self.modules["multi_modal_projector"](encoded).flatten(0, 1)

    @property
    def pixel_format(self) -> tuple[object, ...]:
        return "Gemma 3", self.config.vision_config.image_size, self.config.mm_tokens_per_image

    @property
    def _merged_side(self) -> int:
        return self.modules["multi_modal_projector"].kernel_size


class Gemma4Tower(Tower):
    """It pools its own patches, and a linear map follows."""

    tower_name, projector_names = "vision_tower", ("embed_vision",)
    kept_tensors = 43, 7  # with clipping. Without it, a quarter to two fifths fewer

    def _build(self) -> Mapping[str, Any]:
        embedder = self._modeling().Gemma4MultimodalEmbedder(self.config.vision_config, self.config.text_config)
        return {"vision_tower": self._vision_model(), "embed_vision": embedder}

    def encode(self, pixels: Pixels) -> Tensor:
        return self.modules["vision_tower"](pixels["pixel_values"], pixels["image_position_ids"]).last_hidden_state

    def project(self, encoded: Tensor) -> Tensor:
        return self.modules["embed_vision"](encoded)

    @property
    def pixel_format(self) -> tuple[object, ...]:
        return "Gemma 4", self.config.vision_config.patch_size, self._merged_side

    @property
    def _merged_side(self) -> int:
        return self.config.vision_config.pooling_kernel_size


TOWERS: dict[str, type[Tower]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), SmolVLMTower),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), QwenTower),
    "gemma3": Gemma3Tower,
    "gemma4": Gemma4Tower,
}
