"""Rows that repeat each other, within a split or across splits."""

from collections.abc import Mapping

import numpy as np

from tuner.data.notes import counted, describe_places
from tuner.data.splits import Split


class _Examples:
    """A split's examples side by side. Of a long text that was split, only the first piece is one."""

    def __init__(self, split: Split) -> None:
        self._corpora = [selection.corpus for selection in split.selections]
        self._rows = [each.examples[each.corpus.rows["piece"][each.examples] == 0] for each in split.selections]

    def hashes(self, name: str) -> np.ndarray:
        return np.concatenate([corpus.rows[name][rows] for corpus, rows in zip(self._corpora, self._rows, strict=True)])

    def describe(self, chosen: np.ndarray, most: int) -> str:
        described, start = [], 0
        for corpus, rows in zip(self._corpora, self._rows, strict=True):
            found = rows[chosen[start : start + len(rows)]]
            start += len(rows)
            if len(found):
                described.append(describe_places(corpus.places(found[:most]), corpus.files, len(found), most))
        return "; ".join(described)


def overlaps(splits: Mapping[str, Split], most: int = 5) -> list[str]:
    """A sentence on the test rows that are validated too, if there are any."""
    if "val" not in splits or "test" not in splits:
        return []
    examples = _Examples(splits["test"])
    shared = np.isin(examples.hashes("prompt"), _Examples(splits["val"]).hashes("prompt"))
    if not shared.any():
        return []
    return [
        f"dataset_test: {counted(int(shared.sum()), 'row')}: never trained, but also in dataset_val, which chooses "
        f"the best model ({examples.describe(shared, most)})"
    ]


def repeats(split: Split, most: int = 5) -> list[str]:
    """Sentences on the duplicates, and on equal prompts with different answers."""
    examples = _Examples(split)
    prompts, answers = examples.hashes("prompt"), examples.hashes("answer")
    order = np.lexsort((answers, prompts))  # stable, so the first of equal rows stays first
    same_prompt = prompts[order][1:] == prompts[order][:-1]
    same_answer = answers[order][1:] == answers[order][:-1]
    duplicate = np.zeros(len(prompts), bool)
    duplicate[order[1:]] = same_prompt & same_answer
    conflicting = np.isin(prompts, prompts[order[1:]][same_prompt & ~same_answer])
    if split.selections[0].corpus.has_labels:  # a good and a bad answer to one prompt are what KTO is for
        conflicting[:] = False
    return [
        f"{counted(int(chosen.sum()), 'row')}: {wording} ({examples.describe(chosen, most)})"
        for chosen, wording in (
            (duplicate, "a duplicate of an earlier row"),
            (conflicting, "the same prompt with different answers"),
        )
        if chosen.any()
    ]
