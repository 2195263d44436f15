"""A recipe's changes to the model: declaring them, and refusing those that would be lost."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from tuner.core.architecture import Architecture
from tuner.core.ops.linear import Adapter, is_in_adapter
from tuner.core.params import Fold, Initializer, ParamSpec
from tuner.core.stage import Provenance, Stage
from tuner.errors import UserError, did_you_mean
from tuner.models.builder import build_stage
from tuner.models.families import architecture_of
from tuner.parallel.activation_checkpoint import Checkpointed
from tuner.parallel.tp_plan import matches, pattern_of


def initialize(model: Stage, pattern: str, initializer: Initializer) -> None:
    """Give the matching parameters their first values, in place of any in the model's files.

    Args:
        model: From `build_meta_model`.
        pattern: Parameter names, in which `*` stands for one part, as in `model.layers.*.mlp.gain`.
        initializer: Fills a whole fp32 tensor in place, as the functions of `torch.nn.init` do. Its random numbers
            follow from the seed and the parameter's name, so every layout gets the same values.

    Raises:
        UserError: The pattern matches no parameter.
    """
    for name in _matching(pattern, dict(model.named_parameters()), "initialize", "parameter"):
        model.provenance.initializers[name] = initializer


def export_with(model: Stage, pattern: str, fold: Fold) -> None:
    """Say how modules that the recipe has changed are exported as those of an ordinary Hugging Face model.

    Args:
        model: From `build_meta_model`.
        pattern: Module names, in which `*` stands for one part, as in `model.layers.*.mlp`.
        fold: Gets a dict of one module's whole tensors, under names relative to the module. It returns the tensors of
            the unchanged module. Define it at the top level of the recipe, so that `tune export` can find it.

    Raises:
        UserError: The pattern matches no module.
    """
    for name in _matching(pattern, dict(model.named_modules()), "export_with", "module"):
        model.provenance.folds[name] = fold


_recent_references: deque[Stage] = deque(maxlen=4)


def unchanged_model(provenance: Provenance) -> Stage:
    """The model that an export's config.json describes."""
    return build_stage(architecture_of(provenance.config, provenance.source.name))


def reference_model(architecture: Architecture) -> Stage:
    """An unchanged model to compare a recipe's with. Only read it: building one is slow, so callers share it."""
    for model in _recent_references:
        if model.architecture == architecture:
            return model
    _recent_references.append(model := build_stage(architecture))
    return model


def parameter_table(model: Stage, unchanged: Stage) -> dict[str, ParamSpec]:
    """The whole model's parameters, once it is sure that each has a start and that the export can hold them."""
    names_of: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_of.setdefault(parameter, []).append(name)
    initializers, standard = model.provenance.initializers, dict(unchanged.named_parameters(remove_duplicate=False))
    derived, adapted = model.provenance.derived, model.provenance.adaptation is not None
    for parameter, (name, *tied) in names_of.items():
        if name not in standard and name not in initializers and name not in derived:
            raise UserError(
                f"The recipe adds the parameter {name}, and leaves it uninitialised.\n"
                f'Give it a start, such as tuner.initialize(model, "{pattern_of(name)}", torch.nn.init.zeros_).'
            )
        if parameter.ndim == 0:
            raise UserError(f"The recipe's parameter {name} has no dimension for FSDP to shard. Give it the shape [1].")
        if name not in derived and any(standard.get(other, object()) is not standard.get(name) for other in tied):
            raise UserError(f"The recipe ties {name} to {tied[0]}, which the export can't hold. Keep them apart.")
    buffers = model.stored_buffers()
    for name in buffers:
        if name not in unchanged.stored_buffers():
            raise UserError(f"The recipe adds the buffer {name}, and leaves it uninitialised. Create it on the CPU.")
    if not any(parameter.requires_grad for parameter in names_of):
        raise UserError("The recipe freezes every parameter, so there is nothing to train.")
    check_modules(model, unchanged)
    _check_exported_tensors(model, unchanged)
    specs = {}
    for p, (name, *tied) in names_of.items():
        saved = not adapted or p.requires_grad or name in initializers or is_in_adapter(model, name)
        owner, _, key = name.rpartition(".")
        always_fp32 = key in getattr(model.get_submodule(owner), "fp32_parameters", ())
        start = initializers.get(name), derived.get(name)
        specs[name] = ParamSpec(name, tuple(p.shape), tuple(tied), *start, saved=saved, always_fp32=always_fp32)
    return specs | {name: ParamSpec(name, tuple(buffer.shape), is_buffer=True) for name, buffer in buffers.items()}


