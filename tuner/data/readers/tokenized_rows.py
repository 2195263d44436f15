"""Rows that are already tokenised: `input_ids`, with `labels` or a loss mask."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tuner.data.notes import RowError, excerpt
from tuner.data.readers.values import as_list

_IGNORED = -100  # the label of a token that is not trained, as in transformers


class TokenDocument(NamedTuple):
    tokens: np.ndarray
    loss_mask: np.ndarray


def read_documents(values: Mapping[str, Any], columns: Mapping[str, str]) -> list[TokenDocument]:
    """Without padding. A packed row has several. `values` and `columns` are by part."""
    numbers = {part: _whole_numbers(value, columns[part]) for part, value in values.items()}
    tokens = numbers["input_ids"]
    for part, each in numbers.items():
        if part != "seq_lengths" and len(each) != len(tokens):
            raise RowError(
                f"{columns[part]!r} has {len(each):,} values, but {columns['input_ids']!r} has {len(tokens):,}. "
                "They need one for each token."
            )
        if part in ("mask", "attention_mask") and not np.isin(each, (0, 1)).all():
            raise RowError(f"{columns[part]!r} may hold only 0 and 1. To mark a pack's documents, give position_ids.")
    everywhere = np.ones(len(tokens), bool)
    present = numbers.get("attention_mask", everywhere).astype(bool)
    loss_mask = numbers.get("mask", everywhere).astype(bool) & present
    if "labels" in numbers:
        loss_mask &= numbers["labels"] != _IGNORED
        _check_labels(numbers["labels"], tokens, loss_mask, columns)
    documents = np.split(np.arange(len(tokens)), _later_starts(numbers, present, columns))
    return [TokenDocument(tokens[each], loss_mask[each]) for each in (each[present[each]] for each in documents)]


def prompt_and_answer(documents: list[TokenDocument]) -> tuple[str, str]:
    """As text to hash. A row with no prompt, such as one of plain text, is known by all its tokens."""
    tokens, loss_mask = (np.concatenate(each) for each in zip(*documents, strict=True))
    untrained = np.flatnonzero(~loss_mask[: len(np.trim_zeros(loss_mask, "b"))])
    start = untrained[-1] + 1 if len(documents) == 1 and untrained.any() else len(tokens)
    return tokens[:start].tobytes().hex(), tokens[start:].tobytes().hex()


def _whole_numbers(value: Any, column: str) -> np.ndarray:
    items = as_list(value.tolist() if hasattr(value, "tolist") else value, f"The column {column!r}")
    try:
        if all(isinstance(item, int) for item in items):
            return np.array(items, "<i8")
    except OverflowError:
        pass
    raise RowError(f"The column {column!r} is {excerpt(items)}, not a list of whole numbers.")


def _check_labels(labels: np.ndarray, tokens: np.ndarray, loss_mask: np.ndarray, columns: Mapping[str, str]) -> None:
    if not len(differing := np.flatnonzero(loss_mask & (labels != tokens))):
        return
    at = differing[0]
    is_shifted = (labels[:-1] == tokens[1:])[loss_mask[:-1]].all()
    fix = "They are shifted by one: leave that to tune." if is_shifted else f"A label is its token, or {_IGNORED}."
    raise RowError(
        f"At index {at}, {columns['labels']!r} has {labels[at]} and {columns['input_ids']!r} has {tokens[at]}. {fix}"
    )


def _later_starts(numbers: Mapping[str, np.ndarray], present: np.ndarray, columns: Mapping[str, str]) -> np.ndarray:
    """Where a packed row's documents begin, after its first."""
    if "seq_lengths" in numbers:
        lengths = numbers["seq_lengths"]
        if lengths.sum() != len(present) or (lengths < 0).any():
            raise RowError(f"{columns['seq_lengths']!r} must add up to the row's {len(present):,} tokens.")
        return np.cumsum(lengths)[:-1]
    if "position_ids" in numbers:
        later_tokens = np.flatnonzero(present)[1:]  # the first may continue a document of the row before
        return later_tokens[numbers["position_ids"][later_tokens] == 0]
    return np.empty(0, int)
