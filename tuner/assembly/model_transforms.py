"""The transforms, with what they can't see for themselves: the data's tokens, the source's weights and the export."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from tuner import transforms
from tuner.assembly.vision import add_tower_for, unfreeze_vision
from tuner.checkpoint.adapters import source_tables
from tuner.config.no_decay import undecayed
from tuner.config.schema import Config
from tuner.core import ranks
from tuner.core.params import ParamSpec
from tuner.core.stage import Stage
from tuner.data import Data
from tuner.errors import UserError
from tuner.models.hf_config import changed_config, text_part
from tuner.transforms.lora_setup import token_tables
from tuner.transforms.token_rows import untrained

log = logging.getLogger("tuner")
_TOKENS_AT_A_TIME = 2**24


def apply_transforms(model: Stage, cfg: Config, data: Data | None = None) -> None:
    """Apply LoRA, quantisation or float8 as the config says. Call it on every rank, before `split_pipeline`.

    Where the data has images, it first adds the model's vision tower and projector.

    Args:
        model: The whole model, from `build_meta_model`. It is changed in place.
        cfg: The config, for `lora`, `qat`, `enable_fp8_training` and `vision.train`.
        data: It says whether there are images. With it, LoRA also trains the data's special tokens that the model has
            never learnt.

    Raises:
        UserError: A setting does not suit the model, as when an entry of `lora.targets` matches no layer.
    """
    add_tower_for(model, cfg, data is not None and data.has_images)
    new_tokens: set[int] = set()
    # A plan does without these few rows, which the real data and weights decide.
    if data is not None and cfg.lora and cfg.lora.tokens == "auto" and not model.provenance.source.config_only:
        new_tokens = ranks.on_rank_zero(lambda: _new_tokens(model, data))
    transforms.apply_transforms(model, cfg, new_tokens)
    unfreeze_vision(model, cfg)
    model.provenance.table_checks.append(partial(check_no_decay, cfg))


def check_no_decay(cfg: Config, specs: Mapping[str, ParamSpec]) -> None:
    """Refuse a pattern that matches no parameter now, since the optimizer is built only after the weights are read."""
    undecayed(cfg.optimizer, {name: spec.tied_names for name, spec in specs.items()})


def check_adapter_stands_alone(model: Stage, specs: Mapping[str, ParamSpec]) -> None:
    """An adapter that lacks some of what a recipe changed would silently give another model, so none is written."""
    provenance, adaptation = model.provenance, model.provenance.adaptation
    if adaptation is None:
        return
    plain = changed_config(provenance.source.config, {}, text_part(provenance.config)["vocab_size"])
    changes = [name for name, spec in specs.items() if spec.saved and not (spec.is_buffer or adaptation.owns(name))]
    changes += provenance.folds
    if provenance.config != plain:
        changes.append("config.json")
    if not changes:
        return
    problem = f"The recipe changes {changes[0]}, which a PEFT adapter does not hold"
    if part := model.vision_part(changes[0]):
        problem = f"The whole {part} trains, which a PEFT adapter does not hold (lora.targets can name it instead)"
    if not adaptation.merges:
        raise UserError(f"{problem}.\nSet save_adapter_weights_only=false, to export merged weights.")
    log.warning(f"{problem}, so the export has merged weights only.")
    provenance.adaptation = replace(adaptation, stands_alone=False)


def _new_tokens(model: Stage, data: Data) -> set[int]:
    listed = json.loads(data.tokenizer_files.files["tokenizer_config.json"])["added_tokens_decoder"]
    used = np.zeros(data.tokenizer_files.vocab_size, bool)
    for selection in data.splits["train"].selections:
        tokens = selection.corpus.tokens
        for first in range(0, len(tokens), _TOKENS_AT_A_TIME):
            used[tokens[first : first + _TOKENS_AT_A_TIME]] = True
    new = set(data.tokenizer_files.added_token_ids)
    known = model.provenance.source.architecture.vocab_size
    if candidates := [token for token in map(int, listed) if used[token] and token < known and token not in new]:
        for table in source_tables(model, [f"{name}.weight" for name in token_tables(model)]):
            new |= untrained(table, candidates)
    if new:
        named = ", ".join(listed[str(token)]["content"] for token in sorted(new))
        log.info(f"The model has not learnt {named}, so their rows train with the adapter. lora.tokens=[] stops that.")
    return new
