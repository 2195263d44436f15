"""Defaults and checks across the keys for adapters and quantisation. Nothing here imports torch."""

from dataclasses import replace

from tuner.config.changes import replaced
from tuner.config.saved_adapter import with_adapter_settings
from tuner.config.schema import Config
from tuner.errors import UserError

LORA_LR = 2e-4


def settle_transform_keys(cfg: Config) -> Config:
    cfg = replace(cfg, qat=cfg.quantization if cfg.qat else None)
    if cfg.lora and cfg.lora.adapter is not None:
        cfg = replaced(cfg, {"lora": with_adapter_settings(cfg.lora)}, cfg.origins.get("lora"))
    if cfg.lora:
        if not cfg.lora.targets:
            raise UserError(f"{cfg.describe('lora.targets')}, so nothing would train. Name a layer, such as q_proj.")
        if "optimizer.lr" not in cfg.origins:
            cfg = replaced(cfg, {"optimizer.lr": LORA_LR})
    elif cfg.save_adapter_weights_only:
        raise UserError(
            f"{cfg.describe('save_adapter_weights_only')}, but LoRA is off, so there is no adapter.\n"
            "Set lora.rank, or save_adapter_weights_only=false."
        )
    formats = {
        "qat": cfg.qat,
        "lora.quantize_base": cfg.lora and cfg.lora.quantize_base,
        "enable_fp8_training": cfg.enable_fp8_training,
    }
    if len(keys := [key for key, on in formats.items() if on]) > 1:
        raise UserError(
            f"{' and '.join(map(cfg.describe, keys))}, but each is its own way to round the weights. Keep one."
        )
    for key, off in (("dropout", "0"), ("use_dora", "false")):
        if cfg.qat and cfg.lora and getattr(cfg.lora, key):
            raise UserError(
                f"{cfg.describe(f'lora.{key}')} and {cfg.describe('qat')}, which rounds the plain sum of a weight and "
                f"its adapter.\nSet lora.{key}={off}."
            )
    return cfg
