"""What makes two launches the same training: recipe, model, data and settings, by content and never by path."""

import ast
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from tuner.config import Config, bundled, to_dict
from tuner.config.keys import keys_of, section_in
from tuner.config.layout import check_layout
from tuner.config.resumed_run import is_unset
from tuner.config.saved_adapter import SavedAdapter
from tuner.config.schema import Recipe
from tuner.config.writer import with_values
from tuner.core import ranks
from tuner.core.devices import cpu_micro_batch_tokens, resolve_dtype
from tuner.core.model_source import ModelSource
from tuner.models.hub import weights_digest
from tuner.run.output.function_sources import function_sources

Identity = dict[str, Any]

# Raise it in a release that corrects how rows are read, tokenised or held out, so that a refusal can name the cause.
DATA_VERSION = 2

# The first release did not record whether a recipe was bundled. These are the digests of its own.
_FIRST_RECIPES = {
    "0e8dc832702b18694b0940b4f11930c794380c18f28abc06d68832c4190bcc76": "full_finetune_distributed",
    "656f112093eee1fa9a96a7d5383c24c77500267bbb9e11369d70b6b8830be032": "dpo",
    "3f18dce31972cbbc128bc24ff205107dae558f219c21362e4ee7f14d9892fd4b": "distill",
}
_SPLIT_KEYS = {"train": "dataset", "val": "dataset_val", "test": "dataset_test"}
_COMPARED_BY_EFFECT = {"global_batch_size", "dtype"}
_UNTRAINED_MODEL_KEYS = {"_name_or_path", "transformers_version", "use_cache"}


def identify(
    cfg: Config,
    source: ModelSource,
    fingerprint: Mapping[str, str],
    rows_per_step: int,
    teacher: ModelSource | None = None,
) -> Identity:
    """Rank 0 only, since it reads the model's files."""
    settings = list(_settings(to_dict(cfg), Config))
    dp_size = check_layout(cfg, ranks.world_size()).dp_size
    identity = {
        "recipe": cfg.recipe and _recipe(cfg.recipe),
        "weights": weights_digest(source),
        "model_config": _model_config(source),
        "teacher": teacher and {"sha256": weights_digest(teacher), "config": _model_config(teacher)},
        "adapter": SavedAdapter(cfg.lora).digest() if cfg.lora and cfg.lora.adapter else None,
        "data": dict(fingerprint),
        "data_version": DATA_VERSION,
        "rows_per_step": rows_per_step,
        "cpu_micro_batch_tokens": cpu_micro_batch_tokens(cfg, source.architecture, dp_size),  # kept, and not compared
        "dtype": {"asked": cfg.dtype, "used": resolve_dtype(cfg)},
        "settings": {key: value for key, value, _ in settings},
        "from_environment": _from_environment(cfg),
        "at_default": [key for key, _, default in settings if default],
        "unset": [key for key, _, default in settings if not default and is_unset(cfg, key)],
    }
    if functions := {key: [name, _code_digest(code.encode())] for key, name, code in function_sources(cfg)}:
        identity["functions"] = functions
    return json.loads(json.dumps(identity))  # as it will be read back


def _recipe(recipe: Recipe) -> dict[str, Any]:
    """A copy counts as the bundled recipe for as long as their code is the same."""
    code = _code_digest(recipe.path.read_bytes())
    same = (name for name, path in bundled.recipes().items() if _code_digest(path.read_bytes()) == code)
    return {"name": recipe.name, "code": code, "bundled": next(same, None)}


def _known_as(recipe: dict[str, Any]) -> set[str]:
    """A bundled recipe is known by its name too, since a later release may edit it."""
    name = recipe.get("bundled") or _FIRST_RECIPES.get(recipe["code"])
    return {recipe["code"], name} if name else {recipe["code"]}


def _from_environment(cfg: Config) -> dict[str, str | None]:
    """The settings that are stored as references, each with its value's hash; None for one that is not compared."""
    stored = {key: value for key, value, _ in _settings(to_dict(cfg), Config)}
    actual = {key: value for key, value, _ in _settings(with_values(cfg), Config)}
    found: dict[str, str | None] = {}
    for key in stored:
        # A whole section may come from one variable.
        value = actual[key] if key in actual else {k: v for k, v in actual.items() if k.startswith(f"{key}.")}
        if value != stored[key]:
            found[key] = None if key.startswith("custom.") else _value_digest(value)
    return found


def _value_digest(value: Any) -> str:
    """The same for 1 and 1.0."""
    value = json.loads(json.dumps(value), parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n)
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _model_config(source: ModelSource) -> dict[str, Any]:
    return {key: value for key, value in source.config.items() if key not in _UNTRAINED_MODEL_KEYS}


