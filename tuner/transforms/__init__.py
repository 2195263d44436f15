"""Changes to how a model's projections hold and multiply their weights. They fill slots, and never wrap or rename."""

import logging
from collections.abc import Collection, Mapping

from tuner.config.resumed_run import recorded_lora_layers, recorded_quantized_layers
from tuner.config.schema import Config
from tuner.config.schema.transforms import QatConfig
from tuner.core.architecture import Architecture
from tuner.core.devices import resolve_dtype
from tuner.core.ops.linear import Projection
from tuner.core.stage import Stage
from tuner.errors import UserError
from tuner.transforms.float8 import Float8
from tuner.transforms.lora import Lora
from tuner.transforms.lora_setup import Resumed, adapt

log = logging.getLogger("tuner")


def transforms_wanted(cfg: Config) -> str:
    """The first setting that asks for a transform, described; empty if none does."""
    if cfg.moe.freeze_router:
        return cfg.describe("moe.freeze_router")
    return next((cfg.describe(key) for key in ("lora", "qat", "enable_fp8_training") if getattr(cfg, key)), "")


def linears_of(model: Stage) -> dict[str, Projection]:
    """The language model's: all but the head, and routers that are no linear layers in transformers."""
    projections = {n: m for n, m in model.named_modules() if isinstance(m, Projection) and not model.vision_part(n)}
    return {name: each for name, each in projections.items() if each.style != "vocab" and not each.is_bare_weight}


def apply_transforms(model: Stage, cfg: Config, new_tokens: Collection[int] = ()) -> None:
    """Apply the transforms that the config turns on, to the whole model on the meta device."""
    if model.provenance.transformed:
        raise UserError("The recipe calls tuner.apply_transforms twice. Remove one call.")
    model.provenance.transformed = True
    linears, kind = linears_of(model), Lora
    if cfg.moe.freeze_router:
        for name in model.router_modules():
            model.get_submodule(name).requires_grad_(False)
    if cfg.qat or cfg.enable_fp8_training:
        warn_of_unrounded_experts(model.architecture, "qat" if cfg.qat else "enable_fp8_training")
    if cfg.enable_fp8_training:
        for linear in linears.values():
            linear.use_format(Float8())
    if cfg.qat:
        from tuner.transforms.qat import FakeQuantized, RoundedLora  # torchao is slow to import

        check_groups(cfg.quantization, linears)
        kind = RoundedLora
        for linear in linears.values():
            linear.use_format(FakeQuantized(cfg.quantization))
    if cfg.lora:
        adapt(
            model,
            cfg.lora,
            resolve_dtype(cfg),
            new_tokens=new_tokens,
            kind=kind,
            merges=not cfg.save_adapter_weights_only,
            freeze_router=cfg.moe.freeze_router,
            resumed=Resumed(recorded_lora_layers(cfg), recorded_quantized_layers(cfg)),
        )


def warn_of_unrounded_experts(architecture: Architecture, what_rounds: str) -> None:
    if architecture.routings:
        share = architecture.expert_parameter_count / architecture.parameter_count
        log.warning(
            f"{what_rounds} rounds the linear layers only. The routed experts, which are {share:.0%} of this model's "
            "weights, keep their precision."
        )


def check_groups(qat: QatConfig, linears: Mapping[str, Projection]) -> None:
    from tuner.transforms.qat import group_of

    size = qat.group_size
    if uneven := next((name for name, linear in linears.items() if linear.in_features % size), None):
        features = linears[uneven].in_features
        log.warning(
            f"qat.group_size is {size}, which does not divide the {features} inputs of {uneven}. Such layers get the "
            f"largest groups that divide both: here, {group_of(qat, features)}."
        )
