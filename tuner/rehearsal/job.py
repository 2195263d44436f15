"""What a rehearsal knows of a job: its recipe, its config and its models' config.json."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.config import Config
from tuner.config.layout import Layout
from tuner.core.model_source import ModelSource
from tuner.errors import UserError
from tuner.models.families import architecture_of
from tuner.models.hub import describe_model
from tuner.rehearsal.pictures import implies_images
from tuner.rehearsal.plan.heuristic import row_tokens

RunRecipe = Callable[[Config], None]


@dataclass(frozen=True)
class Job:
    run_recipe: RunRecipe
    cfg: Config
    source: ModelSource
    teacher: ModelSource | None
    layout: Layout
    row_tokens: int
    worst_routing: bool = False  # in every layer, all tokens choose one rank's experts. Otherwise all experts alike
    has_images: bool = False


def job_of(run_recipe: RunRecipe, cfg: Config, layout: Layout, images: bool = False) -> Job:
    images = images or implies_images(cfg)
    source, teacher = models_of(cfg, images)
    tokens = row_tokens(cfg, source.architecture)
    return Job(run_recipe, cfg, source, teacher, layout, tokens, has_images=images)


def models_of(cfg: Config, images: bool = False) -> tuple[ModelSource, ModelSource | None]:
    """The model, and its teacher if it has one."""
    source = source_of(describe_model(cfg.model, with_tower=images), cfg.model.path)
    if images and source.architecture.vision is None:
        raise UserError(
            f"{cfg.describe('model.path')}, which takes no images in tune.\n"
            "Choose a model that does, or leave out --images and the settings for images."
        )
    if cfg.teacher is None:
        return source, None
    return source, source_of(describe_model(cfg.teacher, with_tower=images), cfg.teacher.path)


def source_of(config: Mapping[str, Any], name: str) -> ModelSource:
    """A model known by its config.json alone."""
    architecture = architecture_of(config, name)
    return ModelSource(
        name=name,
        revision=None,
        folder=Path(name),
        config=config,
        generation_config={},
        architecture=architecture,
        config_only=True,
    )
