"""Model builders and checkpointers. The folder's config.json is the architecture; a builder is checked against it."""

import json
import re
import shlex
from pathlib import Path
from typing import Any, Literal

from tuner.compat.sections import COMPONENT, TorchtuneSection, is_torchtunes
from tuner.errors import did_you_mean

# The `model_type` in the config.json of each of torchtune's families.
_FAMILIES = {
    **dict.fromkeys(["llama2", "code_llama2", "llama3", "llama3_1", "llama3_2", "llama3_3"], "llama"),
    **dict.fromkeys(["qwen2", "qwen2_5"], "qwen2"),
    **dict.fromkeys(["phi3", "phi4"], "phi3"),
    **{name: name for name in ["qwen3", "mistral", "gemma", "gemma2"]},
}
_MODEL_TYPES = {name.upper(): kind for name, kind in _FAMILIES.items()} | {"PHI3_MINI": "phi3"}
_FAMILY = "|".join(sorted(_FAMILIES, key=len, reverse=True))  # so that llama3_1_8b is 8B, and not a Llama 3 of 1.8B
_BUILDER = re.compile(
    rf"torchtune\.models\.({_FAMILY})(\._\w+_builders)?\.(?P<lora>q?lora_)?(?P<family>{_FAMILY})"
    r"(_(?P<size>mini|\d+b|\d_\db))?(_base|_instruct)?"
)
_SHAPE_ARGUMENTS = (
    "vocab_size num_layers num_heads num_kv_heads head_dim embed_dim intermediate_dim max_seq_len norm_eps rope_base "
    "scale_factor tie_word_embeddings hidden_capping_value final_capping_value sliding_window_size "
    "query_pre_attn_scalar q_proj_bias k_proj_bias v_proj_bias q_norm k_norm"
)
_LORA_ARGUMENTS = "lora_attn_modules apply_lora_to_mlp apply_lora_to_output lora_rank lora_alpha lora_dropout use_dora"
_HF, _META = "FullModelHFCheckpointer", "FullModelMetaCheckpointer"
_STANDARD_WEIGHTS = re.compile(r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)")
_LLAMA2_VOCABULARIES, _LLAMA3_VOCABULARY = range(32_000, 32_100), 128_256


def translate_model(top: TorchtuneSection, *, writes: bool) -> Path:
    """Returns the folder of the model's weights."""
    model, checkpointer = top.required_section("model"), top.required_section("checkpointer")
    folder = _weights(top, checkpointer, "model")
    if (builder := _builder(model, folder))["lora"]:
        _adapters(model, quantized=builder["lora"] == "qlora_")
    model.pass_on("model", ["path", "revision"])
    if writes:
        _output(top, checkpointer)
    else:  # with an output_dir, our recipes would take the export of a run there in place of this model
        top.ignore("output_dir", "results are only printed, as in torchtune", unless=["./"])
        _only_read(checkpointer, top)
    checkpointer.rest()

    if teacher := top.section("teacher_checkpointer"):
        teacher_model = top.required_section("teacher_model")
        if _builder(teacher_model, _weights(top, teacher, "teacher"))["lora"]:
            teacher_model.ignore(f"{_LORA_ARGUMENTS} quantize_base", "a teacher's adapters stay zero, so it gets none")
        teacher_model.rest()
        _only_read(teacher, checkpointer)
    elif "teacher_model" in top.left:
        raise top.refuse("teacher_model", "but teacher_checkpointer, which says where its weights are, is not. Add it.")
    if reference := top.section("ref_checkpointer"):
        if _weights(top, reference, None).resolve() != folder.resolve():
            raise reference.refuse(
                "checkpoint_dir",
                f"but {checkpointer.describe('checkpoint_dir')}, and DPO's reference here is the model that it starts "
                "from.\nSet both to the same folder.",
            )
        _only_read(reference, checkpointer)
    return folder


def above_original(folder: Path) -> Path:
    """Meta's own files lie in original/, inside the Hugging Face folder."""
    return next((each.parent for each in [folder, folder.parent] if each.name == "original"), folder)


