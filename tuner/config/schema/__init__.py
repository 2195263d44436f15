"""Every config key, with its type, default and meaning."""

from dataclasses import dataclass, field
from pathlib import Path

from tuner.config.custom import Custom
from tuner.config.environment import Environment
from tuner.config.schema.data import DataKeys
from tuner.config.schema.fields import setting
from tuner.config.schema.generation import GenerationKeys
from tuner.config.schema.grpo import GRPOKeys
from tuner.config.schema.objectives import ObjectiveKeys
from tuner.config.schema.run import RunKeys
from tuner.config.schema.settings import Settings, section
from tuner.config.schema.training import ParallelKeys, TrainingKeys
from tuner.config.schema.transforms import TransformKeys
from tuner.config.tree import Node
from tuner.errors import UserError


@dataclass(frozen=True)
class Recipe:
    name: str  # a bundled name, a file's stem or a dotted module
    path: Path  # its source file
    trains: bool | None = None  # unknown for a user's own recipe, whose calls check what they need


@section
class Config(
    GenerationKeys, RunKeys, ParallelKeys, GRPOKeys, ObjectiveKeys, TransformKeys, DataKeys, TrainingKeys, Settings
):
    """A checked config, as a recipe's `main` receives it.

    Every key is an attribute, as in `cfg.optimizer.lr`, and `cfg.custom` holds the recipe's own keys. A config is
    frozen: `tuner.load_config(cfg, epochs=2)` derives a changed one.
    """

    custom: Custom = setting(factory=Custom, doc="A free section for your own recipe.")
    environment: Environment = field(default_factory=Environment, repr=False, compare=False)
    """Which values came from environment variables. Files hold their references in their place."""
    recipe: Recipe | None = field(default=None, repr=False, compare=False)
    """The recipe that is running; None outside a job."""
    tree: Node | None = field(default=None, repr=False, compare=False)
    """The settings as they were written, from which a changed config is loaded."""

    @property
    def output_path(self) -> Path:
        """`output_dir`, for a call that cannot do without it."""
        if self.output_dir is None:
            raise UserError("output_dir is not set. Add it to the config, or add output_dir=... to the command.")
        return Path(self.output_dir).expanduser()
