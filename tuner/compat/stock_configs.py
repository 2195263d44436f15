"""The names of torchtune's own configs, such as llama3_2/1B_lora_single_device, answered from what they spell.

The answer is in torchtune's format, because a script that uses such a name writes its overrides against that.
"""

import logging
import os
import re
from pathlib import Path
from typing import Any

from tuner.compat.recipe_names import instead_of, lacking
from tuner.config.writer import dump
from tuner.errors import UserError, did_you_mean

log = logging.getLogger("tuner")

DOWNLOADS = Path("/tmp")  # where torchtune's `download` puts a model, and its configs look for one
# For each family: its sizes, hub id and tokenizer.
_FAMILIES = {
    "llama2": ("7B 13B 70B", "meta-llama/Llama-2-{size}-hf", "llama2.llama2"),
    "code_llama2": ("7B", "meta-llama/CodeLlama-{size}-hf", "llama2.llama2"),
    "llama3": ("8B 70B", "meta-llama/Meta-Llama-3-{SIZE}-Instruct", "llama3.llama3"),
    "llama3_1": ("8B 70B 405B", "meta-llama/Meta-Llama-3.1-{SIZE}-Instruct", "llama3.llama3"),
    "llama3_2": ("1B 3B", "meta-llama/Llama-3.2-{SIZE}-Instruct", "llama3.llama3"),
    "llama3_3": ("70B", "meta-llama/Llama-3.3-{SIZE}-Instruct", "llama3.llama3"),
    "mistral": ("7B", "mistralai/Mistral-{SIZE}-v0.1", "mistral.mistral"),
    "gemma": ("2B 7B", "google/gemma-{size}", "gemma.gemma"),
    "gemma2": ("2B 9B 27B", "google/gemma-2-{size}", "gemma.gemma"),
    "phi3": ("mini", "microsoft/Phi-3-{size}-4k-instruct", "phi3.phi3_mini"),
    "phi4": ("14B", "microsoft/phi-4", "phi4.phi4"),
    "qwen2": ("0.5B 1.5B 7B", "Qwen/Qwen2-{SIZE}-Instruct", "qwen2.qwen2"),
    "qwen2_5": ("0.5B 1.5B 3B 7B 14B 32B 72B", "Qwen/Qwen2.5-{SIZE}-Instruct", "qwen2_5.qwen2_5"),
    "qwen3": ("0.6B 1.7B 4B 8B 14B 32B", "Qwen/Qwen3-{SIZE}", "qwen3.qwen3"),
}
_METHODS = ["full", "lora", "qlora", "dora", "qdora", "qat", "qat_full", "qat_lora", "lora_dpo", "full_dpo", "KD_lora"]
_NAME = re.compile(
    rf"(?P<family>\w+)/((?P<teacher>[\d.]+)B?_to_)?(?P<size>[\d.]+B|mini)_(?P<method>{'|'.join(_METHODS)})"
    r"(?P<variant>_single_device|_low_memory|_distributed|_multinode)?"
)
_NOT_TRAINING = {
    "generation": "tune run generate model.path=MODEL",
    "evaluation": "tune run eleuther_eval model.path=MODEL",
}
# Users copy these three, or override the model in them.
_SERVING: dict[str, dict[str, Any]] = {
    "generation": {"prompt": {"user": "Tell me a joke."}, "max_new_tokens": 300, "temperature": 0.6, "top_k": 300},
    "eleuther_evaluation": {"tasks": ["truthfulqa_mc2"], "max_seq_length": 4096, "batch_size": 8},
    "quantization": {
        "output_dir": str(DOWNLOADS / "torchtune" / "llama2_7B" / "quantized"),
        "quantizer": {"_component_": "torchtune.training.quantization.Int8DynActInt4WeightQuantizer"},
    },
}


