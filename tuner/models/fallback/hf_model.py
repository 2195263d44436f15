"""Building transformers' own model for an architecture that the decoder lacks, and finding its weights in a checkpoint.

transformers is an optional dependency, so it is imported where it is used.
"""

import json
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from tuner.models.hf_config import HFConfig
from tuner.models.weight_names import TextNames

_STACKINGS = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Otherwise every rank would repeat transformers' advice."""
    import transformers

    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(before)


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Modules that are built inside get real buffers, and leave torch's random numbers as they were."""
    hook = register_module_parameter_registration_hook(_on_meta)  # type: ignore[arg-type]
    try:
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            yield
    finally:
        hook.remove()


@quiet_transformers()
def build_model(hf: HFConfig) -> Any:
    """The language model alone, with parameters on the meta device. Buffers, such as RoPE's, get their real values."""
    import transformers

    version, model_type = f"transformers {transformers.__version__}", hf.get("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        raise hf.refuse(
            f"has model_type {model_type!r}, which neither tune nor {version} knows.\n"
            "Upgrade transformers or choose another model: code that comes with a model is never run"
        )
    try:
        config = _text_config(whole_config(hf.values))
        causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
        # The fused kernel would leave a soft cap out.
        attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
        options = {"dtype": torch.float32, "attn_implementation": attention, "trust_remote_code": False}
        with parameters_on_meta():
            model = transformers.AutoModelForCausalLM.from_config(config, **options) if causal else None
    except Exception as error:  # each architecture checks its config in its own way
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise hf.refuse(f"is refused by {version} ({reason}).\nRestore the model's own") from error
    if model is None or type(model.get_output_embeddings()) is not nn.Linear:
        raise hf.refuse(f"has model_type {model_type!r}, which is no causal language model. Choose one that is")
    if getattr(config, "output_router_logits", False):
        raise hf.refuse("has output_router_logits on, for a balancing loss that tune does not add. Set it to false")
    return model.train()


def blocks_of(model: Any, hf: HFConfig) -> nn.ModuleList:
    """The list of layers: the outermost of the lists that hold the most parameters."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module)]
    if not lists:
        raise hf.refuse("describes a model without a list of layers, which tune can't shard. Choose another model")
    return max(lists, key=lambda blocks: sum(parameter.numel() for parameter in blocks.parameters()))


def stored_names(model: Any, names: Collection[str], stored: Collection[str]) -> dict[str, list[str] | None]:
    """The stored tensors behind each of `names` that has any; None where they need more than renaming and stacking."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    text, known = TextNames.find(stored), dict.fromkeys(names, True)
    found: dict[str, list[tuple[list[int], int, str]]] = {}
    unreadable = set()
    for source in stored:
        if (own := text.own(source)) is None:
            continue
        name, pattern = rename_source_key(own, renamings, converters, model.base_model_prefix, known)
        if name not in known:
            name, pattern = own, None
        part = 0
        if pattern is not None:
            converter = next(converter for converter in converters if pattern in converter.source_patterns)
            part = converter.source_patterns.index(pattern)
            if [(type(op).__name__, getattr(op, "dim", None)) for op in converter.operations] not in _STACKINGS:
                unreadable.add(name)
        found.setdefault(name, []).append(([int(n) for n in re.findall(r"\.(\d+)\b", source)], part, source))
    return {n: None if n in unreadable else [s for *_, s in sorted(found[n])] for n in names if n in found}


@quiet_transformers()
def module_prefixes(values: Mapping[str, Any]) -> tuple[str, str]:
    """Where the class that config.json names keeps the language model and its head."""
    import transformers

    if not values.get("text_config"):
        return "model.", "lm_head."
    config = whole_config(values)
    named = getattr(transformers, next(iter(config.architectures or []), ""), None)
    try:
        with torch.device("meta"):
            whole = (named or transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)])(config)
        names = {module: name for name, module in whole.named_modules()}
        body = names[whole.get_input_embeddings()].rpartition(".")[0]
        return f"{body}.", f"{names[whole.get_output_embeddings()]}."
    except Exception:  # a tower may need a library that training its text does not
        return "model.language_model.", "lm_head."


def whole_config(values: Mapping[str, Any]) -> Any:
    """transformers' object for a config.json."""
    from transformers import AutoConfig

    with tempfile.TemporaryDirectory() as folder:  # only from a file does transformers decode all of its own JSON
        Path(folder, "config.json").write_text(json.dumps(dict(values)))
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = ""
    return config


def _text_config(config: Any) -> Any:
    if not getattr(config, "text_config", None):
        return config
    if hasattr(config, "tie_word_embeddings"):  # the whole model's setting outranks its part's
        config.text_config.tie_word_embeddings = config.tie_word_embeddings
    return config.text_config


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)
