"""Imported by the fork server, so that no rank imports any of this again."""

import gc
from importlib import import_module

gc.disable()
for name in [
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torchao.optim",
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "pytest",
    "hypothesis",
    "tuner._public",
    "tuner.launch.worker",
]:
    import_module(name)
gc.freeze()  # a collection in a rank would copy every page that the fork shares
gc.enable()
