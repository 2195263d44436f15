"""torchtune's recipe names, and the kinds of training that tune does not have."""

import re
from pathlib import Path

from tuner.compat.sections import COMPONENT, TorchtuneSection, imports_torchtune, is_torchtunes
from tuner.config.schema import Config
from tuner.config.tree import Node
from tuner.errors import UserError

_FINETUNE = "full_finetune_distributed"
# Each with our recipe, and the native sections that its name promises.
ALIASES = {
    "full_finetune_single_device": (_FINETUNE, ()),
    "lora_finetune_single_device": (_FINETUNE, ("lora",)),
    "lora_finetune_distributed": (_FINETUNE, ("lora",)),
    "qat_single_device": (_FINETUNE, ("qat",)),
    "qat_distributed": (_FINETUNE, ("qat",)),
    "qat_lora_finetune_distributed": (_FINETUNE, ("qat", "lora")),
    "lora_dpo_single_device": ("dpo", ("lora",)),
    "lora_dpo_distributed": ("dpo", ("lora",)),
    "full_dpo_distributed": ("dpo", ()),
    "knowledge_distillation_single_device": ("distill", ()),
    "knowledge_distillation_distributed": ("distill", ()),
}
_TURN_ON = {
    "lora": "LoRA is off. Name a lora_ model builder, or set lora.rank",
    "qat": "QAT is off. Give a quantizer, or set qat=true",
}
_VISION = "torchtune's vision models (Llama 3.2 Vision, CLIP and Flux) or its builders of multimodal data"
_LACKING = {
    r"vision|multimodal|clip|flux": _VISION,
    r"llama4|moe|mixtral|deepseek|a\d+b|scout|maverick": "mixtures of experts (MoE) from torchtune's builders",
    r"ppo|ppoloss": "PPO",
    r"grpo\w*": "torchtune's experimental GRPO (`tune run grpo` takes a config of our own)",
    r"reward|classifier": "reward models or classifiers, such as PPO's",
    r"early_exit": "early-exit training",
}
_DEV_RECIPES = {
    "dev/generate_v2": "generate",
    "dev/generate_v2_distributed": "generate, with tensor_parallel_dim set to the number of processes",
    "dev/lora_finetune_distributed_multi_dataset": "lora_finetune_distributed, with a list under dataset",
}


def lacking(name: str) -> str | None:
    """The kind of model or training that a name of torchtune's belongs to, if tune does not have it."""
    return next(
        (kind for words, kind in _LACKING.items() if re.search(rf"(^|[\W_])({words})($|[\W_])", name.lower())), None
    )


def instead_of(kind: str) -> str:
    """What to add to a refusal of that kind."""
    if kind != _VISION:
        return ""
    return (
        "\nIt trains on images with SmolVLM, Qwen3.5, Qwen3-VL, Gemma 3 and Gemma 4, from a config in its own keys:\n"
        "  tune run --config small_data model.path=HuggingFaceTB/SmolVLM-256M-Instruct dataset.path=YOUR_ROWS"
    )


def our_recipe(name: str) -> str:
    """For a name that is no file or module of the user's."""
    if name in _DEV_RECIPES:
        raise UserError(f"tune does not have torchtune's recipe {name}. Run {_DEV_RECIPES[name]}.")
    if name.endswith(("_single_device", "_distributed")) and (kind := lacking(name)):
        raise UserError(f"The recipe {name} is for {kind}, which tune does not have.{instead_of(kind)}")
    return ALIASES[name][0] if name in ALIASES else name


def refuse_torchtunes_code(recipe: Path) -> None:
    if imports_torchtune(recipe):
        raise UserError(
            f"The recipe {recipe} imports torchtune, which tune does not provide.\n"
            f"Make your changes in a copy of ours, which takes the same config: `tune cp {_FINETUNE} my_recipe.py`."
        )


def check_alias(name: str, cfg: Config) -> None:
    """Our recipes train by whichever method the config says, and torchtune's by the one in their name."""
    for key in ALIASES[name][1]:
        if not getattr(cfg, key):
            raise UserError(f"The recipe is {name}, but {_TURN_ON[key]}; or leave the recipe out of the command.")
    if name.startswith("full_") and cfg.lora:
        raise UserError(
            f"The recipe is {name}, but {cfg.describe('lora.rank')}, so only adapters would train.\n"
            "Run a lora_ recipe, or leave the recipe out of the command."
        )


def refuse_missing_kinds(tree: Node) -> None:
    """Before any other fault, since mending that would not help. The loss tells most, so it comes first."""
    for key in sorted(tree.value, key=lambda key: key != "loss"):
        section = tree.value[key].value
        node = section.get(COMPONENT) if isinstance(section, dict) else None
        if node and is_torchtunes(str(node.value)) and (kind := lacking(node.value)):
            named = f"{key}.{COMPONENT} is {node.value} ({node.origin})"
            raise UserError(f"{named}, but tune does not have {kind}.{instead_of(kind)}")
        if key in ("grpo_samples", "ppo_batch_size", "early_exit_loss"):
            raise UserError(f"{key} is set ({tree.value[key].origin}), but tune does not have {lacking(key)}.")


def check_method(top: TorchtuneSection) -> None:
    native = top.out.tree.value
    if top.out.recipe in ALIASES and ALIASES[top.out.recipe][0] == "dpo" and "dpo" not in native | top.left:
        raise UserError(f"The recipe is {top.out.recipe}, but loss.{COMPONENT} is not torchtune.rlhf.loss.DPOLoss.")
    if "lora" not in native | top.left:
        top.ignore("save_adapter_weights_only", "the model has no adapter", unless=[False])
