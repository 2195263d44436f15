"""The schema, the loader and the checks of a config. Nothing here imports torch."""

from tuner.config.loader import load_config
from tuner.config.schema import Config
from tuner.config.writer import to_dict, to_yaml

__all__ = ["Config", "load_config", "to_dict", "to_yaml"]
