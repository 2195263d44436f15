"""Configs that train nothing: those for quantisation, generation and evaluation."""

from pathlib import Path

from tuner.compat.sections import TorchtuneSection
from tuner.compat.tokenizer_builders import translate_tokenizer
from tuner.compat.training_keys import translate_device, translate_plan, translate_quantizer
from tuner.config.tree import Node

_RECIPES = {"prompt": "generate", "tasks": "eleuther_eval", "quantizer": "quantize"}


def recipe_of(tree: Node) -> str | None:
    """None for a config that trains."""
    trains = tree.value.keys() & {"dataset", "optimizer"}
    return None if trains else next((recipe for key, recipe in _RECIPES.items() if key in tree.value), None)


def translate_serving(top: TorchtuneSection, recipe: str, folder: Path) -> None:
    translate_device(top)
    if recipe == "quantize":
        translate_quantizer(top.required_section("quantizer"))
        top.differs("output_dir", "the result is a Hugging Face folder, quantized/, inside it")
        _refuse_a_runs_folder(top, folder)
        return
    if top.take("quantizer"):
        raise top.refuse("quantizer", "but torchtune's quantized files are not read. Set it to null.")
    translate_tokenizer(top, folder, trains=False)
    top.ignore("enable_kv_cache", "keys and values are always cached", unless=[True])
    for key in {"parallelize_plan", "tensor_parallel_plan"} & top.left.keys():
        if "tensor_parallel_dim" not in top.left:
            top.differs(key, "each process holds the whole model, unless tensor_parallel_dim says how many share it")
    translate_plan(top)
    top.carry("max_seq_length", "tokenizer.max_seq_len", int)
    if recipe == "generate":
        top.differs("prompt", "it is put in the model's chat template, or with none is continued as plain text")
        _prompt(top)


def _refuse_a_runs_folder(top: TorchtuneSection, folder: Path) -> None:
    """Given a run's starting model and its folder, our recipe takes that run's export."""
    output = top.out.tree.value.get("output_dir")
    if output and Path(output.value, "final").is_dir() and Path(output.value).resolve() not in folder.resolve().parents:
        raise top.refuse("output_dir", f"which holds a run, but the model to quantise is {folder}. Set another folder.")


def _prompt(top: TorchtuneSection) -> None:
    if not isinstance(top.left["prompt"].value, dict):
        top.carry("prompt", "prompt.user", str)
        return
    prompt = top.required_section("prompt")
    if isinstance(getattr(prompt.left.get("user"), "value", None), dict):
        user = prompt.required_section("user")
        if user.take("image"):
            raise user.refuse("image", "but tune does not have torchtune's vision models. Its own take prompt.images.")
        user.carry("text", "prompt.user", str)
        user.rest()
    prompt.pass_on("prompt", prompt.left)
