"""The defaults of Muon that differ from torch's. Nothing here imports torch."""

from tuner.config.changes import replaced
from tuner.config.resumed_run import resumed_identity
from tuner.config.schema import Config
from tuner.config.schema.training import OptimizerConfig

MUON = "torch.optim.Muon"
# The first makes AdamW's learning rate suit Muon. The second keeps an fp32 run in fp32, and so alike on every layout.
_DEFAULTS = {"adjust_lr_fn": "match_rms_adamw", "ns_dtype": "auto"}


def settle_muon(cfg: Config) -> Config:
    """Write them into the config, so that a run records them."""
    if cfg.optimizer._component_ != MUON:
        return cfg
    resumed = resumed_identity(cfg).get("settings", {})
    if resumed.get("optimizer._component_") == MUON and "optimizer.ns_dtype" not in resumed:
        return cfg  # a run of the first release goes on with torch's own class
    return replaced(cfg, {"optimizer.arguments": _DEFAULTS | cfg.optimizer.arguments})


def is_muon(optimizer: OptimizerConfig) -> bool:
    """Whether it is our Muon, with AdamW for what is no matrix of a block."""
    return optimizer._component_ == MUON and "ns_dtype" in optimizer.arguments
