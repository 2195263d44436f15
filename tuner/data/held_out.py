"""Which rows are trained, validated and tested. Training and `tune eval` both ask here, with hashes of the rows.

The rule: no held-out answer is scored in a context in which an answer was trained. `divide` keeps related rows on one
side. What it cannot keep apart, such as one question in two files, `seen_in_training` finds.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tuner.config.schema import Config
from tuner.config.schema.data import HeldOutConfig
from tuner.data.readers.identity import IDENTITY_FIELDS, Identity, hash_text

_ODD = np.uint64(0x9E3779B97F4A7C15)
ROW_IMAGE = np.dtype([("row", "<u4"), ("image", "<u8")])  # a row, and the hash of one of its images


class RowHashes(NamedTuple):
    """One section's rows."""

    rows: np.ndarray  # with the fields of `Identity`, `file` and `line`
    turns: np.ndarray  # of the dtype `TURN`
    file_hashes: Sequence[str]
    images: np.ndarray = np.empty(0, ROW_IMAGE)


class Division(NamedTuple):
    """Masks, one for each training section."""

    shares: dict[str, list[np.ndarray]]  # "train", and each split that is a fraction
    moved: list[np.ndarray]  # rows that changed sides, to join a row that they continue, repeat or share an image with
    withheld: list[np.ndarray]  # rows that a held-out file has too, and that are in no share


def held_out_sections(cfg: Config) -> dict[str, HeldOutConfig]:
    return {name: keys for name, keys in (("val", cfg.dataset_val), ("test", cfg.dataset_test)) if keys}


def group_columns(cfg: Config) -> list[str | None]:
    """The `group_by` of each training section."""
    shared = next((keys.group_by for keys in held_out_sections(cfg).values() if keys.group_by), None)
    return [keys.group_by or shared for keys in cfg.dataset]


def intervals(cfg: Config) -> dict[str, tuple[float, float]]:
    """Validation takes the lowest hashes and test the highest, so that changing one share moves no row of the other."""
    shares = {name: keys.fraction for name, keys in held_out_sections(cfg).items() if keys.fraction}
    low, high = shares.get("val", 0.0), 1 - shares.get("test", 0.0)
    bounds = {"train": (low, high), "val": (0.0, low), "test": (high, 1.0)}
    return {name: bounds[name] for name in ("train", *shares)}


def within(groups: np.ndarray, low: float, high: float) -> np.ndarray:
    position = groups >> np.uint64(11)  # 53 bits, which a float holds exactly
    return (position >= int(low * 2**53)) & (position < int(high * 2**53))


def divide(cfg: Config, training: Sequence[RowHashes], held_out_files: Sequence[RowHashes]) -> Division:
    """Share out the rows of the training sections. `held_out_files` are the held-out sections that have a path."""
    bounds = intervals(cfg)
    groups = [each.rows["group"] for each in training]
    by_prompt = [index for index, column in enumerate(group_columns(cfg)) if column is None]
    if len(bounds) > 1 and by_prompt:
        sections = [training[index] for index in by_prompt]
        for index, joined in zip(by_prompt, _joined_by_images(sections, _joined_groups(sections)), strict=True):
            groups[index] = joined
    withheld = [_also_in(each, held_out_files) for each in training]
    shares = {
        name: [within(own, *interval) & ~gone for own, gone in zip(groups, withheld, strict=True)]
        for name, interval in bounds.items()
    }
    moved = [
        np.any([within(own, *each) != within(section.rows["group"], *each) for each in bounds.values()], axis=0)
        for own, section in zip(groups, training, strict=True)
    ]
    return Division(shares, moved, withheld)


def trained_hashes(sections: Sequence[RowHashes], chosen: Sequence[np.ndarray]) -> np.ndarray:
    """All that `seen_in_training` needs to know of the rows that are trained."""
    parts = []
    for (rows, turns, *_), mask in zip(sections, chosen, strict=True):
        parts += [
            rows["prompt"][mask],
            _as_written(rows)[mask],
            turns["context"][turns["trained"] & mask[turns["row"]]],
        ]
    return distinct(parts)