def stock_config(name: str) -> str | None:
    """The text of our equivalent; None for a name that is not in torchtune's style."""
    if name.endswith((".yaml", ".yml")) or not re.fullmatch(r"([a-z]\w*/)?[\w.]+", name):
        return None
    if name in _SERVING:
        model, checkpointer = _model("llama2", "7B")
        tokenizer = {"tokenizer": _tokenizer("llama2")} if name != "quantization" else {}
        return _answer(name, {"model": model, "checkpointer": checkpointer, **tokenizer, **_SERVING[name]})
    family = name.rpartition("/")[0]
    for word, command in _NOT_TRAINING.items():
        if family in _FAMILIES and word in name:
            raise UserError(f"tune has no config named {name}, and needs none: `{command}`.")
    if family and (kind := lacking(name)):
        raise UserError(f"The config {name} is for {kind}, which tune does not have.{instead_of(kind)}")
    if family not in _FAMILIES:
        return None
    match = _NAME.fullmatch(name)
    teachers = "llama3_1" if family == "llama3_2" else family
    teacher = (teachers, f"{match['teacher']}B") if match and match["teacher"] else None
    models = [(family, match["size"]), *filter(None, [teacher])] if match else []
    if not (match and all(size in _sizes(each) for each, size in models) and bool(teacher) == ("KD" in name)):
        names = [f"{family}/{size}_{method}" for size in _sizes(family) for method in _METHODS[:-1]]
        raise UserError(f"tune has no equivalent of the config {name}.{did_you_mean(name, names)}")

    return _answer(name, _settings(match, teacher))


def _answer(name: str, values: dict[str, Any]) -> str:
    log.warning(
        f"{name} is answered with a config of our own for that model and method, whose values may not be "
        f"torchtune's. `tune cat {name}` shows them. To run as before, give --config the YAML file itself."
    )
    return f"# tune's equivalent of {name}, in torchtune's format. `tune migrate` prints it in ours.\n\n{dump(values)}"


def _sizes(family: str) -> list[str]:
    return _FAMILIES[family][0].split()


def _model(family: str, size: str, prefix: str = "") -> tuple[dict[str, Any], dict[str, Any]]:
    """The builder's section and the checkpointer's."""
    hub_id = _FAMILIES[family][1].format(SIZE=size, size=size.lower())
    downloaded = DOWNLOADS / hub_id.partition("/")[2]
    hub_id = hub_id.replace("Meta-Llama-3.1", "Llama-3.1")  # renamed on the hub since torchtune named its folders
    return (
        {"_component_": f"torchtune.models.{family}.{prefix}{family}_{size.lower().replace('.', '_')}"},
        {
            "_component_": "torchtune.training.FullModelHFCheckpointer",
            "checkpoint_dir": str(downloaded) if os.access(downloaded / "config.json", os.R_OK) else hub_id,
        },
    )


def _tokenizer(family: str) -> dict[str, Any]:
    return {"_component_": f"torchtune.models.{_FAMILIES[family][2]}_tokenizer"}


def _settings(name: re.Match[str], teacher: tuple[str, str] | None) -> dict[str, Any]:
    family, size, method = name["family"], name["size"], name["method"]
    adapts = "ora" in method
    prefix = "lora_" if adapts else ""
    model, checkpointer = _model(family, size, "qlora_" if method in ("qlora", "qdora") else prefix)
    values: dict[str, Any] = {
        "output_dir": str(DOWNLOADS / "torchtune" / f"{family}_{size}" / f"{method}{name['variant'] or ''}"),
        "model": model,
        "checkpointer": checkpointer,
        "tokenizer": _tokenizer(family),
        "dataset": {"_component_": "torchtune.datasets.alpaca_cleaned_dataset"},
        "optimizer": {"_component_": "torch.optim.AdamW", "lr": 3e-4 if adapts else 2e-5},
        "loss": {"_component_": "torchtune.modules.loss.CEWithChunkedOutputLoss"},
        "metric_logger": {"_component_": "torchtune.training.metric_logging.DiskLogger"},
        "epochs": 1,
        "batch_size": 2,
        "gradient_accumulation_steps": 8 if adapts else 1,
        "dtype": "bf16",
        "enable_activation_checkpointing": True,
    }
    if adapts:
        model |= {"lora_attn_modules": ["q_proj", "v_proj", "output_proj"], "apply_lora_to_mlp": True}
        model |= {"lora_rank": 8, "lora_alpha": 16, "use_dora": "dora" in method}
        schedule = "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup"
        values["lr_scheduler"] = {"_component_": schedule, "num_warmup_steps": 100}
    elif name["variant"] in ("_single_device", "_low_memory") and method == "full":
        values["optimizer"]["_component_"] = "torchao.optim.AdamW8bit"
    if "qat" in method:
        values["quantizer"] = {"_component_": "torchtune.training.quantization.Int8DynActInt4WeightQATQuantizer"}
    if "dpo" in method:
        values["tokenizer"]["max_seq_len"] = 1024
        values["dataset"]["_component_"] = "torchtune.datasets.stack_exchange_paired_dataset"
        values |= {"loss": {"_component_": "torchtune.rlhf.loss.DPOLoss"}, "max_steps_per_epoch": 1000}
    if teacher:
        values["teacher_model"], values["teacher_checkpointer"] = _model(*teacher)
    return values
