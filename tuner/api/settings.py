"""The arguments of a Python call, merged into one config."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.api.row_images import ImagePaths
from tuner.api.rows import SavedRows, rows_in
from tuner.config.interpolation import interpolate
from tuner.config.keywords import apply_keyword, tree_of
from tuner.config.schema import Config
from tuner.config.tree import Node
from tuner.errors import UserError
from tuner.launch.config_source import ROW_SECTIONS, is_override, read_tree

ConfigSource = str | os.PathLike[str] | Config | None

# These say where a section's rows come from, so rows in memory replace them.
_SOURCE_KEYS = ("path", "split", "name", "revision", "encoding", "delimiter", "sheet", "fraction")


@dataclass(frozen=True)
class CallSettings:
    tree: Node
    recipe: str | None

    @property
    def output_dir(self) -> Path:
        resolved = deepcopy(self.tree)
        interpolate(resolved)
        node = resolved.value.get("output_dir")
        if node is None or node.value is None or not node.text:
            raise UserError('output_dir is not set. Add it to the config, or add output_dir="..." to the call.')
        if "://" in node.text:
            raise UserError(f"output_dir is a URL ({node.origin}), but must be a folder on this machine.")
        return Path(node.text).expanduser().absolute()


@contextmanager
def read_settings(
    config: ConfigSource,
    overrides: Sequence[str],
    keywords: Mapping[str, Any],
    recipe: str | None = None,
    *,
    needs_model: bool = True,
) -> Iterator[CallSettings]:
    """Rows in memory are saved in the run's folder. If the job is refused, they are removed again."""
    for override in overrides:
        if not isinstance(override, str):
            raise UserError(
                f'An override is a {type(override).__name__}, but must be a string such as "epochs=3".\n'
                "Pass a list as *overrides, a dict as **settings, and rows as dataset=rows."
            )
    if isinstance(config, str) and is_override(config):
        overrides = [config, *overrides]
        config = None
    if not isinstance(config, str | os.PathLike | Config | None):
        raise UserError(
            f"The config is a {type(config).__name__}, but must be a name, a path or a tuner.Config.\n"
            "Pass a dict as **settings, and rows as dataset=rows."
        )
    in_memory = {key: found for key in ROW_SECTIONS if (found := rows_in(key, keywords.get(key)))}
    plain = {key: value for key, value in keywords.items() if key not in in_memory}
    named = os.fspath(config) if isinstance(config, str | os.PathLike) else None
    base = tree_of(config) if isinstance(config, Config) else named
    given = CallSettings(*read_tree(base, overrides, recipe, plain, needs_model=needs_model))
    if not in_memory:
        yield given
        return
    saved = SavedRows(given.output_dir)
    try:
        for key, (rows, other_keys) in in_memory.items():
            _forget_source(given.tree, key)
            apply_keyword(given.tree, key, {**other_keys, "path": None})
            paths = _image_paths(given.tree.value[key].plain())
            apply_keyword(given.tree, key, {"path": saved.save(key, rows, paths)})
        yield given
    except UserError:
        saved.remove_unused()
        raise


def _image_paths(section: dict[str, Any]) -> ImagePaths:
    """The section has not been checked yet."""
    column_map = section["column_map"] if isinstance(section.get("column_map"), dict) else {}
    return ImagePaths(section.get("image_dir") is not None, {part: str(name) for part, name in column_map.items()})


def _forget_source(tree: Node, key: str) -> None:
    """The section keeps how its rows are trained, such as `system_prompt`. A mix or a `_component_` is replaced."""
    section = tree.value.pop(key, None)
    if section is not None and isinstance(section.value, list) and len(section.value) == 1:
        section = section.value[0]
    if section is None or not isinstance(section.value, dict):
        return
    if "_component_" in section.value and section.value["_component_"].value is not None:
        return
    for name in _SOURCE_KEYS if key == "dataset" else (*_SOURCE_KEYS, "group_by"):
        section.value.pop(name, None)
    tree.value[key] = section