def _weights(top: TorchtuneSection, checkpointer: TorchtuneSection, native: str | None) -> Path:
    ours = top.node.value.get(native)
    if ours and isinstance(ours.value, dict) and getattr(ours.value.get("path"), "text", None):
        checkpointer.ignore(f"{COMPONENT} checkpoint_dir checkpoint_files model_type", f"{native}.path is read instead")
        return Path(ours.value["path"].text).expanduser()
    kind = checkpointer.component(
        [_HF, _META], "It reads weights in Hugging Face's format: convert yours to that, and name " + _HF + "."
    )
    folder = Path(checkpointer.required("checkpoint_dir"))
    if kind == _META:
        folder = above_original(folder)
    if not _description(folder) and _description(folder / "merged"):  # the epoch_N of one of our LoRA runs
        folder /= "merged"
    if native:
        checkpointer.give("checkpoint_dir", f"{native}.path", str(folder))
    if kind == _META:
        checkpointer.differs(COMPONENT, f"the Hugging Face weights in {folder} are read, and exports have that format")
        checkpointer.ignore("checkpoint_files", "Meta's files are not read")
    else:
        _check_files(checkpointer, folder)
    if checkpointer.out.needs_model and native:
        _require_weights(checkpointer, folder, kind)

    model_type = checkpointer.value("model_type", str)
    found = _description(folder).get("model_type")
    if model_type and model_type not in _MODEL_TYPES:
        nearest = did_you_mean(model_type.upper(), _MODEL_TYPES)
        raise checkpointer.refuse("model_type", f"which is not a dense text model that tune reads.{nearest}")
    if model_type and found and _MODEL_TYPES[model_type] != found:
        checkpointer.differs("model_type", f"config.json says {found}, and the weights are read as that")
    return folder


def _require_weights(checkpointer: TorchtuneSection, folder: Path, kind: str) -> None:
    fetch = f"`tune download HUB_ID --output-dir {shlex.quote(str(folder))}` fetches them"
    has_weights = any(_STANDARD_WEIGHTS.fullmatch(file.name) for file in folder.glob("*"))
    if kind == _META and not (has_weights and _description(folder)):
        raise checkpointer.refuse(
            "checkpoint_dir",
            f"but weights in Meta's format alone are not read, and {folder} has none in Hugging Face's.\n{fetch}; "
            "leave *.safetensors out of --ignore-patterns.",
        )
    if not folder.is_dir() and (folder.is_absolute() or len(folder.parts) != 2):  # two parts may be a hub id
        raise checkpointer.refuse("checkpoint_dir", f"but there is no such folder, so no weights.\n{fetch}.")


def _check_files(checkpointer: TorchtuneSection, folder: Path) -> None:
    """The folder's own index says which files are read. Other weights beside those must not be passed over."""
    listed = checkpointer.value("checkpoint_files", dict[str, str] | list[str], [])
    if isinstance(listed, dict):
        last = listed.get("max_filename", "")
        if not last.isdecimal() or listed.get("filename_format", "").count("{}") != 2:
            raise checkpointer.refuse(
                "checkpoint_files", "but needs a filename_format with {} twice, and a max_filename such as 00030."
            )
        listed = [listed["filename_format"].replace("{}", last)]
    for name in listed:
        if (folder / name).exists() and not _STANDARD_WEIGHTS.fullmatch(name):
            raise checkpointer.refuse(
                "checkpoint_files",
                f"and names {name}, but only model.safetensors, pytorch_model.bin and their indexed shards are read.\n"
                "Set checkpoint_dir to a Hugging Face folder with those weights, such as a run's epoch_N.",
            )
    if folder.is_dir() and (absent := [name for name in listed if not (folder / name).exists()]):
        checkpointer.differs("checkpoint_files", f"{absent[0]} is not there, and the folder's own weights are read")
    elif any(name.endswith(".bin") for name in listed) and any(folder.glob("model*.safetensors")):
        checkpointer.differs("checkpoint_files", "the safetensors files beside them are read in their place")


def _description(folder: Path) -> dict[str, Any]:
    """Empty where config.json is absent or broken, which a run reports when it reads the model."""
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _builder(model: TorchtuneSection, folder: Path) -> re.Match[str]:
    name = model.required(COMPONENT)
    builder = _BUILDER.fullmatch(name)
    if not builder:
        own = "" if is_torchtunes(name) else " Your own builder needs torchtune's modules, which tune does not provide."
        raise model.refuse(
            COMPONENT,
            f"which is not one of torchtune's builders that tune reads.{own}\nName one such as "
            f"torchtune.models.llama3_2.lora_llama3_2_1b. The families are {', '.join(_FAMILIES)}.",
        )
    model.ignore(_SHAPE_ARGUMENTS, "the architecture is that of the checkpoint's config.json")
    model.ignore("attn_dropout", "attention has no dropout", unless=[0])
    if description := _description(folder):
        _check_fit(model, builder, description, folder / "config.json")
    return builder


