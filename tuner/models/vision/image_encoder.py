"""From a picture to its features. What training leaves frozen goes through the picture's store, which may keep it."""

import json
from collections.abc import Callable, Iterator
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from tuner.core.images import FrozenEncoder, Picture, Pixels, VisionSpec
from tuner.core.libraries import quiet_torchao
from tuner.core.model_inputs import ModelInputs
from tuner.core.ops.linear import Projection
from tuner.core.randomness import key_of
from tuner.core.seam import Seam
from tuner.errors import UserError, how_to_install
from tuner.models.fallback.hf_model import parameters_on_meta, quiet_transformers, whole_config
from tuner.models.vision.towers import TOWERS, Tower


class _FrozenPart(NamedTuple):
    key: str
    has_projector: bool  # besides the tower


class _PictureInProgress:
    """What an adapter's dropout needs to know, and transformers does not pass to its layers."""

    picture: Picture
    inputs: ModelInputs

    def inputs_for(self, x: Tensor) -> ModelInputs:
        """With the rows of `x` as its tokens. Their masks follow from the picture, on whichever rank it is."""
        patches = torch.arange(len(x), device=x.device)
        return self.inputs.with_tokens(patches, patches, torch.full_like(patches, key_of(self.picture.digest)))


class TowerProjection(Projection):
    """Stands in for nn.Linear, so that LoRA can adapt it. No TP plan splits it."""

    def __init__(self, original: nn.Linear, current: _PictureInProgress) -> None:
        with torch.device("meta"):
            super().__init__(original.in_features, original.out_features, style="replicate")
        self.weight, self.bias = original.weight, original.bias  # type: ignore[assignment]
        self._current = current

    def freeze(self, prepared: object) -> None:
        """Generation prepares no copy of it: a picture has many patches, and its features must be training's."""

    def forward(self, x: Tensor, inputs: ModelInputs | None = None) -> Tensor:
        """From [..., in_features] to [..., out_features]."""
        flat = x.reshape(-1, self.in_features)
        inputs = None if self.adapter is None else self._current.inputs_for(flat)
        return super().forward(flat, inputs).unflatten(0, x.shape[:-1])


