"""Refusing the settings for experts that a model or a layout would ignore."""

import math
from collections.abc import Mapping

from tuner.config.layout import Layout
from tuner.config.schema import Config
from tuner.core.architecture import Architecture
from tuner.errors import UserError


def check_expert_settings(cfg: Config, architecture: Architecture) -> None:
    moe, routings, name = cfg.moe, architecture.routings, cfg.model.path
    is_on = {
        "expert_parallel_dim": cfg.expert_parallel_dim > 1,
        "moe.aux_loss_coef": moe.aux_loss_coef,
        "moe.bias_update_rate": moe.bias_update_rate,
        "moe.freeze_router": moe.freeze_router,
    }
    if not routings and (key := next((key for key, on in is_on.items() if on), None)):
        raise UserError(
            f"{cfg.describe(key)}, but {name} has no routed experts, or trains through transformers.\nRemove {key}."
        )
    if moe.bias_update_rate and not any(routing.has_selection_bias for routing in routings):
        raise UserError(
            f"{cfg.describe('moe.bias_update_rate')}, but the routers of {name} have no selection bias to update.\n"
            "Remove it. To balance this model's experts, set moe.aux_loss_coef."
        )
    if moe.bias_update_rate and cfg.lora:
        raise UserError(
            f"{cfg.describe('moe.bias_update_rate')}, but a LoRA adapter can't hold the biases that it would change.\n"
            "Remove it, or train without lora. moe.aux_loss_coef works with LoRA."
        )


def check_experts_in_plan(cfg: Config, layout: Layout, tp_plan: Mapping[str, str]) -> None:
    if math.gcd(layout.ep, layout.tp) > 1 and "experts" not in tp_plan.values():
        raise UserError(
            f"{cfg.describe('expert_parallel_dim')}, which includes the TP ranks, but tensor_parallel_plan leaves the "
            "experts whole on each.\nGive them the style `experts`, or set tensor_parallel_plan=auto."
        )
