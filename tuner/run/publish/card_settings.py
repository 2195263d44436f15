"""The settings that a model card shows. One is left out unless a rule here chooses it."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from tuner.config.keys import all_keys, alternatives
from tuner.run.output.fingerprint import Identity
from tuner.run.publish.markdown import sealed, unsealed

HEADING = "Settings"  # of that section in a card

_OF_THE_RUN = ("recipe", "step", "epoch", "global_batch_size", "dtype")
_ALWAYS_SHOWN = (
    *("optimizer._component_", "optimizer.lr", "lr_scheduler.name", "lora.rank", "lora.alpha", "seed"),
    *("grpo.loss", "grpo.group_size", "grpo.max_new_tokens"),
)
_NAMES_IN_CODE = ("optimizer._component_", "lora.targets", "grpo.rewards", "grpo.tools")  # the only free text shown
_ROW = re.compile(r"\| `+ ?(.*?) ?`+ \| `+ ?(.*?) ?`+ \|\n")


def chosen_settings(identity: Identity) -> dict[str, Any]:
    """A value from the environment is there as its reference."""
    return {
        key: value
        for key, value in identity["settings"].items()
        if _may_be_published(key, value) and (key in _ALWAYS_SHOWN or key not in identity["at_default"])
    }


def without_private_settings(files: Mapping[str, bytes], card_name: str) -> dict[str, bytes]:
    """An export's files, from a checkpoint whose cards may list every setting, as the first release's do."""

    def kept(row: re.Match[str]) -> str:
        try:
            value = json.loads(row[2])
        except ValueError:
            value = row[2]
        return row[0] if row[1] in _OF_THE_RUN or _may_be_published(row[1], value) else ""

    cleaned = dict(files)
    for name, content in files.items():
        if name.rpartition("/")[2] == card_name and (text := unsealed(content)) is not None:
            before, heading, table = text.rpartition(f"\n## {HEADING}\n")
            cleaned[name] = sealed(before + heading + _ROW.sub(kept, table))
    return cleaned


def _may_be_published(key: str, value: Any) -> bool:
    """Keys that the schema limits to numbers and fixed words, and the optimizer's numeric arguments."""
    declared = all_keys().get(re.sub(r"\.\d+(?=\.)", "", key))
    if declared:
        return key in _NAMES_IN_CODE or _holds_no_free_text(declared.type)
    items = value if isinstance(value, list) else [value]
    return bool(re.fullmatch(r"optimizer\.\w+", key)) and all(isinstance(item, int | float) for item in items)


def _holds_no_free_text(hint: Any) -> bool:
    return all(
        option in (int, float, bool, type(None))
        or get_origin(option) is Literal
        or (get_origin(option) in (list, tuple) and all(map(_holds_no_free_text, get_args(option))))
        for option in alternatives(hint)
    )
