"""The splits of a run, from its tokenised sections. held_out.py has the rule that they follow."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tuner.config.schema import Config
from tuner.config.schema.data import RowKind
from tuner.data import held_out
from tuner.data.corpus import Corpus, load_corpus
from tuner.data.notes import counted, describe_places
from tuner.data.packing import pack_length
from tuner.data.readers.sources import Section
from tuner.data.splits import Selection, Split
from tuner.data.tokenizer import Tokenizer
from tuner.data.trained_rows import trained_before
from tuner.errors import UserError

log = logging.getLogger("tuner")
_PLACES_SHOWN = 5


def select_rows(
    cfg: Config, tokenizer: Tokenizer, max_length: int, row_kind: RowKind
) -> tuple[dict[str, Split], list[str], np.ndarray]:
    """The splits; sentences on what was done to keep them apart; and hashes of all that the model will have seen."""
    corpora = [
        load_corpus(Section(cfg, f"dataset.{index}", keys, row_kind), tokenizer, max_length, group_by)
        for index, (keys, group_by) in enumerate(zip(cfg.dataset, held_out.group_columns(cfg), strict=True))
    ]
    files = _load_held_out_files(cfg, tokenizer, max_length, row_kind)
    hashes = [corpus.row_hashes for corpus in corpora]
    division = held_out.divide(cfg, hashes, [corpus.row_hashes for corpus in files.values()])
    intervals = held_out.intervals(cfg)

    def share(name: str) -> list[Selection]:
        whole = [Selection(corpus, *intervals[name]) for corpus in corpora]
        return [_with_rows(*each) for each in zip(whole, division.shares[name], strict=True)]

    training = [
        replace(
            selection,
            weight=keys.weight,
            pack_length=pack_length(cfg, max_length) if keys.packed else None,
            rows_together=cfg.vision.rows_together if selection.corpus.images else 1,
        )
        for selection, keys in zip(share("train"), cfg.dataset, strict=True)
    ]
    notes: list[str] = []
    for selection, moved, withheld in zip(training, division.moved, division.withheld, strict=True):
        corpus = selection.corpus
        _require_training_rows(cfg, selection, withheld, list(files))
        related = "continue, repeat or share an image with" if corpus.images else "continue or repeat"
        notes += _note(corpus.key, corpus, moved, f"put on the side of a row that they {related}")
        notes += _note(corpus.key, corpus, withheld, "also in a held-out file, so not trained")

    earlier = trained_before(cfg)
    own = held_out.trained_hashes(hashes, division.shares["train"])
    trained = held_out.distinct([own, earlier.hashes]) if len(earlier.hashes) else own
    splits = {"train": Split(training)}
    for name in held_out.held_out_sections(cfg):
        candidates = [Selection(files[name])] if name in files else share(name)
        if not any(len(each.examples) for each in candidates):
            raise _too_few(cfg, name, "no row falls in that share", "Raise")
        split = Split([_unseen(each, trained, training, f"dataset_{name}", notes) for each in candidates])
        for each in split.selections:
            if each.corpus.images:
                again = held_out.shows_trained_image(each.corpus.row_hashes, hashes, division.shares["train"])
                wording = "an image that is trained under another question, so its score says little of new images"
                notes += _note(f"dataset_{name}", each.corpus, each.chosen() & again, wording)
        if len(split):
            splits[name] = split
        elif any(len(_unseen(each, own, training, "", []).examples) for each in candidates):
            # No setting could undo that, and a run must be able to continue from its checkpoint.
            notes.append(f"dataset_{name}: an earlier run trained this model on every row, so there is no {name}_loss")
        else:
            raise UserError(
                f"{_describe(cfg, name)}, but the prompt of every row there is trained too, so its loss would say "
                f"nothing of new rows.\nHold out other rows, or set dataset_{name}=null."
            )
    if len(splits) > 1:
        notes += [f"{text} Held-out losses may include some of them." for text in earlier.unknown]
    return splits, notes, trained


def _load_held_out_files(cfg: Config, tokenizer: Tokenizer, max_length: int, row_kind: RowKind) -> dict[str, Corpus]:
    files = {}
    prompts = {section.system_prompt for section in cfg.dataset}
    if len(prompts) == 1 and None not in prompts:  # held-out rows are scored as the model is trained to be asked
        tokenizer = copy.copy(tokenizer)
        tokenizer.default_system_prompt = prompts.pop()
    for name, keys in held_out.held_out_sections(cfg).items():
        if keys.fraction:
            continue
        files[name] = load_corpus(Section(cfg, f"dataset_{name}", keys, row_kind), tokenizer, max_length, None)
    return files


def _with_rows(selection: Selection, chosen: np.ndarray) -> Selection:
    by_hash = held_out.within(selection.corpus.rows["group"], selection.low, selection.high)
    return replace(selection, exceptions=np.flatnonzero(chosen != by_hash).tolist())


def _unseen(
    selection: Selection, trained: np.ndarray, training: Sequence[Selection], key: str, notes: list[str]
) -> Selection:
    """Without the rows that were trained, and without the earlier answers that were, such as a shared greeting."""
    corpus, chosen = selection.corpus, selection.chosen()
    hashes = corpus.row_hashes
    seen, seen_turns = held_out.seen_in_training(hashes, trained)
    # Other text can still give the same tokens: when it is cut, or when the template supplies a system prompt.
    digests = held_out.distinct([each.corpus.sequences["digest"][each.sequences] for each in training])
    seen |= held_out.contains(digests, corpus.sequences["digest"][corpus.rows["first"] + corpus.rows["count"] - 1])

    scored_from: dict[int, int] = {}
    partly = np.zeros(len(seen), bool)
    seen_turns &= (chosen & ~seen)[hashes.turns["row"]]
    for row, (unscored, answers) in held_out.unscored_answers(hashes, seen_turns).items():
        spans = _trained_spans(selection, row)
        if corpus.has_pairs or corpus.has_labels or len(spans) != answers:  # they cannot be told or scored apart
            seen[row] = True
        else:
            scored_from |= {sequence: end for _, end, sequence in spans[:unscored]}
            partly[row] = True
    notes += _note(key, corpus, chosen & seen, "the same prompt is trained, so not scored")
    notes += _note(key, corpus, partly, "opens as a trained conversation does, so only its later answers are scored")
    return replace(_with_rows(selection, chosen & ~seen), scored_from=scored_from)


def _trained_spans(selection: Selection, row: int) -> list[tuple[int, int, int]]:
    """The start, end and sequence of each of a row's answers, in the order of the conversation."""
    first, count = (int(selection.corpus.rows[name][row]) for name in ("first", "count"))
    spans = []
    for sequence in range(first, first + count):
        edges = np.flatnonzero(np.diff(selection.sequence(sequence)[1], prepend=False, append=False))
        spans += [(start, end, sequence) for start, end in edges.reshape(-1, 2).tolist()]
    return sorted(spans)


