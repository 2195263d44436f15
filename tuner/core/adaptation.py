"""What LoRA did to a model, in plain values, so that a checkpoint's manifest can hold it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Adaptation:
    """Enough to merge the adapters and to write them for peft, from their tensors alone."""

    scale: float
    layers: dict[str, list[str]]  # peft's name of each adapted layer, and the projections that hold its rows
    token_layers: dict[str, str]  # peft's name of each table with trained rows, and ours; of tied tables, the first
    tokens: list[int]  # the ids of those rows, ascending
    nf4_blocks: dict[str, int]  # by projection
    peft_settings: dict[str, Any]  # adapter_config.json
    merges: bool  # the export holds merged weights
    stands_alone: bool = True  # the recipe changes nothing else, so the source and the adapters make the model

    def owns(self, parameter: str) -> bool:
        """Whether a parameter is an adapter's."""
        module, found, _ = parameter.rpartition(".adapter.")
        return bool(found) and module in self._modules

    @cached_property
    def _modules(self) -> set[str]:
        return {*self.token_layers.values(), *(part for parts in self.layers.values() for part in parts)}
