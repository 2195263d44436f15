"""The layers that `lora.targets` names, as peft knows them."""

import logging
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from tuner.config.schema.transforms import ALL_LINEARS, LoraConfig
from tuner.core.architecture import Architecture
from tuner.core.images import is_vision_name
from tuner.core.ops.linear import Projection
from tuner.core.ops.stacked_experts import StackedExperts
from tuner.core.stage import Stage
from tuner.errors import UserError, did_you_mean

log = logging.getLogger("tuner")


class Candidate(NamedTuple):
    """What peft adapts as one: a linear layer, a router, or a stack of experts."""

    parts: list[str]  # our names of the projections that hold its rows, or of the stack's parameter
    aliases: Sequence[str] = ()  # other names by which a target may choose it
    is_parameter: bool = False  # in transformers it is no linear layer, so peft has no dropout or DoRA for it
    is_router: bool = False
    vision_part: str | None = None  # `tower` or `projector`. Only a target that names one of those matches it,
    is_saved: bool = False  # unless the adapter that the run starts from has the layer


def names_vision(target: str) -> bool:
    """Whether a target is for the tower or the projector. A plain `q_proj` is the language model's."""
    return target in ("tower", "projector") or is_vision_name(target)


def candidates_of(model: Stage) -> dict[str, Candidate]:
    """By peft's names, all that is frozen in the model's blocks, and in any tower and projector."""
    routers, found = tuple(f"{name}." for name in model.router_modules()), dict[str, Candidate]()
    for name, module in model.named_modules():
        if isinstance(module, Projection) and module.style != "vocab" and not module.weight.requires_grad:
            new = Candidate([], is_parameter=module.is_bare_weight, is_router=f"{name}.".startswith(routers))
            found.setdefault(model.hf_name(name), new._replace(vision_part=model.vision_part(name))).parts.append(name)
        elif isinstance(module, StackedExperts):
            for stack in (stack for stack in module.features if not getattr(module, stack).requires_grad):
                aliases = [name, *(f"{name}.{alias}" for alias in module.stack_aliases.get(stack, ()))]
                aliases += [model.hf_name(alias) for alias in aliases]
                found[f"{model.hf_name(name)}.{stack}"] = Candidate([f"{name}.{stack}"], aliases, is_parameter=True)
    return found


def targeted(lora: LoraConfig, candidates: Mapping[str, Candidate]) -> dict[str, Candidate]:
    """Every target must match, whether or not another does."""
    found: set[str] = set()  # layers, and parts of layers
    left_out = False
    lacking = next((key for key in ("dropout", "use_dora") if getattr(lora, key)), None)
    for target in lora.targets:
        matches = {layer: names for layer, each in candidates.items() if (names := _names_matched(target, layer, each))}
        if not matches and names_vision(target):
            parts = list(dict.fromkeys(each.vision_part for each in candidates.values() if each.vision_part))
            raise UserError(
                f"{lora.describe('targets')}, but {target} matches no linear layer of the tower or the projector."
                f"{did_you_mean(target, candidates)}\nName {' or '.join(parts) or 'another'}, or set vision.train to "
                "train whole weights."
            )
        if not matches:
            endings = list(
                dict.fromkeys(n.rpartition(".")[2] for n, each in candidates.items() if not each.vision_part)
            )
            raise UserError(
                f"{lora.describe('targets')}, but {target} matches no linear layer in the model's blocks."
                f"{did_you_mean(target, [*endings, ALL_LINEARS, *candidates])}\nChoose among {', '.join(endings)}."
            )
        possible = [layer for layer in matches if not (lacking and candidates[layer].is_parameter)]
        if lacking and not possible:
            raise UserError(
                f"{lora.describe('targets')}, but {lora.describe(lacking)}, which peft does not have for experts or "
                f"their router.\nRemove {target} from lora.targets, or remove lora.{lacking}."
            )
        left_out |= len(possible) < len(matches)
        found.update(*(matches[layer] for layer in possible))
    if lacking and left_out:
        log.warning(f"{lora.describe(lacking)}, which peft does not have for routed experts, so they stay frozen.")
    chosen = {layer: each for layer, each in candidates.items() if found & {layer, *each.parts}}
    if widened := [layer for layer, each in chosen.items() if layer not in found and not found >= set(each.parts)]:
        log.warning(f"{lora.describe('targets')}, but {widened[0]} is one matrix, so all of it is adapted.")
    return chosen


def _names_matched(target: str, layer: str, candidate: Candidate) -> set[str]:
    if candidate.vision_part and not (names_vision(target) or candidate.is_saved):
        return set()
    if target == candidate.vision_part:
        return {layer}
    if target == ALL_LINEARS:
        return set() if candidate.is_router else {layer}
    if any(_ends_with(alias, target) for alias in candidate.aliases):
        return {layer}
    return {name for name in (layer, *candidate.parts) if _ends_with(name, target)}


def peft_targets(model: Stage, layers: Mapping[str, list[str]]) -> list[str]:
    """Last names alone where they match nothing else, and whole names otherwise."""
    endings = {layer.rpartition(".")[2] for layer in layers}
    if model.architecture.routings:  # peft would take a last name such as an MLP's for the experts' too
        return list(layers)
    names = {model.hf_name(name) for name, _ in model.named_modules()}
    exact = {name for name in names if name.rpartition(".")[2] in endings} == layers.keys()
    return sorted(endings) if exact and not model.provenance.config.get("text_config") else list(layers)


def adapter_parameters(lora: LoraConfig, a: Architecture) -> int:
    """With every linear layer a target: enough to size the disk before there is a model."""
    targets = [linear for sublayer in a.sublayers for linear in sublayer.lora_targets]
    return (lora.rank + lora.use_dora) * sum(linear.in_features + linear.out_features for linear in targets)


def _ends_with(name: str, target: str) -> bool:
    return fnmatchcase(f".{name}", f"*.{target}")
