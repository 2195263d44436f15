"""From what a command or a Python call names as its config, to one tree in native keys."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tuner.compat.inference_keys import recipe_of
from tuner.compat.stock_configs import stock_config
from tuner.compat.translator import is_torchtune_config, translate
from tuner.config import bundled
from tuner.config.generation_keys import spelt_out
from tuner.config.interpolation import escape
from tuner.config.keywords import apply_keyword
from tuner.config.layers import apply_override, apply_value, read_layers
from tuner.config.tree import Node, read_yaml
from tuner.run.output.run_folder import RunFolder

ROW_SECTIONS = ("dataset", "dataset_val", "dataset_test")


def read_tree(
    config: str | Node | None,
    overrides: Sequence[str],
    recipe: str | None = None,
    keywords: Mapping[str, Any] | None = None,
    *,
    needs_model: bool = True,
) -> tuple[Node, str | None]:
    """The tree, and the recipe: the named one, or else the one that a config of torchtune's is written for."""
    tree = config if isinstance(config, Node) else read_config(config)
    for override in overrides:
        apply_override(tree, spelt_out(override))
    for key, value in (keywords or {}).items():
        apply_keyword(tree, key, value)
    if not is_torchtune_config(tree):
        return tree, recipe
    recipe = recipe or recipe_of(tree)
    return translate(tree, recipe, needs_model=needs_model), recipe


def is_override(word: str) -> bool:
    key, equals, _ = word.partition("=")
    return "/" not in key and (bool(equals) or key.startswith("~"))


def is_run_folder(name: str) -> bool:
    return os.path.isfile(RunFolder(Path(name).expanduser()).config)  # noqa: PTH113  (Path raises on a long name)


def read_config(config: str | None) -> Node:
    """As it is written, which may be in torchtune's keys."""
    if config is None or os.path.isfile(config):  # noqa: PTH113
        return read_layers(config)
    if stock := stock_config(config):
        return read_yaml(stock.encode(), config, layer=0)
    # A run's folder is often named after its config, and the name then still means the bundled config.
    return _read_run(config) if is_run_folder(config) and config not in bundled.configs() else read_layers(config)


def _read_run(name: str) -> Node:
    """A run's folder stands for its config, and for the rows saved in it, even if the folder has been moved."""
    folder = RunFolder(Path(name).expanduser())
    tree = read_layers(folder.config)
    apply_value(tree, "output_dir", escape(name))
    for key in ROW_SECTIONS:
        section = tree.value[key].value if key in tree.value else None
        path = section.get("path") if isinstance(section, dict) else None
        if path is not None and isinstance(path.value, str) and Path(path.value).parent.name == folder.rows.name:
            here = folder.rows / Path(path.value).name
            if here.is_file() and not Path(path.value).exists():
                path.value = path.text = escape(str(here.absolute()))
    return tree
