"""A Config back into plain values and YAML. A value from the environment is written as its reference."""

from collections.abc import Collection, Iterator, Mapping
from copy import deepcopy
from dataclasses import is_dataclass, replace
from typing import Any

import yaml

from tuner.config.custom import Custom
from tuner.config.environment import Environment, KeyPath, Reference
from tuner.config.interpolation import escape
from tuner.config.keys import keys_of
from tuner.config.schema import Config
from tuner.config.schema.data import CREDENTIAL_ARGUMENTS, DatasetConfig, HeldOutConfig
from tuner.config.tree import read_scalar
from tuner.config.urls import as_stored

_ROW_SECTIONS = ("dataset", "dataset_val", "dataset_test")


def to_dict(cfg: Config) -> dict[str, Any]:
    """Every key with its value, as a config file that repeats the run would have them."""
    return _written(cfg, cfg.environment.references)


def with_values(cfg: Config, except_under: Collection[str] = ()) -> dict[str, Any]:
    """As `to_dict`, with the environment's values in place of the references. To compare or hash, never to store."""
    references = cfg.environment.references
    return _written(cfg, {path: each for path, each in references.items() if path[0] in except_under})


def for_loggers(cfg: Config) -> dict[str, Any]:
    return without_undeclared_text(to_dict(cfg))


def without_undeclared_text(written: dict[str, Any]) -> dict[str, Any]:
    """A written config for others to see. The text of a key that the schema does not declare may be a password."""
    values = deepcopy(written)
    values["custom"] = _without_text(values.get("custom"))
    if isinstance(logger := values.get("metric_logger"), dict):
        logger["wandb_options"] = _without_text(logger.get("wandb_options"))
    declared = keys_of(DatasetConfig) | keys_of(HeldOutConfig)
    for name in _ROW_SECTIONS:
        for section in values[name] if isinstance(values.get(name), list) else [values.get(name)]:
            if isinstance(section, dict):
                section |= _without_text({key: section.pop(key) for key in list(section) if key not in declared})
    return values


def with_environment(cfg: Config, environment: Environment) -> Config:
    """The config, knowing which of its values to write as references.

    Each is noted as the config holds it, so that a key which is later given another value loses its reference.
    """
    if not environment.references:
        return cfg
    values = dict(_walk(_plain(cfg), ()))
    references = {}
    for path, reference in environment.references.items():
        if path not in values and path[1:2] == (0,):  # a list of one section is written as that section
            path = (path[0], *path[2:])
        # Exports need the base model's name and the system prompt, wherever they came from.
        needed = path == ("model", "path") or (path[0] in _ROW_SECTIONS and path[-1] == "system_prompt")
        if values.get(path) is not None and not needed:
            references[path] = Reference(reference.text, values[path])
    return replace(cfg, environment=replace(environment, references=references))


def in_reading_order(values: dict[str, Any]) -> dict[str, Any]:
    first = ["model", "tokenizer", "dataset", "dataset_val", "dataset_test", "output_dir"]
    return {key: values[key] for key in [*first, *keys_of(Config)] if key in values}


def to_yaml(cfg: Config) -> str:
    return dump(to_dict(cfg))


def dump(values: Any, sort: bool = False) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=sort, allow_unicode=True, width=120)


def _plain(value: Any) -> Any:
    if isinstance(value, Custom):
        return value.to_dict()
    if is_dataclass(value):
        section: dict[str, Any] = {}
        kind: Any = type(value)
        for key in keys_of(kind).values():
            inner = _plain(getattr(value, key.name))
            section |= inner if key.rest else {key.name: inner}
        return section
    if isinstance(value, list | tuple):
        return _plain(value[0]) if len(value) == 1 and is_dataclass(value[0]) else [_plain(item) for item in value]
    return value


def _walk(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    yield path, value
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(inner, (*path, key))


def _written(cfg: Config, references: Mapping[KeyPath, Reference]) -> dict[str, Any]:
    def is_reference(value: Any, path: KeyPath) -> bool:
        return path in references and references[path].value == value

    def is_stored(value: Any, path: KeyPath) -> bool:
        return is_reference(value, path) or not (isinstance(value, str) and _holds_credentials(path))

    def write(value: Any, path: KeyPath) -> Any:
        if is_reference(value, path):
            written = references[path].text
        elif isinstance(value, dict):
            return {key: write(inner, (*path, key)) for key, inner in value.items() if is_stored(inner, (*path, key))}
        elif isinstance(value, list):
            return [write(inner, (*path, index)) for index, inner in enumerate(value)]
        else:
            written = escape(value) if isinstance(value, str) else value
        if isinstance(written, str) and _may_be_a_url(path):
            return as_stored(written)
        return _without_login(written) if written and path == ("metric_logger", "tracking_uri") else written

    return in_reading_order(write(_plain(cfg), ()))


def _holds_credentials(path: KeyPath) -> bool:
    section, *inside = (key for key in path if isinstance(key, str))
    return section in _ROW_SECTIONS and bool(inside) and inside[0] in CREDENTIAL_ARGUMENTS


def _may_be_a_url(path: KeyPath) -> bool:
    return path == ("sync_to",) or (path[0] in (*_ROW_SECTIONS, "prompt") and path[-1] == "path")


def _without_login(url: str) -> str:
    """A login that ends in a reference stays, since its password is not spelt out."""
    scheme, separator, rest = url.partition("://")
    login, _, place = rest.rpartition("@")
    is_local = login.startswith("/")  # as in sqlite:///runs@home/mlflow.db
    return url if is_local or login.endswith("}") else scheme + separator + place


def _without_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_text(inner) for key, inner in value.items() if not isinstance(inner, str)}
    if isinstance(value, list):
        return [_without_text(inner) for inner in value if not isinstance(inner, str)]
    return None if isinstance(value, str) else value


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quote whatever would be read back as something else."""
        plain = text.isprintable() and isinstance(read_scalar(text), str)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
