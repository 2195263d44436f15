"""Checks across the data keys. They read no file and import no torch."""

import re
from collections.abc import Iterator

from tuner.config.keys import keys_of
from tuner.config.schema import Config
from tuner.config.schema.data import (
    COLUMN_ALIASES,
    COLUMNS,
    LABEL,
    PAIR_COLUMNS,
    SIDES,
    DatasetConfig,
    HeldOutConfig,
    RowsConfig,
)
from tuner.errors import UserError, did_you_mean

SPLIT = re.compile(r"(?P<name>[\w.-]*)(?:\[(?P<start>-?\d+%?)?:(?P<stop>-?\d+%?)?\])?")
_ELSEWHERE = {
    "fraction": "It holds rows out of training: set dataset_val.fraction or dataset_test.fraction.",
    "weight": "It mixes training sets, and belongs under dataset.",
    "packed": "Held-out rows are scored one by one, with the same loss; it belongs under dataset.",
}
_FORMAT_COLUMNS = {
    "messages": {"messages", "system", "tools", "image", LABEL},
    "sharegpt": {"messages", "system", "tools", "image", LABEL},
    "alpaca": set(COLUMNS) - {"messages", "text", *SIDES},
    "prompt_completion": set(COLUMNS) - {"messages", "text", *SIDES},
    "text": {"text"},
    "preference": set(PAIR_COLUMNS),
    "tokenized": set(),
}


def check_data_keys(cfg: Config) -> None:
    """Refuse data keys that contradict each other, or that would have no effect."""
    for key, section in sections(cfg):
        _check_arguments(cfg, key, section)
        if isinstance(section, HeldOutConfig) and section.fraction is not None:
            _check_fraction(cfg, key, section)
        else:
            _check_reading(cfg, key, section)
            _check_column_map(cfg, key, section)
    _check_held_out(cfg)
    if any(not token.strip() for token in cfg.tokenizer.add_tokens):
        raise UserError(f"{cfg.describe('tokenizer.add_tokens')}, which has an empty token. Remove it.")


def has_rows(cfg: Config) -> bool:
    """A job that only generates needs no `dataset`, or only its `system_prompt`."""
    return any(section.path or section._component_ for section in cfg.dataset)


def require_rows(cfg: Config) -> None:
    if not has_rows(cfg):
        raise UserError("dataset.path is not set. Add it to the config, or add dataset.path=... to the command.")


def sections(cfg: Config) -> Iterator[tuple[str, RowsConfig]]:
    """Each data section that is set, with its dotted key."""
    for index, section in enumerate(cfg.dataset):
        yield f"dataset.{index}", section
    for key in ("dataset_val", "dataset_test"):
        if getattr(cfg, key) is not None:
            yield key, getattr(cfg, key)


def shown_key(cfg: Config, key: str) -> str:
    """A section's key as the user would write it: a lone training set has no index."""
    return "dataset" if key == "dataset.0" and len(cfg.dataset) == 1 else key


def _changed(section: RowsConfig) -> list[str]:
    default = type(section)()
    return [name for name in keys_of(section) if getattr(section, name) != getattr(default, name)]


def _check_arguments(cfg: Config, key: str, section: RowsConfig) -> None:
    for name in section.arguments:
        origin = cfg.origins.get(f"{key}.{name}")
        opening = f"{shown_key(cfg, key)}.{name}{f' ({origin})' if origin else ''} is not a key of this section."
        if name in _ELSEWHERE:
            raise UserError(f"{opening} {_ELSEWHERE[name]}")
        if section._component_ is None:
            raise UserError(opening + did_you_mean(name, keys_of(section)))


def _check_fraction(cfg: Config, key: str, section: HeldOutConfig) -> None:
    for name in _changed(section):
        if name not in ("fraction", "group_by"):
            raise UserError(
                f"{cfg.describe(f'{key}.{name}')}, but {key}.fraction takes its rows from dataset, read as they are "
                "there. Remove one of the two."
            )


