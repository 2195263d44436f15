"""Every config key, with its type, default and meaning."""

from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Any

from tuner.config.custom import Custom
from tuner.config.environment import Environment
from tuner.config.schema.data import DataKeys
from tuner.config.schema.fields import setting
from tuner.config.schema.generation import GenerationKeys
from tuner.config.schema.objectives import ObjectiveKeys
from tuner.config.schema.run import RunKeys
from tuner.config.schema.training import ParallelKeys, TrainingKeys
from tuner.config.schema.transforms import TransformKeys


@dataclass(frozen=True)
class Recipe:
    name: str  # a bundled name, a file's stem or a dotted module
    path: Path  # its source file
    trains: bool = True  # false for one that only generates


@dataclass(kw_only=True)
class Config(GenerationKeys, RunKeys, ParallelKeys, ObjectiveKeys, TransformKeys, DataKeys, TrainingKeys):
    """A checked config, as a recipe's `main` receives it."""

    custom: Custom = setting(factory=Custom, doc="A free section for your own recipe.")
    origins: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    """Where each dotted key was set, such as `my.yaml, line 12`. Keys left at their default are absent."""
    environment: Environment = field(default_factory=Environment, repr=False, compare=False)
    """Which values came from environment variables. Files hold their references in their place."""
    recipe: Recipe | None = field(default=None, repr=False, compare=False)
    """The recipe that is running; None outside `tune run`."""

    def describe(self, key: str) -> str:
        """A key's value and origin, to open a message: `tensor_parallel_dim is 3 (my.yaml, line 12)`."""
        value: Any = self
        shown: list[str] = []
        parts = key.split(".")
        while parts:
            if isinstance(value, Custom):
                value = value.to_dict()
            part = ".".join(parts) if isinstance(value, Mapping) and ".".join(parts) in value else parts[0]
            if isinstance(value, list | tuple) and not part.isdecimal():
                value = value[0]
                continue
            if not (isinstance(value, list) and len(value) == 1 and is_dataclass(value[0])):
                shown.append(part)
            value, parts = _child(value, part), parts[part.count(".") + 1 :]
        return f"{'.'.join(shown)} is {_shown(value)} ({self.origins.get(key, 'the default')})"


def _child(value: Any, part: str) -> Any:
    if isinstance(value, list | tuple):
        return value[int(part)]
    if isinstance(value, Mapping):
        return value.get(part)
    if is_dataclass(value) and not hasattr(value, part):
        rest = next(name for name, each in value.__dataclass_fields__.items() if each.metadata.get("rest"))
        return getattr(value, rest).get(part)
    return None if value is None else getattr(value, part)


def _shown(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    holds_section = is_dataclass(value[0] if isinstance(value, list) and value else value)
    return "set" if holds_section or (isinstance(value, Mapping) and len(str(value)) > 80) else str(value)