def differences(saved: Identity, current: Identity, cfg: Config) -> list[str]:
    """A phrase for each way in which the training has changed."""
    found = []
    was, now = saved["recipe"], current["recipe"]
    if was and now and not _known_as(was) & _known_as(now):
        renamed = was["name"] != now["name"]
        found.append(
            f"the recipe is {now['name']}, and was {was['name']}" if renamed else "the recipe's code has changed"
        )
    if saved["weights"] != current["weights"]:
        found.append(f"{cfg.describe('model.path')}, a model with other weights")
    elif keys := _differing(saved["model_config"], current["model_config"]):
        found.append(f"{cfg.describe('model.path')}, a model whose config.json differs in {', '.join(keys)}")
    if saved.get("adapter") != current.get("adapter"):
        found.append(f"{cfg.describe('lora.adapter')}, which is not the adapter that it started from")
    if saved.get("teacher") != current.get("teacher"):
        found.append(f"{cfg.describe('teacher.path')}, which is not the teacher that it had")
    for key, (name, code) in current.get("functions", {}).items():
        earlier_name, earlier_code = saved.get("functions", {}).get(key, (None, None))
        if name == earlier_name and code != earlier_code:
            found.append(f"{cfg.describe(key)}, whose code has changed")
    for split in _differing(saved["data"], current["data"]):
        change = "is new" if split not in saved["data"] else "is gone" if split not in current["data"] else None
        change = change or "gives other tokens (from its rows, images, tokenizer or template)"
        found.append(f"{_SPLIT_KEYS[split]} {change}")
    if saved["rows_per_step"] != current["rows_per_step"]:
        found.append(
            f"a step has {current['rows_per_step']} rows, and had {saved['rows_per_step']} "
            f"(global_batch_size={saved['rows_per_step']} keeps that on any layout)"
        )
    if all(saved["dtype"][key] != current["dtype"][key] for key in ("asked", "used")):
        found.append(f"{cfg.describe('dtype')}, and was {saved['dtype']['used']}")
    return found + list(_changed_settings(saved, current, cfg))


def restated(saved: Identity, current: Identity) -> Identity:
    """An unchanged run's identity, with its settings as this release stores them.

    An older record may spell out values from the environment, which every new checkpoint would copy. It also lacks the
    keys that were added since.
    """
    added = [key for key in current["at_default"] if key not in saved["settings"]]
    settings = {key: current[key] for key in ("settings", "from_environment")}
    return saved | settings | {"at_default": saved["at_default"] + added}


def _changed_settings(saved: Identity, current: Identity, cfg: Config) -> Iterator[str]:
    was, now = saved["settings"], current["settings"]
    before, after = setting_digests(saved), setting_digests(current)
    for key in _differing(before, after):
        if None in (before.get(key, ""), after.get(key, "")) or _was_redacted(key, saved, current):
            continue
        # A key that only one version of tune has changes nothing while it is at its default.
        if (key in was and key in now) or key not in saved["at_default"] + current["at_default"]:
            origin = cfg.origins.get(key) or cfg.origins.get(key.replace(".", ".0.", 1))
            new, old = (json.dumps(side[key], ensure_ascii=False) if key in side else "unset" for side in (now, was))
            earlier = "which had another value" if old == new else f"and was {old}"
            yield f"{key} is {new}{f' ({origin})' if origin else ''}, {earlier}"


def setting_digests(identity: Identity) -> dict[str, str | None]:
    """A hash of each setting's value, wherever it came from; None for one that is not compared."""
    digests = {key: _value_digest(value) for key, value in identity["settings"].items()}
    return digests | identity.get("from_environment", {})


def _was_redacted(key: str, saved: Identity, current: Identity) -> bool:
    """Identities without `from_environment` left out, or blanked, whatever text looked like a secret."""
    if "from_environment" in saved:
        return False
    if key in saved["settings"]:
        return any(mark in json.dumps(saved["settings"][key]) for mark in ("REDACTED", "${oc.env:"))
    is_free_text = key.startswith(("custom.", "optimizer.")) or key.endswith(".system_prompt")
    return is_free_text and isinstance(current["settings"][key], str)


def _differing(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    return [key for key in {**current, **saved} if saved.get(key) != current.get(key)]


def _settings(values: dict[str, Any], section: Any, prefix: str = "") -> Iterator[tuple[str, Any, bool]]:
    """The dotted name and value of each key that affects the training, and whether it is at its default."""
    keys = keys_of(section) if section else {}
    rest = next((key for key in keys.values() if key.rest), None)
    for name, value in values.items():
        key = keys.get(name, rest)
        if (key and not key.field.metadata["trains"]) or prefix + name in _COMPARED_BY_EFFECT:
            continue
        inner = section_in(key.type) if key else None
        if inner and isinstance(value, list):
            for index, item in enumerate(value):
                yield from _settings(item, inner, f"{prefix}{name}.{index}.")
        elif isinstance(value, dict):
            yield from _settings(value, inner, f"{prefix}{name}.")
        else:
            declared = key is not None and not key.rest
            default = key and (
                key.field.default_factory() if callable(key.field.default_factory) else key.field.default
            )
            yield prefix + name, value, declared and value == default


def _code_digest(source: bytes) -> str:
    """Blind to comments, docstrings and layout, and to the empty fields that Python versions add to the tree."""

    def outline(node: Any) -> Any:
        if isinstance(node, ast.Constant):
            return repr(node.value)
        if isinstance(node, ast.AST):
            parts = {name: outline(value) for name, value in ast.iter_fields(node)}
            return [type(node).__name__, {name: part for name, part in parts.items() if part not in (None, [])}]
        if isinstance(node, list):
            kept = (item for item in node if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant)))
            return [part for part in map(outline, kept) if part != repr("")]
        return node

    return hashlib.sha256(json.dumps(outline(ast.parse(source)), sort_keys=True).encode()).hexdigest()