def _check_fit(model: TorchtuneSection, builder: re.Match[str], description: dict[str, Any], file: Path) -> None:
    family, found = builder["family"], description.get("model_type")
    if found == "llama" == _FAMILIES[family] and builder["size"]:  # the two generations share that model_type
        vocabulary = description.get("vocab_size")
        is_other = vocabulary == _LLAMA3_VOCABULARY if "llama2" in family else vocabulary in _LLAMA2_VOCABULARIES
        found = f"Llama {3 if 'llama2' in family else 2}" if is_other else found
    if found and found != _FAMILIES[family]:
        raise model.refuse(
            COMPONENT, f"but {file} describes a {found} model.\nName a builder of that family, or another checkpoint."
        )
    if builder["size"] and (size := _parameters(description)):
        named = 3.8 if builder["size"] == "mini" else float(builder["size"][:-1].replace("_", "."))
        if not 0.75 < size / 1e9 / named < 1.4:  # Gemma 2 "2B" has 2.6
            model.differs(
                COMPONENT, f"{file} describes another size, {size / 1e6:,.1f}M parameters, and that is what is used"
            )


def _parameters(description: dict[str, Any]) -> int | None:
    try:
        width, heads = description["hidden_size"], description["num_attention_heads"]
        head = description.get("head_dim") or width // heads
        attention = 2 * head * (heads + (description.get("num_key_value_heads") or heads))
        block = attention + 3 * description["intermediate_size"]
        is_tied = description.get("tie_word_embeddings", "gemma" in description["model_type"])
        return width * (description["num_hidden_layers"] * block + (2 - is_tied) * description["vocab_size"])
    except (KeyError, TypeError, ZeroDivisionError):
        return None


def _adapters(model: TorchtuneSection, quantized: bool) -> None:
    attention = model.required("lora_attn_modules", list[Literal["q_proj", "k_proj", "v_proj", "output_proj"]])
    mlp = ["gate_proj", "up_proj", "down_proj"] * model.value("apply_lora_to_mlp", bool, False)
    model.carry("lora_rank", "lora.rank", int, 8)
    model.carry("lora_alpha", "lora.alpha", float, 16.0)
    model.give("lora_attn_modules", "lora.targets", [name.replace("output", "o") for name in attention] + mlp)
    model.carry("lora_dropout", "lora.dropout", float)
    model.carry("use_dora", "lora.use_dora", bool)
    model.carry("quantize_base", "lora.quantize_base", bool, quantized)
    model.give(COMPONENT, "lora.tokens", [])
    model.ignore("apply_lora_to_output", "the output layer takes no adapter, so it stays frozen", unless=[False])


def _output(top: TorchtuneSection, checkpointer: TorchtuneSection) -> None:
    """torchtune's weights go to the checkpointer's folder, so that is where scripts look."""
    if output := checkpointer.carry("output_dir", "output_dir", str):
        if getattr(top.left.get("output_dir"), "text", None) == checkpointer.node.value["output_dir"].text:
            top.carry("output_dir", "output_dir", str)
        top.ignore("output_dir", f"everything is written to checkpointer.output_dir, {output}")
    else:
        output = top.carry("output_dir", "output_dir", str)
    checkpointer.carry("keep_last_n_checkpoints", "keep_last_n_checkpoints", int)
    checkpointer.ignore("safe_serialization", "exports are always safetensors", unless=[True])
    checkpointer.ignore("recipe_checkpoint", "a run resumes from output_dir/checkpoints")
    checkpointer.ignore(
        "adapter_checkpoint", "torchtune reads it only to resume. To start from an adapter, set lora.adapter=FOLDER"
    )
    resumes = top.value("resume_from_checkpoint", Literal["auto"] | bool | str, False)
    # False would start again over the old run's files. Nothing is overwritten here, so the run goes on instead.
    top.give("resume_from_checkpoint", "resume_from_checkpoint", resumes or "auto")
    root = Path(output or "")
    if resumes is True and (root / "recipe_state").is_dir() and not (root / "checkpoints").is_dir():
        raise top.refuse(
            "resume_from_checkpoint",
            f"but {root} holds a run of torchtune's, whose optimizer state tune cannot read.\nStart from its last "
            "epoch_N as checkpointer.checkpoint_dir, with a new output_dir and resume_from_checkpoint=False.",
        )


def _only_read(checkpointer: TorchtuneSection, main: TorchtuneSection) -> None:
    same = [main.node.value["output_dir"].value] if "output_dir" in main.node.value else []
    checkpointer.ignore("output_dir", "nothing is written for that model", unless=same)
    checkpointer.ignore("recipe_checkpoint adapter_checkpoint safe_serialization", "only that model's weights are read")
    checkpointer.rest()
