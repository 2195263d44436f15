"""The TP plan: which modules are sharded. It is checked against the model before anything is built on it."""

import inspect
import logging
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from torch import nn

from tuner.config.components import resolve
from tuner.config.schema import Config
from tuner.core.ops.linear import Splittable
from tuner.errors import UserError, did_you_mean

log = logging.getLogger("tuner")
STYLES = ("colwise", "rowwise", "vocab", "experts", "replicate")
Plan = dict[str, str]


def plan_for(cfg: Config, model: nn.Module) -> Plan:
    """The config's plan as patterns and styles, or a refusal that names the entry to change."""
    where = f"tensor_parallel_plan ({cfg.origins.get('tensor_parallel_plan', 'the default')})"
    given = cfg.tensor_parallel_plan
    if given is None:
        raise UserError(
            f"{cfg.describe('tensor_parallel_dim')}, but {cfg.describe('tensor_parallel_plan')}.\n"
            "Set tensor_parallel_plan=auto, or tensor_parallel_dim=1."
        )
    if isinstance(given, str):
        plan = auto_plan(model)
    else:
        plan = _flattened(_from_component(given, where) if "_component_" in given else given)
    sharded = sharded_modules(plan, model, where)
    if not sharded:
        raise UserError(
            f"{where} shards nothing, so the TP ranks would repeat each other's work.\n"
            "Set tensor_parallel_plan=auto, or tensor_parallel_dim=1."
        )
    if cfg.sequence_parallel and (left := [name for name in _splittable(model) if name not in sharded]):
        raise UserError(
            f"{cfg.describe('sequence_parallel')}, which needs every matrix sharded, but {where} leaves "
            f"{pattern_of(left[0])} replicated.\nSet tensor_parallel_plan=auto, or sequence_parallel=false."
        )
    return plan


def auto_plan(model: nn.Module) -> Plan:
    """Each matrix is split in the style that it declares."""
    plan = {pattern_of(name): module.style for name, module in _splittable(model).items()}
    log.info("TP plan `auto`: %s", ", ".join(f"{pattern}: {style}" for pattern, style in plan.items()))
    return plan


def sharded_modules(plan: Mapping[str, str], model: nn.Module, where: str) -> set[str]:
    """The names of the modules that a plan shards."""
    modules = dict(model.named_modules())
    styles: dict[str, tuple[str, str]] = {}
    for pattern, style in plan.items():
        if style not in STYLES:
            hint = did_you_mean(str(style), STYLES)
            raise UserError(f"{where} gives {pattern} the style {style}.{hint}\nUse one of {', '.join(STYLES)}.")
        names = [name for name in modules if matches(name, pattern)]
        if not names:
            hint = did_you_mean(pattern, {pattern_of(name) for name in _splittable(model)})
            raise UserError(f"{where} has {pattern}, which matches no module of the model.{hint}\nFix or remove it.")
        for name in names:
            _check_style(modules[name], pattern, style, where)
            earlier, earlier_style = styles.setdefault(name, (pattern, style))
            if earlier_style != style:
                raise UserError(
                    f"{where} makes {name} {earlier_style} by {earlier} and {style} by {pattern}. Keep one."
                )
    sharded = {name for name, (_, style) in styles.items() if style != "replicate"}
    _check_whole_blocks(sharded, _splittable(model), where)
    return sharded


def matches(name: str, pattern: str) -> bool:
    """`*` stands for one part of a dotted name, or for some of one."""
    names, patterns = name.split("."), pattern.split(".")
    return len(names) == len(patterns) and all(map(fnmatchcase, names, patterns))


def pattern_of(name: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".*", name)


def _splittable(model: nn.Module) -> dict[str, Splittable]:
    modules = model.named_modules()
    return {name: module for name, module in modules if isinstance(module, Splittable) and module.style != "replicate"}


def _from_component(section: Mapping[str, object], where: str) -> Mapping[str, object]:
    arguments = {key: value for key, value in section.items() if key != "_component_"}
    component = resolve(str(section["_component_"]), where)
    try:
        inspect.signature(component if callable(component) else lambda: None).bind(**arguments)
    except TypeError as error:
        raise UserError(f"{where} does not suit {section['_component_']}: {error}.\nFix the plan's keys.") from None
    plan = component(**arguments) if callable(component) else component
    if not isinstance(plan, Mapping):
        raise UserError(
            f"{where}: {section['_component_']} gave a {type(plan).__name__}.\n"
            "It must return a mapping of module patterns to styles."
        )
    return plan


def _flattened(section: Mapping[str, object], prefix: str = "") -> Plan:
    """An override such as `tensor_parallel_plan.model.norm=replicate` arrives nested, and after the file's entries."""
    plan: Plan = {}
    for key, value in section.items():
        plan |= _flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": str(value)}
    return plan


def _check_style(module: nn.Module, pattern: str, style: str, where: str) -> None:
    if style == "replicate":
        return
    if not isinstance(module, Splittable):
        raise UserError(
            f"{where} makes {pattern} {style}, but that is a {type(module).__name__}, which can't be sharded.\n"
            "Name the projections themselves, or remove the entry."
        )
    if style != module.style:
        raise UserError(f"{where} makes {pattern} {style}, but it can only be {module.style}. Set it to that.")


def _check_whole_blocks(sharded: set[str], modules: dict[str, Splittable], where: str) -> None:
    together: dict[tuple[str, object], list[str]] = {}
    for name, module in modules.items():
        if module.style == "experts":  # they are a block of their own
            continue
        together.setdefault(("Tied weights are sharded alike", id(module.weight)), []).append(name)
        if module.sharded_with:
            together.setdefault(module.sharded_with, []).append(name)
        if module.style != "vocab":
            together.setdefault(("A block is sharded whole or not at all", name.rpartition(".")[0]), []).append(name)
    for (rule, _), names in together.items():
        inside, outside = [n for n in names if n in sharded], [n for n in names if n not in sharded]
        if inside and outside:
            missing = ", ".join(f"`{pattern_of(name)}: {modules[name].style}`" for name in outside)
            raise UserError(f"{where} shards {inside[0]} but not {outside[0]}.\n{rule}: add {missing}.")
