"""The tables of docs/config.md, from the schema. `make docs` runs this."""

import sys
from dataclasses import MISSING, is_dataclass
from pathlib import Path

from tuner.config.keys import Key, all_keys, either, keys_of, kinds_of, section_in, words_of
from tuner.config.schema import Config
from tuner.config.schema.data import DataKeys
from tuner.config.schema.generation import GenerationKeys
from tuner.config.schema.grpo import GRPOKeys
from tuner.config.schema.objectives import ObjectiveKeys
from tuner.config.schema.run import RunKeys
from tuner.config.schema.training import ParallelKeys, TrainingKeys
from tuner.config.schema.transforms import TransformKeys

MARKER = "<!-- `make docs` writes the rest of this page from tuner/config/schema. -->"
_GROUPS = {
    "Model and optimizer": TrainingKeys,
    "Data and batches": DataKeys,
    "Adapters and quantisation": TransformKeys,
    "DPO and distillation": ObjectiveKeys,
    "Reinforcement learning": GRPOKeys,
    "Parallelism": ParallelKeys,
    "Saving, validation and reporting": RunKeys,
    "Generating and scoring": GenerationKeys,
    "Other keys": Config,
}


def with_reference(page: str) -> str:
    lines = [page[: page.index(MARKER)] + MARKER]
    listed: set[int] = set()
    for title, group in _GROUPS.items():
        lines += ["", f"## {title}", "", "| key | values | default | meaning |", "| --- | --- | --- | --- |"]
        sections: dict[str, Key] = {}
        for name, key in all_keys(group).items():
            if id(key.field) in listed:  # sections that share keys list them once
                continue
            listed.add(id(key.field))
            meaning = key.field.metadata["doc"]
            if section := section_in(key.type):
                meaning += _about_section(section, sections)
                sections[name] = key
            lines.append(f"| `{name}` | {_values(key)} | {_default(key)} | {meaning} |")
    return "\n".join(lines) + "\n"


def _about_section(section: type, earlier: dict[str, Key]) -> str:
    own = keys_of(section)
    for name, other in reversed(earlier.items()):
        theirs = keys_of(section_in(other.type))
        if any(key.field is theirs[key.name].field for key in own.values() if key.name in theirs):
            lacking = [f"`{key}`" for key in theirs if key not in own]
            return f" It takes the keys of `{name}`" + (f", but not {either(lacking)}." if lacking else ".")
    return "".join(f" {key.field.metadata['doc']}" for key in own.values() if key.rest)


def _values(key: Key) -> str:
    bounds = {"minimum": "≥", "above": ">", "maximum": "≤"}
    limits = " and ".join(
        f"{sign} {limit}" for b, sign in bounds.items() if (limit := key.field.metadata[b]) is not None
    )
    kinds = [f"{kind} {limits}".strip() if "number" in kind else kind for kind in kinds_of(key.type)]
    return either([*kinds, *(f"`{word}`" for word in words_of(key.type))] if kinds or words_of(key.type) else ["any"])


def _default(key: Key) -> str:
    if key.required:
        return "required"
    default = key.field.default
    if default is MISSING or is_dataclass(default):
        return ""
    return "unset" if default is None else f"`{str(default).lower() if isinstance(default, bool) else default}`"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_reference(path.read_text(encoding="utf-8")), encoding="utf-8")
