"""Giving a model its vision tower, where the rows have images, and saying which parts of it train."""

from tuner.config.schema import Config
from tuner.core.stage import Stage
from tuner.errors import UserError
from tuner.transforms.lora_targets import names_vision


def add_tower_for(model: Stage, cfg: Config, has_images: bool) -> None:
    """Before LoRA, which may adapt the tower. It starts frozen. Without images, none is built."""
    if has_images or model.architecture.has_tower:
        model.add_tower()
    elif cfg.vision.train != "none":
        raise UserError(
            f"{cfg.describe('vision.train')}, but no row has an image, so nothing there would train.\n"
            "Remove it, or give the rows an `image` column."
        )
    elif cfg.lora and (target := next(filter(names_vision, cfg.lora.targets), None)):
        raise UserError(
            f"{cfg.lora.describe('targets')}, but no row has an image, so {target} would not train.\n"
            "Remove it from lora.targets, or give the rows an `image` column."
        )


def unfreeze_vision(model: Stage, cfg: Config) -> None:
    """After LoRA, which freezes all else."""
    parts = {"none": (), "projector": ("projector",), "all": ("projector", "tower")}[cfg.vision.train]
    for name, parameter in model.named_parameters():
        if (part := model.vision_part(name)) not in parts:
            continue
        if ".adapter." in name:
            assert cfg.lora
            raise UserError(
                f"{cfg.describe('vision.train')}, which trains all of the {part}, but "
                f"{cfg.lora.describe('targets')}, which adapts it too.\nKeep one."
            )
        parameter.requires_grad_()
