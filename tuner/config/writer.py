"""A Config back into plain values and YAML, with no secret in them."""

import os
import re
from dataclasses import is_dataclass
from typing import Any

import yaml

from tuner.config.custom import Custom
from tuner.config.interpolation import escape
from tuner.config.keys import keys_of
from tuner.config.schema import Config
from tuner.config.tree import read_scalar

# Not every `_token` is a secret: eos_token and pad_token are part of the training.
_SECRET_KEY = re.compile(
    r"token|(.*[_-])?((hf|hub|auth|access|api|bearer|session)[_-]?token|(api|access|secret|private|wandb)[_-]?key"
    r"|secret|password|authorization)",
    re.IGNORECASE,
)
_SECRET_VARIABLE = re.compile(r"\w*(TOKEN|KEY|SECRET|PASSWORD)")
_SECRET_TEXT = re.compile(
    r"\bhf_[A-Za-z0-9]{30,}|(?<=://)[^/\s:@]+:(?!\$\{)[^/\s@]+(?=@)"
)  # hub tokens; logins in URLs
_SHORTEST_SECRET = 8  # shorter values turn up in other text by chance


def to_dict(cfg: Config) -> dict[str, Any]:
    """Every key with its value, as a config file would have them.

    A secret that is in the environment is written as `${oc.env:NAME}`, so that the result still repeats the run.
    Any other secret is left out.
    """
    values = _plain(cfg)
    secrets = dict.fromkeys(_under_secret_keys(values), "REDACTED")
    for name, value in os.environ.items():
        if value in secrets or (_SECRET_VARIABLE.fullmatch(name) and len(value) >= _SHORTEST_SECRET):
            secrets[value] = f"${{oc.env:{name}}}"
    return in_reading_order(_without(secrets, values))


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


def _is_secret(key: str, value: Any) -> bool:
    return isinstance(value, str) and bool(value) and bool(_SECRET_KEY.fullmatch(key))


def _under_secret_keys(value: Any, key: str = "") -> list[str]:
    if isinstance(value, dict):
        return [secret for name, inner in value.items() for secret in _under_secret_keys(inner, name)]
    if isinstance(value, list):
        return [secret for inner in value for secret in _under_secret_keys(inner, key)]
    return [value] if _is_secret(key, value) else []


def _without(secrets: dict[str, str], value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        kept = {k: v for k, v in value.items() if not (_is_secret(k, v) and secrets[v] == "REDACTED")}
        return {name: _without(secrets, inner, name) for name, inner in kept.items()}
    if isinstance(value, list):
        return [_without(secrets, inner, key) for inner in value]
    if _is_secret(key, value):
        return secrets[value]
    if not isinstance(value, str):
        return value
    text = escape(value)
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(escape(secret), secrets[secret])
    return _SECRET_TEXT.sub("REDACTED", text)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quote whatever would be read back as something else."""
        plain = text.isprintable() and isinstance(read_scalar(text), str)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
