"""Adapters in peft's format: our tensors under its names, and its tensors as our starting values."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from tuner.config.saved_adapter import KEY_PREFIX, SETTINGS_FILE, WEIGHTS_FILE, SavedAdapter
from tuner.core.adaptation import Adaptation
from tuner.core.ops.stacked_experts import StackedExperts
from tuner.core.stage import Stage
from tuner.transforms.expert_lora import factor_names, from_peft, to_peft

_ENDINGS = {"a": "lora_A.weight", "b": "lora_B.weight", "magnitude": "lora_magnitude_vector"}
_ROWS = "token_adapter.trainable_tokens_delta"


def peft_files(adaptation: Adaptation, tensors: Mapping[str, Tensor]) -> dict[str, bytes]:
    renamed = {key: torch.cat([tensors[name] for name in names]) for key, names in _keys(adaptation)}
    modules = [layer.rpartition(".")[0] for layer in adaptation.stacks]
    for index, stack in enumerate(adaptation.stacks.values()):
        # peft wraps the module once for each adapted stack, the first innermost.
        wrapper = KEY_PREFIX + modules[index] + ".base_layer" * modules[index + 1 :].count(modules[index])
        a, b = to_peft(*(tensors[name] for name in factor_names(stack)))
        renamed |= {f"{wrapper}.{_ENDINGS['a']}": a, f"{wrapper}.{_ENDINGS['b']}": b}
    for layer, name in adaptation.token_layers.items():
        renamed[f"{KEY_PREFIX}{layer}.{_ROWS}"] = tensors[f"{name}.adapter.rows"]
    settings = json.dumps(adaptation.peft_settings, indent=2) + "\n"
    return {SETTINGS_FILE: settings.encode(), WEIGHTS_FILE: save(renamed, {"format": "pt"})}


def saved_tokens(saved: SavedAdapter, layer: str, is_embedding: bool) -> list[int]:
    """The ids of the rows that the adapter holds of one table, in its own order."""
    indices: Any = saved.settings.get("trainable_token_indices") or {}
    if isinstance(indices, list):
        return indices if is_embedding else []
    return next((ids for ending, ids in indices.items() if f".{layer}".endswith(f".{ending}")), [])


def saved_rows(saved: SavedAdapter, layer: str) -> Tensor:
    return _read(saved, f"{KEY_PREFIX}{layer}.{_ROWS}")


def saves_layer(saved: SavedAdapter, layer: str) -> bool:
    return f"{KEY_PREFIX}{layer}.{_ENDINGS['a']}" in saved.shapes


def saved_stack(saved: SavedAdapter, layer: str, experts: StackedExperts) -> tuple[str, int] | None:
    """The start of the keys of a stack's factors, and their rank. Only their shapes tell a module's stacks apart."""
    module, _, stack = layer.rpartition(".")
    inputs, outputs = experts.features[stack]
    for depth in range(len(experts.features)):
        wrapper = KEY_PREFIX + module + ".base_layer" * depth
        a, b = (saved.shapes.get(f"{wrapper}.{_ENDINGS[factor]}", ()) for factor in "ab")
        if a[1:] == (inputs,) and b == (outputs, a[0]) and a[0] and a[0] % experts.num_experts == 0:
            return wrapper, a[0] // experts.num_experts
    return None


def start_from(saved: SavedAdapter, model: Stage, adaptation: Adaptation, tables: Mapping[str, int]) -> None:
    """Give the adapters the saved values. `tables` has the number of saved rows of each table, by peft's name."""
    left = dict(saved.shapes)

    def take(key: str, wanted: tuple[int, ...]) -> None:
        if (found := left.pop(key, None)) != wanted:
            has = f"has {key} of shape {list(found)}" if found else f"lacks {key}"
            raise saved.refuse(f"{has}, where this model needs {list(wanted)}.\nSet model.path to its base model")

    for key, names in _keys(adaptation):
        if key.rpartition(".lora_")[0] + "." + _ENDINGS["a"] not in saved.shapes:
            continue  # a new target
        shapes = [model.get_parameter(name).shape for name in names]
        take(key, (sum(shape[0] for shape in shapes), *shapes[0][1:]))
        first = 0
        for name, shape in zip(names, shapes, strict=True):
            model.provenance.derived.pop(name, None)
            model.provenance.initializers[name] = partial(_fill, saved, key, first)
            first += shape[0]
    for layer, stack in adaptation.stacks.items():
        experts: Any = model.get_submodule(stack.rpartition(".")[0])
        if found := saved_stack(saved, layer, experts):
            for factor, name in zip("ab", factor_names(stack), strict=True):
                del left[key := f"{found[0]}.{_ENDINGS[factor]}"]
                model.provenance.initializers[name] = partial(_fill_stack, saved, key, factor)
    for layer, count in tables.items():
        key = f"{KEY_PREFIX}{layer}.{_ROWS}"
        if layer not in adaptation.token_layers:  # a tied head, whose rows are the embedding's
            left.pop(key, None)
        elif count:
            take(key, (count, model.get_parameter(f"{adaptation.token_layers[layer]}.adapter.rows").shape[1]))
    if left:
        raise saved.refuse(
            f"has {min(left)}, for which this run has no place.\nSet model.path to its base model and leave "
            "lora.targets unset, or merge it with peft and start from the result"
        )


def _keys(adaptation: Adaptation) -> Iterator[tuple[str, list[str]]]:
    """Each of peft's keys, with the parameters that are its rows."""
    for layer, parts in adaptation.layers.items():
        for name, ending in _ENDINGS.items():
            if name != "magnitude" or adaptation.peft_settings["use_dora"]:
                holders = parts[:1] if name == "a" else parts
                yield f"{KEY_PREFIX}{layer}.{ending}", [f"{part}.adapter.{name}" for part in holders]


def _fill(saved: SavedAdapter, key: str, first: int, tensor: Tensor) -> None:
    tensor.copy_(_read(saved, key)[first : first + len(tensor)])


def _fill_stack(saved: SavedAdapter, key: str, factor: str, tensor: Tensor) -> None:
    tensor.copy_(from_peft(factor, _read(saved, key), len(tensor)))


def _read(saved: SavedAdapter, key: str) -> Tensor:
    with safe_open(saved.weights, "pt") as file:
        tensor = file.get_tensor(saved.stored_keys.get(key, key))
    if not tensor.isfinite().all():
        raise saved.refuse(f"has values in {key} that are not finite. Use an earlier save of it")
    return tensor