def _check_reading(cfg: Config, key: str, section: RowsConfig) -> None:
    def refuse(name: str, problem: str) -> UserError:
        return UserError(f"{cfg.describe(f'{key}.{name}')}, {problem}")

    may_lack_rows = key == "dataset.0" and len(cfg.dataset) == 1 and section.path is None  # see require_rows
    if not section.path and section._component_ is None and not may_lack_rows:
        share = "" if isinstance(section, DatasetConfig) else f", or set {key}.fraction to hold out training rows"
        raise refuse("path", f"so there are no rows to read. Set it to a file, glob, folder or hub id{share}.")
    if section.split and section._component_ is None and not all(map(SPLIT.fullmatch, section.split.split("+"))):
        raise refuse("split", "which is not a split. Write a name or a slice of one: train, train[:95%], test[:100].")
    if section.encoding is not None:
        try:
            "".encode(section.encoding)
        except LookupError:
            raise refuse("encoding", "which is not a text encoding. Try utf-8, utf-16 or cp1252.") from None
    if section.delimiter not in (None, "tab") and (len(section.delimiter or "") != 1 or section.delimiter in '"\r\n'):
        raise refuse("delimiter", "which cannot separate cells. Give one character, or the word tab.")
    changed = _changed(section)
    if "max_skipped" in changed and section.on_error != "skip":
        raise refuse("max_skipped", f"but no row is skipped. Set {shown_key(cfg, key)}.on_error=skip, or remove it.")
    if section.format == "text":
        for name in ("system_prompt", "drop_reasoning", "prompt_style"):
            if name in changed:
                raise refuse(name, "but the format is text, which has no turns. Remove one of the two.")
    if not section.add_end_token and section.format != "text":
        raise refuse("add_end_token", f"which is for plain text. Set {shown_key(cfg, key)}.format=text, or remove it.")
    if section.group_by is not None and isinstance(section, HeldOutConfig):
        raise refuse("group_by", f"but it only chooses the rows of {key}.fraction, which is unset. Remove it.")


def _check_column_map(cfg: Config, key: str, section: RowsConfig) -> None:
    names = [COLUMN_ALIASES.get(name, name) for name in section.column_map]
    opening = cfg.describe(f"{key}.column_map")
    for name in names:
        if name not in COLUMNS:
            raise UserError(
                f"{opening}, but {name} is not one of our names.{did_you_mean(name, COLUMNS)} "
                f"Write {{our_name: your_column}}, where ours are {', '.join(COLUMNS)}."
            )
        if names.count(name) > 1:
            raise UserError(f"{opening}, which names two columns as the {name}. Keep one.")
    if len(set(section.column_map.values())) < len(names):
        raise UserError(f"{opening}, which names one column twice. Give each part its own.")
    allowed = [_FORMAT_COLUMNS[section.format]] if section.format else _FORMAT_COLUMNS.values()
    if not any(columns.issuperset(names) for columns in allowed):
        shape = f"{shown_key(cfg, key)}.format, which is {section.format}" if section.format else "one shape of row"
        raise UserError(
            f"{opening}, which does not fit {shape}. Map messages, or prompt and completion, or text; "
            "for DPO, chosen and rejected."
        )


def _check_held_out(cfg: Config) -> None:
    shares = {key: held for key, held in sections(cfg) if isinstance(held, HeldOutConfig) and held.fraction}
    if sum(held.fraction or 0 for held in shares.values()) >= 1:
        described = " and ".join(cfg.describe(f"{key}.fraction") for key in shares)
        raise UserError(f"{described}, which leaves no rows to train on. Hold out less, such as 0.05.")
    grouped = [key for key, held in shares.items() if held.group_by is not None]
    for index, section in enumerate(cfg.dataset):
        own = [] if section.group_by is None else [f"dataset.{index}"]
        if own and not shares:
            raise UserError(
                f"{cfg.describe(f'dataset.{index}.group_by')}, but no rows are held out. "
                "Set dataset_val.fraction or dataset_test.fraction, or remove it."
            )
        if len({section.group_by, *(held.group_by for held in shares.values())} - {None}) > 1:
            described = " and ".join(cfg.describe(f"{key}.group_by") for key in own + grouped)
            raise UserError(f"{described}, but one column must decide every held-out share. Set it once.")
