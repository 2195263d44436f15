"""The layers that `lora.targets` names, as peft knows them."""

import logging
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from tuner.config.schema.transforms import ALL_LINEARS, LoraConfig
from tuner.core.architecture import Architecture
from tuner.core.stage import Stage
from tuner.errors import UserError, did_you_mean

log = logging.getLogger("tuner")


def targeted(
    lora: LoraConfig, model: Stage, linears: Collection[str], resumed_layers: Collection[str]
) -> dict[str, list[str]]:
    """Each targeted layer, with its projections. Every target must match, whether or not another does."""
    if ALL_LINEARS in lora.targets and (recorded := set(resumed_layers) & set(linears)):
        linears = [name for name in linears if name in recorded]
    layers: dict[str, list[str]] = {}
    for name in linears:
        layers.setdefault(model.hf_name(name), []).append(name)
    found: set[str] = set()
    for target in lora.targets:
        names = {name for name in (*layers, *linears) if target == ALL_LINEARS or _ends_with(name, target)}
        if not names:
            endings = list(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise UserError(
                f"{lora.describe('targets')}, but {target} matches no linear layer in the model's blocks."
                f"{did_you_mean(target, [*endings, ALL_LINEARS, *layers])}\nChoose among {', '.join(endings)}."
            )
        found |= names
    chosen = {layer: parts for layer, parts in layers.items() if found & {layer, *parts}}
    if widened := [layer for layer, parts in chosen.items() if layer not in found and not found >= set(parts)]:
        log.warning(f"{lora.describe('targets')}, but {widened[0]} is one matrix, so all of it is adapted.")
    return chosen


def peft_targets(model: Stage, layers: Mapping[str, list[str]]) -> list[str]:
    """Last names alone where they match nothing else, and whole names otherwise."""
    endings = {layer.rpartition(".")[2] for layer in layers}
    names = {model.hf_name(name) for name, _ in model.named_modules()}
    exact = {name for name in names if name.rpartition(".")[2] in endings} == layers.keys()
    return sorted(endings) if exact and not model.provenance.config.get("text_config") else list(layers)


def adapter_parameters(lora: LoraConfig, a: Architecture) -> int:
    """With every linear layer a target: enough to size the disk before there is a model."""
    targets = [linear for sublayer in a.sublayers for linear in sublayer.lora_targets]
    return (lora.rank + lora.use_dora) * sum(linear.in_features + linear.out_features for linear in targets)


def _ends_with(name: str, target: str) -> bool:
    return fnmatchcase(f".{name}", f"*.{target}")