def check_modules(stage: Stage, unchanged: Stage) -> None:
    """Refuse a module that would compute something else once exported, unless the recipe has said how it is held."""
    standard = dict(unchanged.named_modules())
    for name, module in stage.named_modules():
        if isinstance(module, nn.modules.dropout._DropoutNd) and module.p and not stage.seeds_torch_dropout:
            raise UserError(f"{name} is torch's dropout, whose masks change with the layout. Use tuner.Dropout.")
        if is_in_adapter(stage, name) or any(_is_within(name, folded) for folded in stage.provenance.folds):
            continue
        if change := next(_differences(module, standard.get(name), unchanged), None):
            raise _not_held(name, change)


def _differences(module: nn.Module, standard: nn.Module | None, unchanged: Stage) -> Iterator[str]:
    if standard is None:
        yield "is new"
        return
    kind: Any = next(
        c for c in type(module).__mro__ if not issubclass(c, FSDPModule) and c.__module__ != FSDPModule.__module__
    )
    if kind is not type(standard):
        yield f"is now a {kind.__name__}"
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    if any(
        not getattr(hook, "__module__", "").startswith("torch.") and not isinstance(hook, Adapter) for hook in hooks
    ):
        yield "has a forward hook"
    forward: Any = module.forward.forward if isinstance(module.forward, Checkpointed) else module.forward
    # transformers' layers wrap the forward of each subclass, FSDP's included.
    if getattr(forward, "__func__", None) not in (kind.forward, type(module).forward):
        yield "has another forward"
    for key, value in unchanged.settings_of(standard).items():
        if key not in ("training", "p") and getattr(module, key, None) != value:
            yield f"has another {key}"


def _check_exported_tensors(model: Stage, unchanged: Stage) -> None:
    tensors: dict[str, torch.Tensor] = {n: torch.empty_like(p, device="meta") for n, p in model.named_parameters()}
    tensors |= {each.source: torch.empty(each.shape, device="meta") for each in model.provenance.derived.values()}
    tensors = {name: tensor for name, tensor in tensors.items() if not is_in_adapter(model, name)}
    for module, fold in model.provenance.folds.items():
        if outer := [other for other in model.provenance.folds if other != module and _is_within(module, other)]:
            raise UserError(f"tuner.export_with names both {module} and {outer[0]}, which holds it. Keep one.")
        inside = {
            name.removeprefix(f"{module}."): tensors.pop(name) for name in list(tensors) if _is_within(name, module)
        }
        tensors |= {f"{module}.{name}": tensor for name, tensor in fold(inside).items()}
    standard = dict(unchanged.named_parameters())
    for name in {**tensors, **standard}:
        if name not in standard:
            raise _not_held(name.rpartition(".")[0], f"has the new parameter {name.rpartition('.')[2]}")
        if name not in tensors:
            raise _not_held(name.rpartition(".")[0], f"has no {name.rpartition('.')[2]} of its own")
        if tensors[name].shape != standard[name].shape:
            raise _not_held(name.rpartition(".")[0], f"has the shape {list(tensors[name].shape)}")


def _not_held(module: str, change: str) -> UserError:
    return UserError(
        f"In the recipe's model, {module or 'the root module'} {change}, and a Hugging Face export can't hold that.\n"
        f'Say how it folds into the usual weights with tuner.export_with(model, "{pattern_of(module)}", fold), or '
        "make the change through config.json's keys in tuner.build_meta_model."
    )


def _is_within(name: str, module: str) -> bool:
    return name == module or name.startswith(f"{module}.")


def _matching(pattern: str, names: Iterable[str], call: str, what: str) -> list[str]:
    found = [name for name in names if name and matches(name, pattern)]
    if not found:
        hint = did_you_mean(pattern, map(pattern_of, names))
        raise UserError(f"The recipe gives tuner.{call} the pattern {pattern}, which matches no {what}.{hint}")
    return found
