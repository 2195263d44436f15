"""What LoRA did to a model, in plain values, so that a checkpoint's manifest can hold it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tuner.core.images import is_vision_name


def in_whole_model(name: str, prefixes: tuple[str, str]) -> str:
    """The name of a language model's module beside a vision tower, given `Architecture.module_prefixes`."""
    body, head = prefixes
    if name.startswith("model.") and not (name.startswith(body) or is_vision_name(name)):
        return body + name.removeprefix("model.")
    return (head + f"{name}.".removeprefix("lm_head.")).rstrip(".") if f"{name}.".startswith("lm_head.") else name


@dataclass(frozen=True, kw_only=True)
class Adaptation:
    """Enough to merge the adapters and to write them for peft, from their tensors alone."""

    scale: float
    layers: dict[str, list[str]]  # peft's name of each adapted layer, and the projections that hold its rows
    token_layers: dict[str, str]  # peft's name of each table with trained rows, and ours; of tied tables, the first
    tokens: list[int]  # the ids of those rows, ascending
    nf4_blocks: dict[str, int]  # by projection, or by stack of experts
    peft_settings: dict[str, Any]  # adapter_config.json
    merges: bool  # the export holds merged weights
    stands_alone: bool = True  # the recipe changes nothing else, so the source and the adapters make the model
    stacks: dict[str, str] = field(default_factory=dict)  # peft's name of each adapted stack of experts, and ours
    stacks_transposed: bool = False  # the model has them as [experts, in, out]

    def owns(self, parameter: str) -> bool:
        """Whether a parameter is an adapter's."""
        module, found, _ = parameter.rpartition(".adapter.")
        return bool(found) and module in self._modules

    def in_whole_model(self, prefixes: tuple[str, str]) -> "Adaptation":
        """Some checkpoints name the layers as the text-only class does, where peft needs the whole model's names."""

        def renamed(by_layer: dict[str, Any]) -> dict[str, Any]:
            return {in_whole_model(layer, prefixes): value for layer, value in by_layer.items()}

        settings = dict(self.peft_settings)
        settings["target_modules"] = [in_whole_model(target, prefixes) for target in settings["target_modules"]]
        if "trainable_token_indices" in settings:
            settings["trainable_token_indices"] = renamed(settings["trainable_token_indices"])
        return replace(
            self, layers=renamed(self.layers), token_layers=renamed(self.token_layers), peft_settings=settings
        )

    @cached_property
    def _modules(self) -> set[str]:
        experts = {stack.rpartition(".")[0] for stack in self.stacks.values()}
        return {*self.token_layers.values(), *experts, *(part for parts in self.layers.values() for part in parts)}