def seen_in_training(section: RowHashes, trained: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the rows that were trained, and of the other turns that were."""
    rows, turns, *_ = section
    return _among(rows, trained), turns["trained"] & contains(trained, turns["context"])


def was_trained(identity: Identity, trained: np.ndarray) -> bool:
    return bool(_among(np.array([tuple(identity)], IDENTITY_FIELDS), trained)[0])


def distinct(parts: Sequence[np.ndarray]) -> np.ndarray:
    """The hashes in these arrays, sorted, once each."""
    ordered = np.sort(np.concatenate([np.empty(0, np.uint64), *parts]))
    return np.delete(ordered, np.flatnonzero(ordered[1:] == ordered[:-1]))


def contains(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    if not len(ordered):
        return np.zeros(len(values), bool)
    return ordered[_nearest(ordered, values)] == values


def unscored_answers(section: RowHashes, seen_turns: np.ndarray) -> Mapping[int, tuple[int, int]]:
    """For each row with a seen turn: how many of its answers lead up to the last such, and how many it has in all."""
    turns = section.turns
    concerned = turns["trained"] & np.isin(turns["row"], turns["row"][seen_turns])
    counts: dict[int, tuple[int, int]] = {}
    for row, seen in zip(turns["row"][concerned].tolist(), seen_turns[concerned].tolist(), strict=True):
        unscored, answers = counts.get(row, (0, 1))  # the last answer is not among the turns
        counts[row] = (answers if seen else unscored, answers + 1)
    return counts


def _joined_groups(sections: Sequence[RowHashes]) -> list[np.ndarray]:
    """Each row takes the group of the shortest row that it begins with, in any section. That is mostly itself."""
    prompts, groups = (np.concatenate([each.rows[name] for each in sections]) for name in ("prompt", "group"))
    if not len(prompts):
        return [each.rows["group"] for each in sections]
    # Among twins the low bits choose, since the high ones decide the share and would favour validation.
    order = np.lexsort((groups.byteswap(), prompts))
    prompts, groups = prompts[order], groups[order]
    joined = []
    for rows, turns, *_ in sections:
        roots = rows["prompt"].copy()
        prefixes = turns[turns["asked"] & contains(prompts, turns["context"])]
        continuing, first = np.unique(prefixes["row"], return_index=True)
        roots[continuing] = prefixes["context"][first]
        joined.append(groups[_nearest(prompts, roots)])
    return joined


def _joined_by_images(sections: Sequence[RowHashes], groups: list[np.ndarray]) -> list[np.ndarray]:
    """Groups that show the same image become one, also by way of other groups."""
    images = np.concatenate([each.images["image"] for each in sections])
    if not len(images):
        return groups
    showing = np.concatenate([own[each.images["row"]] for each, own in zip(sections, groups, strict=True)])
    # The lowest root wins. The bytes are swapped, so that the choice favours no share.
    known, numbers = np.unique(showing.byteswap(), return_inverse=True)
    order = np.argsort(images, kind="stable")
    same = images[order][1:] == images[order][:-1]
    links = np.stack([numbers[order][1:][same], numbers[order][:-1][same]])
    roots = np.arange(len(known))
    while (roots[links[0]] != roots[links[1]]).any():
        np.minimum.at(roots, roots[links].max(axis=0), roots[links].min(axis=0))
        while (roots[roots] != roots).any():
            roots = roots[roots]
    joined = known[roots].byteswap()
    return [np.where(contains(known, own.byteswap()), joined[_nearest(known, own.byteswap())], own) for own in groups]


def shows_trained_image(section: RowHashes, training: Sequence[RowHashes], chosen: Sequence[np.ndarray]) -> np.ndarray:
    """A mask of the section's rows that have an image of the `chosen` training rows."""
    trained = [each.images["image"][mask[each.images["row"]]] for each, mask in zip(training, chosen, strict=True)]
    found = np.zeros(len(section.rows), bool)
    found[section.images["row"][contains(distinct(trained), section.images["image"])]] = True
    return found


def _also_in(section: RowHashes, others: Sequence[RowHashes]) -> np.ndarray:
    """The rows that another section has too: as the same line of the same file, or with the same text."""
    found = np.zeros(len(section.rows), bool)
    for other in others:
        found |= contains(distinct([_as_written(other.rows)]), _as_written(section.rows))
        if set(section.file_hashes) & set(other.file_hashes):
            found |= contains(distinct([_places(other)]), _places(section))
    return found


def _among(rows: np.ndarray, trained: np.ndarray) -> np.ndarray:
    """A row that was trained under another `system_prompt` counts too: it is known by its text in the file."""
    return contains(trained, rows["prompt"]) | contains(trained, _as_written(rows))


def _nearest(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.minimum(ordered.searchsorted(values), len(ordered) - 1)


def _as_written(rows: np.ndarray) -> np.ndarray:
    return rows["original"] * _ODD + rows["answer"]


def _places(section: RowHashes) -> np.ndarray:
    files = np.array([hash_text(digest) for digest in section.file_hashes], np.uint64)
    return files[section.rows["file"]] + section.rows["line"]
