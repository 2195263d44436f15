"""Muon's settings: torch.optim.Muon's arguments, and those of the AdamW that trains the other parameters."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch

from tuner.config.schema import Config
from tuner.errors import UserError

_TORCH = {name: each.default for name, each in inspect.signature(torch.optim.Muon).parameters.items()}
_MOST_STEPS = 99  # as in torch


@dataclass(frozen=True, kw_only=True)
class MuonArguments:
    lr: float
    weight_decay: float = 0.0
    eps: float | None = None  # unset: each of the two has torch's default
    momentum: float = _TORCH["momentum"]
    nesterov: bool = _TORCH["nesterov"]
    ns_coefficients: tuple[float, float, float] = _TORCH["ns_coefficients"]
    ns_steps: int = _TORCH["ns_steps"]
    ns_dtype: str
    adjust_lr_fn: str | None = None
    adamw_lr: float | None = None
    betas: tuple[float, float] = (0.9, 0.999)
    fused: bool = True

    def of_muon(self) -> dict[str, Any]:
        names = ("lr", "weight_decay", "momentum", "nesterov", "ns_coefficients", "ns_steps", "adjust_lr_fn")
        return {name: getattr(self, name) for name in names} | {"eps": _TORCH["eps"] if self.eps is None else self.eps}

    def of_adamw(self) -> dict[str, Any]:
        lr = self.lr if self.adamw_lr is None else self.adamw_lr
        arguments = {"lr": lr, "weight_decay": self.weight_decay, "betas": self.betas, "fused": self.fused}
        return arguments if self.eps is None else arguments | {"eps": self.eps}


def check_muon_arguments(settings: MuonArguments, cfg: Config) -> None:
    coefficients, betas = settings.ns_coefficients, settings.betas
    rules = {
        "weight_decay": (_is_number(settings.weight_decay), "a number from 0"),
        "eps": (settings.eps is None or (_is_number(settings.eps) and settings.eps > 0), "a number above 0"),
        "momentum": (_is_number(settings.momentum, below=1), "from 0 to below 1"),
        "nesterov": (isinstance(settings.nesterov, bool), "true or false"),
        "ns_coefficients": (
            isinstance(coefficients, tuple) and [type(each) in (int, float) for each in coefficients] == [True] * 3,
            "a list of three numbers",
        ),
        "ns_steps": (
            type(settings.ns_steps) is int and 1 <= settings.ns_steps <= _MOST_STEPS,
            f"a whole number from 1 to {_MOST_STEPS}",
        ),
        "ns_dtype": (settings.ns_dtype in ("auto", "fp32", "bf16"), "auto, fp32 or bf16"),
        "adjust_lr_fn": (settings.adjust_lr_fn in ("match_rms_adamw", "original", None), "match_rms_adamw or original"),
        "adamw_lr": (settings.adamw_lr is None or _is_number(settings.adamw_lr), "a number from 0"),
        "betas": (
            isinstance(betas, tuple) and [_is_number(each, below=1) for each in betas] == [True] * 2,
            "a list of two numbers from 0 to below 1",
        ),
        "fused": (isinstance(settings.fused, bool), "true or false"),
    }
    for key, (holds, wanted) in rules.items():
        if not holds:
            raise UserError(f"{cfg.describe(f'optimizer.{key}')}, but must be {wanted}.")
    if cfg.optimizer_in_bwd:
        raise UserError(
            f"{cfg.describe('optimizer_in_bwd')} and {cfg.describe('optimizer._component_')}, whose ranks share out "
            "the matrices of many layers at once.\nSet optimizer_in_bwd=false, or use AdamW."
        )


def _is_number(value: Any, below: float = float("inf")) -> bool:
    """And not negative."""
    return type(value) in (int, float) and 0 <= value < below
