"""A config in torchtune's format, overrides included, into native keys."""

import logging
import re
from collections.abc import Iterator
from copy import deepcopy

from tuner.compat import (
    dataset_builders,
    inference_keys,
    logging_keys,
    model_builders,
    tokenizer_builders,
    training_keys,
)
from tuner.compat.recipe_names import check_method, refuse_missing_kinds
from tuner.compat.sections import COMPONENT, TorchtuneSection, Translation
from tuner.config.environment import Environment, KeyPath
from tuner.config.interpolation import escape, interpolate
from tuner.config.keys import all_keys, keys_of
from tuner.config.layers import merge
from tuner.config.other_trainers import OUR_KEYS
from tuner.config.schema import Config
from tuner.config.tree import OVERRIDES, Node, read_scalar
from tuner.errors import UserError, did_you_mean

log = logging.getLogger("tuner")


# Other trainers' keys that are refused even in a file, where torchtune would ignore them.
_DECIDE_THE_TRAINING = (
    *("learning_rate", "weight_decay", "num_train_epochs", "max_grad_norm", "max_length", "model_name_or_path"),
    *("per_device_train_batch_size", "gradient_checkpointing"),
)


def is_torchtune_config(tree: Node) -> bool:
    model = tree.value.get("model")
    return "checkpointer" in tree.value or (model is not None and COMPONENT in _children(model))


def translate(tree: Node, recipe: str | None = None, *, needs_model: bool = False) -> Node:
    """Whatever is not carried over as it was is reported here, in one warning."""
    variables = {name for _, node in _leaves(tree) for name in re.findall(r"\$\{\.*([\w-]+)", str(node.value))}
    tree = deepcopy(tree)
    refuse_missing_kinds(tree)
    origins = {path: node.origin for path, node in _leaves(tree)}
    environment = interpolate(tree)
    out = Translation(recipe, needs_model, Node({}, tree.origin))
    top = TorchtuneSection("", tree, out)

    kind = inference_keys.recipe_of(tree)
    folder = model_builders.translate_model(top, writes=kind in (None, "quantize"))
    if kind is None:
        dataset_builders.translate_rows(top)
        tokenizer_builders.translate_tokenizer(top, folder)
        training_keys.translate_training(top)
        logging_keys.translate_reporting(top)
        check_method(top)
    else:
        inference_keys.translate_serving(top, kind, folder)
    _pass_on_native_keys(top, variables)

    _restore_references(out.tree, environment, origins)
    if notice := out.notice():
        log.warning("%s", f"This config is in torchtune's format; `tune migrate` prints it in ours.\n{notice}")
    return out.tree


def _restore_references(tree: Node, environment: Environment, origins: dict[KeyPath, str]) -> None:
    """The translation is interpolated again, and must still say which of its values come from the environment."""
    references = environment.references
    moved = {f"from {'.'.join(map(str, path))}, {origins.get(path)}": each for path, each in references.items()}
    for path, node in _leaves(tree):
        reference = moved.get(node.origin) or references.get(path)
        if reference and node.value == reference.value:
            node.value = reference.text
        elif reference and type(node.value) in (int, float) and node.value == read_scalar(str(reference.value)):
            node.value = f"${{oc.decode:{reference.text}}}"
        elif isinstance(node.value, str):
            # Only a path is put together from other keys' values.
            is_path = "/" in node.value
            node.value = environment.conceal(escape(node.value)) if is_path else escape(node.value)


def _pass_on_native_keys(top: TorchtuneSection, variables: set[str]) -> None:
    """Ours work beside theirs. A key that neither reads is harmless there, but is most often a slip."""
    for key, node in list(top.left.items()):
        if key in keys_of(Config):
            top.out.tree.value[key] = merge(top.out.tree.value.get(key), node, key)
        elif key not in variables:
            elsewhere = [dotted for dotted, each in all_keys().items() if each.name == key]
            known = (OUR_KEYS.get(key) if key in _DECIDE_THE_TRAINING or node.origin in OVERRIDES else None) or next(
                iter(elsewhere), None
            )
            nearest = f" Did you mean {known}?" if known else did_you_mean(key, [*top.asked, *keys_of(Config)], 0.8)
            if nearest or node.origin in OVERRIDES:
                raise UserError(f"{key} ({node.origin}) is not a setting.{nearest}")
            top.ignore(key, "no recipe reads it. Settings for your own recipe go under custom")


def _children(node: Node) -> dict[str, Node]:
    return node.value if isinstance(node.value, dict) else {}


def _leaves(node: Node, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Node]]:
    if isinstance(node.value, dict | list):
        for key, child in node.value.items() if isinstance(node.value, dict) else enumerate(node.value):
            yield from _leaves(child, (*path, key))
    else:
        yield path, node