class ImageEncoder(nn.Module):
    """Runs the tower and the projector. Those are children of the decoder's body, where transformers has them."""

    def __init__(self, spec: VisionSpec) -> None:
        super().__init__()
        self._tower = build_tower(spec)
        self._current = _PictureInProgress()
        self._keys: dict[bool, tuple[int, str]] = {}
        for module in self._tower.modules.values():
            _replace_linears(module, self._current)

    @property
    def tower(self) -> Tower:
        return self._tower

    def features(self, picture: Picture, inputs: ModelInputs, like: Tensor) -> Tensor:
        """[placeholders, width], with the type and device of `like`. It needs no other rank."""
        if "frozen_vision" not in inputs.shared:
            inputs.shared["frozen_vision"] = self._frozen_part(like)
        if (frozen := inputs.shared["frozen_vision"]) is None:
            return self(picture, inputs, like, picture.store.pixels(picture), None)

        @torch.no_grad()
        def encode(pixels: Pixels) -> Tensor:
            self._current.picture, self._current.inputs = picture, inputs
            encoded = self._encode(pixels, like)
            return self._tower.project(encoded) if frozen.has_projector else encoded

        stored = picture.store.features(picture, FrozenEncoder(frozen.key, encode))
        stored = stored.to(like, non_blocking=True)
        return stored if frozen.has_projector else self(picture, inputs, like, None, stored)

    def forward(
        self, picture: Picture, inputs: ModelInputs, like: Tensor, pixels: Pixels | None, encoded: Tensor | None
    ) -> Tensor:
        """The part that trains, from the pixels or from the frozen tower's output. It is a unit of recomputation."""
        self._current.picture, self._current.inputs = picture, inputs
        if encoded is None:
            assert pixels is not None
            encoded = self._encode(pixels, like)
        return self._tower.project(encoded)

    def weights(self, tower: bool = True, projector: bool = True) -> Iterator[tuple[str, nn.Parameter]]:
        """The parameters of either part, with their adapters', by their names in the body."""
        projectors = tuple(f"{name}." for name in self._tower.projector_names)
        for prefix, module in self._tower.modules.items():
            for name, parameter in module.named_parameters(prefix):
                if projector if name.startswith(projectors) else tower:
                    yield name, parameter

    def trains(self, tower: bool = True, projector: bool = True) -> bool:
        return any(parameter.requires_grad for _, parameter in self.weights(tower, projector))

    def stored_constants(self) -> list[str]:
        """The buffers that the model's files hold, such as the bounds at which Gemma 4 clips. By names in the body."""
        modules, weights = self._tower.modules.items(), dict(self.weights())
        return [name for key, module in modules for name in module.state_dict(prefix=f"{key}.") if name not in weights]

    def _encode(self, pixels: Pixels, like: Tensor) -> Tensor:
        tensors = {key: value for key, value in pixels.items() if isinstance(value, Tensor)}
        return self._tower.encode({key: value.to(like.device, non_blocking=True) for key, value in tensors.items()})

    def _frozen_part(self, like: Tensor) -> _FrozenPart | None:
        """None if the tower trains."""
        if self.trains(projector=False):
            return None
        has_projector = not self.trains(tower=False)
        return _FrozenPart(self._key(has_projector, like), has_projector)

    def _key(self, has_projector: bool, like: Tensor) -> str:
        """A digest of the frozen part. It is taken again if the weights were written to, as by a checkpoint."""
        tensors: dict[str, Tensor] = dict(self.weights(projector=has_projector))
        writes = sum(tensor._version for tensor in tensors.values())
        if has_projector not in self._keys or self._keys[has_projector][0] != writes:
            settings = [self._tower.config.vision_config.to_dict(), self._tower.pixel_format, version("transformers")]
            settings += [has_projector, like.dtype, like.device.type]
            for prefix, module in self._tower.modules.items():
                tensors |= dict(module.named_buffers(prefix))
                settings += [each.scale for name, each in module.named_modules() if name.endswith(".adapter")]
            digest = xxhash.xxh3_128(json.dumps(settings, sort_keys=True, default=str).encode())
            for name, tensor in tensors.items():
                digest.update(name.encode())
                digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
            self._keys[has_projector] = writes, digest.hexdigest()
        return self._keys[has_projector][1]


FEATURE_MAKER: Seam[Callable[[ImageEncoder, Picture, ModelInputs, Tensor], Tensor]] = Seam(ImageEncoder.features)
"""A plan supplies its own, because transformers' towers branch on values that a plan does not have."""


def build_tower(spec: VisionSpec) -> Tower:
    """With its parameters on the meta device. Buffers, such as RoPE's, get their real values."""
    if find_spec("transformers") is None:
        raise UserError(
            f"Images need the model's vision tower, which comes from transformers.\n{how_to_install('vision')}."
        )
    with quiet_torchao(), quiet_transformers(), parameters_on_meta():
        try:
            config: Any = whole_config(spec.config)
            config.vision_config.attention_dropout = 0.0  # torch's masks would change with the layout
            return TOWERS[spec.model_type](config)
        except Exception as error:  # each architecture checks its config in its own way
            reason = " ".join(f"{type(error).__name__}: {error}".split())
            raise UserError(
                f"transformers {version('transformers')} can't build the vision tower that the model's config.json "
                f"describes ({reason}).\nRestore the model's own, or upgrade with `pip install -U 'transformers<6'`."
            ) from error


def _replace_linears(module: nn.Module, current: _PictureInProgress) -> None:
    for name, child in module.named_children():
        if type(child) is nn.Linear:
            setattr(module, name, TowerProjection(child, current))
        else:
            _replace_linears(child, current)