def _note(key: str, corpus: Corpus, mask: np.ndarray, wording: str) -> list[str]:
    rows = np.flatnonzero(mask)
    if not len(rows):
        return []
    places = describe_places(corpus.places(rows[:_PLACES_SHOWN]), corpus.files, len(rows), _PLACES_SHOWN)
    return [f"{key}: {counted(len(rows), 'row')}: {wording} ({places})"]


def _require_training_rows(cfg: Config, selection: Selection, withheld: np.ndarray, files: Sequence[str]) -> None:
    if len(selection.examples):
        return
    key = selection.corpus.key
    if withheld.all():
        raise UserError(
            f"{' and '.join(_describe(cfg, name) for name in files)}, which has every row of {key}. Held-out rows are "
            f"not trained, so none is left.\nName other rows there, or hold out a share: dataset_{files[0]}.fraction."
        )
    raise _too_few(cfg, list(held_out.intervals(cfg))[1], f"no row of {key} is left to train on", "Lower")


def _describe(cfg: Config, name: str) -> str:
    keys = held_out.held_out_sections(cfg)[name]
    return cfg.describe(f"dataset_{name}.{'fraction' if keys.fraction else 'path' if keys.path else '_component_'}")


def _too_few(cfg: Config, name: str, problem: str, change: str) -> UserError:
    return UserError(
        f"{cfg.describe(f'dataset_{name}.fraction')}, but {problem}: rows with the same prompt, image, document or "
        f"group stay together, as do a conversation and its beginnings, and there are few. {change} it, add rows, or "
        "name a conversation's id in group_by. A text file is one document unless dataset.text_unit is paragraph or "
        "line."
    )
