"""Building the config's optimizer over a rank's shards."""

import inspect
import logging
import math
from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tuner.config import other_trainers
from tuner.config.components import resolve
from tuner.config.layout import Layout
from tuner.config.muon_settings import is_muon
from tuner.config.no_decay import undecayed
from tuner.config.schema import Config
from tuner.config.schema.training import OptimizerConfig
from tuner.core import ranks
from tuner.core.libraries import quiet_torchao
from tuner.core.stage import Stages
from tuner.errors import UserError, did_you_mean
from tuner.optim.low_bit_adamw import LowBitAdamW, check_arguments
from tuner.optim.muon import Muon
from tuner.optim.muon_arguments import MuonArguments, check_muon_arguments

log = logging.getLogger("tuner")
# These look at whole rows or matrices, and would see a shard or its padding.
_NOT_ELEMENTWISE = ("adafactor", "muon", "shampoo", "soap", "lamb", "lars", "galore")
_LOW_BIT = {"AdamW8bit": 8, "AdamW4bit": 4, "Adam8bit": 8, "Adam4bit": 4}


def check_optimizer(cfg: Config, layout: Layout) -> tuple[type[Optimizer], dict[str, Any]]:
    """The optimizer's class and arguments, tried on small parameters. It needs no model."""
    described = cfg.describe("optimizer._component_")
    if ours := other_trainers.OUR_OPTIMIZERS.get(cfg.optimizer._component_):
        raise UserError(f"{described}, but must be the dotted name of a class. Did you mean {ours}?")
    with quiet_torchao():
        kind = resolve(cfg.optimizer._component_, described)
    if not (inspect.isclass(kind) and issubclass(kind, Optimizer)):
        raise UserError(f"{described}, which is not an optimizer.\nName a subclass of torch.optim.Optimizer.")
    accepted = inspect.signature(MuonArguments if is_muon(cfg.optimizer) else kind).parameters
    takes_anything = any(p.kind is p.VAR_KEYWORD for p in accepted.values())
    arguments: dict[str, Any] = {
        key: tuple(v) if isinstance(v, list) else v for key, v in cfg.optimizer.arguments.items()
    }
    for key, value in arguments.items():
        where = f"optimizer.{key} ({cfg.origins.get(f'optimizer.{key}', 'in the config')})"
        if key not in accepted and not takes_anything:
            hint = did_you_mean(key, [*accepted, "no_decay"])
            if other_trainers.is_theirs(key) and key != "weight_decay":  # that one is already in its place
                hint = f" {other_trainers.advice_for(key)}"
            raise UserError(f"{where} is not an argument of {kind.__name__}.{hint}\nFix or remove it.")
        if isinstance(value, str) and key in accepted and _takes_no_text(accepted[key]):
            hint = did_you_mean(value, ["true", "false"])
            raise UserError(f"{where} is the text {value!r}, but must be a number, true or false.{hint}")
    arguments["lr"] = cfg.optimizer.lr
    if "weight_decay" in accepted:
        arguments.setdefault("weight_decay", 0.0)
    if is_muon(cfg.optimizer):
        check_muon_arguments(MuonArguments(**arguments), cfg)
        return Muon, arguments
    shapes = [(2, 2)] if cfg.lora and not cfg.lora.use_dora else [(2, 2), (2,)]  # some take matrices only
    try:
        kind([nn.Parameter(torch.zeros(shape)) for shape in shapes], **arguments)
    except (ValueError, TypeError, RuntimeError, IndexError) as error:
        raise UserError(f"{described}, and it refuses these settings: {error}") from error
    closure = inspect.signature(kind.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise UserError(f"{described}, which evaluates the loss itself. Choose an optimizer that needs no closure.")
    if layout.tp * layout.cp * layout.dp_shard > 1 and any(word in kind.__name__.lower() for word in _NOT_ELEMENTWISE):
        raise UserError(
            f"{described}, which works on whole matrices, but {layout} shards them.\n"
            "Use data_parallel_replicate_dim or pipeline_parallel_dim for the ranks, or an optimizer such as AdamW."
        )
    if (bits := _bits(kind)) and "AdamW" not in kind.__name__ and arguments["weight_decay"]:
        raise UserError(f"{cfg.describe('optimizer.weight_decay')}, so use torchao.optim.AdamW{bits}bit instead.")
    if _needs_low_bit_adamw(kind, cfg.dtype):
        check_arguments(arguments, cfg.optimizer, cfg.dtype)
    return kind, arguments


def _bits(kind: type[Optimizer]) -> int | None:
    return _LOW_BIT.get(kind.__name__) if kind.__module__.startswith("torchao.") else None


def _needs_low_bit_adamw(kind: type[Optimizer], dtype: str) -> bool:
    return bool(_bits(kind)) or (dtype == "bf16" and kind is torch.optim.AdamW)


def _takes_no_text(parameter: inspect.Parameter) -> bool:
    annotation = str(parameter.annotation)
    return isinstance(parameter.default, int | float | tuple) or ("bool" in annotation and "str" not in annotation)


def build_optimizer(stages: Stages, cfg: Config) -> Optimizer:
    """Build the optimizer of this rank's trained parameters. Adam and AdamW are fused by default.

    With `torch.optim.Muon`, the result trains the blocks' matrices with Muon and the rest with AdamW, on any layout.

    Args:
        stages: The stages, after `load_weights`.
        cfg: The config, for `optimizer` and `dtype`.

    Returns:
        A torch optimizer. The `Engine` steps it, and sets its learning rate.

    Raises:
        UserError: The weights are not loaded yet, or the optimizer does not suit its arguments or the layout.
    """
    if "load_weights" not in stages.applied:
        raise UserError("The recipe calls tuner.build_optimizer before tuner.load_weights. Move it after that call.")
    kind, arguments = check_optimizer(cfg, stages.mesh.layout)
    groups = _groups(stages, cfg.optimizer)
    if kind is Muon:
        muon = Muon(groups, stages, cfg.seed, arguments)
        _announce(muon, stages, cfg.optimizer)
        return muon
    if _needs_low_bit_adamw(kind, cfg.dtype):
        return LowBitAdamW(groups, stages, cfg.seed, arguments, _bits(kind))
    if cfg.dtype == "bf16":
        log.warning(
            "%s does not round stochastically, so dtype bf16 loses small updates. Use AdamW or dtype=mixed.",
            kind.__name__,
        )
    if kind in (torch.optim.AdamW, torch.optim.Adam) and not {"foreach", "differentiable"} & arguments.keys():
        arguments.setdefault("fused", True)
    return kind(groups, **arguments)  # type: ignore[call-arg]


def _announce(muon: Muon, stages: Stages, settings: OptimizerConfig) -> None:
    """Say how Muon and AdamW divide the model, and what the settings then mean. Collective."""
    uses_muon = {parameter: group["use_muon"] for group in muon.param_groups for parameter in group["params"]}
    own = {shard.spec.name: uses_muon[shard.parameter] for shard in stages.shards if shard.parameter in uses_muon}
    sizes = Counter[bool]()
    for name, is_matrix in dict(item for each in ranks.from_all_ranks(own) for item in each.items()).items():
        sizes[is_matrix] += math.prod(stages.specs[name].shape)
    if ranks.rank() > 0:
        return
    others = f", and AdamW the other {sizes[False]:,}" if sizes[False] else ""
    log.info(f"Muon trains the {sizes[True]:,} parameters of the blocks' matrices{others}.")
    if not sizes[False]:
        for key in filter(settings.arguments.__contains__, ("adamw_lr", "betas")):
            log.warning(f"{settings.describe(key)}, which has no effect, since AdamW has nothing to train.")
    elif settings.arguments.get("adjust_lr_fn") != "match_rms_adamw" and "adamw_lr" not in settings.arguments:
        log.warning(
            f"{settings.describe('adjust_lr_fn')}, with which Muon needs a far higher rate than AdamW, but both train "
            "at optimizer.lr.\nSet optimizer.adamw_lr."
        )


def _groups(stages: Stages, optimizer: OptimizerConfig) -> list[dict[str, Any]]:
    """A fused step takes tensors of one mesh at a time, and under TP there are two."""
    spared = undecayed(optimizer, {name: spec.tied_names for name, spec in stages.specs.items()})
    groups: dict[object, dict[str, Any]] = {}
    for shard in stages.shards:
        if shard.parameter.requires_grad:
            options = {"weight_decay": 0.0} if shard.spec.name in spared else {}
            key = getattr(shard.parameter, "device_mesh", None), bool(options)
            groups.setdefault(key, {"params": [], **options})["params"].append(shard.parameter)
    return list(groups.values()) or [{"params": []}]  # a pipeline stage may be frozen whole
