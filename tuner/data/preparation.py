"""From a config to the rows of a run. Rank 0 reads and tokenises; every rank maps the result."""

import json
import logging
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tuner.config.batches import rows_per_step
from tuner.config.data_checks import require_rows
from tuner.config.grpo_checks import refuse_grpo
from tuner.config.layout import check_layout
from tuner.config.objective_checks import implied_row_kind, refuse_pairs, with_pairs
from tuner.config.schema import Config
from tuner.config.schema.data import RowKind
from tuner.config.schema.training import VisionConfig
from tuner.core.architecture import Architecture
from tuner.core.model_source import ModelSource, TokenizerFiles
from tuner.core.ranks import on_rank_zero, world_size
from tuner.core.seam import Seam
from tuner.core.terminal import printable
from tuner.data.cache_transfer import share
from tuner.data.corpus import Corpus
from tuner.data.images.display import describe_images, image_count
from tuner.data.images.file_transfer import share_image_files
from tuner.data.label_balance import describe_imbalance
from tuner.data.notes import CUT_AWAY, EMPTY, SAME_SIDES, SAME_WHEN_CUT, SKIPPED, TRUNCATED, counted
from tuner.data.overlap import overlaps
from tuner.data.readers.image_parts import NO_TOWER
from tuner.data.row_order import rows_drawn
from tuner.data.row_selection import select_rows
from tuner.data.splits import Selection, Split
from tuner.data.system_prompt import inherited_system_prompt
from tuner.data.tokenizer import Tokenizer
from tuner.data.tokenizer_export import export_files
from tuner.data.vocabulary import needed_vocab_size
from tuner.errors import UserError

log = logging.getLogger("tuner")


@dataclass(kw_only=True)
class Data:
    """A run's tokenised rows, the same on every rank."""

    splits: dict[str, Split]  # "train", and "val" and "test" where the config has them
    row_kind: RowKind = "single"
    architecture: Architecture
    tokenizer_files: TokenizerFiles
    vocab_size: int  # a model with fewer embeddings must grow; `claim_output` raises it to a resumed run's
    max_length: int
    trained_share: float  # of the training tokens
    fingerprint: dict[str, str]  # of each split's tokens and masks; no path enters it
    inputs: dict[str, Any]  # files, hashes and counts, as JSON can hold them
    split_notes: list[str] = field(default_factory=list)  # on rows that were moved or left out
    trained_rows: np.ndarray | None = None  # on rank 0 alone: hashes of all that the model will have been trained on
    inherited_system_prompt: str | None = None  # of the export that the run starts from
    has_images: bool = False  # in any split. The model then gets its vision tower

    def has_split(self, name: str) -> bool:
        return name in self.splits

    @property
    def corpora(self) -> list[Corpus]:
        by_section = {each.corpus.key: each.corpus for split in self.splits.values() for each in split.selections}
        return list(by_section.values())


def prepare_data(cfg: Config, source: ModelSource) -> Data:
    """Read, check and tokenise every data set of the config, or take them from the cache. Call it on every rank.

    Args:
        cfg: The config, for `dataset`, `dataset_val`, `dataset_test` and `tokenizer`.
        source: The model, from `find_model`.

    Returns:
        The tokenised rows, the same on every rank. `data.vocab_size` is the vocabulary that they need, and
            `data.trained_share` is the fraction of their tokens that is trained.

    Raises:
        UserError: A file or a row can't be used, or the config is one for preference pairs.
    """
    refuse_pairs(cfg)
    refuse_grpo(cfg)
    return ROW_READER.current(cfg, source, "single")


def prepare_pairs(cfg: Config, source: ModelSource) -> Data:
    """Like `prepare_data`, for preference pairs. Each row is two sequences: chosen, then rejected.

    With `dpo.loss: kto`, each row is one sequence with a label instead.

    Raises:
        UserError: A file or a row can't be used, as when the columns hold no chosen and rejected answer.
    """
    cfg = with_pairs(cfg)
    return ROW_READER.current(cfg, source, implied_row_kind(cfg))


def _prepare(cfg: Config, source: ModelSource, row_kind: RowKind) -> Data:
    require_rows(cfg)
    trained_rows = None

    def work() -> Data:
        nonlocal trained_rows
        data = read_data(cfg, source, row_kind)
        _announce(data)
        _check_one_whole_step(cfg, data)
        trained_rows = data.trained_rows
        return replace(data, trained_rows=None)  # it is large, and no other rank needs it

    data = replace(on_rank_zero(work), trained_rows=trained_rows)
    for corpus in data.corpora:
        share(corpus.entry)
        if corpus.images:
            share_image_files(corpus.images)
    for selection in data.splits["train"].selections:
        if selection.packs_entry:
            share(selection.packs_entry)
    return data


ROW_READER: Seam[Callable[[Config, ModelSource, RowKind], Data]] = Seam(_prepare)


def _check_one_whole_step(cfg: Config, data: Data) -> None:
    if not cfg.drop_last:
        return
    rows = sum(rows_drawn(cfg, data.splits["train"]))
    if rows < (needed := rows_per_step(cfg, check_layout(cfg, world_size()).dp_size)):
        raise UserError(
            f"{cfg.describe('drop_last')}, and a step takes {needed} rows, but an epoch has {rows}, so nothing would "
            "train.\nAdd rows, make the batch smaller, or set drop_last=false."
        )


def read_data(cfg: Config, source: ModelSource, row_kind: RowKind = "single") -> Data:
    """What rank 0 does, without the messages about the rows."""
    tokenizer = Tokenizer(cfg.tokenizer, source, inherited_system_prompt(cfg, source), cfg.vision)
    limit = source.architecture.max_positions
    max_length = cfg.tokenizer.max_seq_len or limit
    if row_kind == "prompt":  # a model samples no further than its positions
        max_length = min(max_length, limit)
    splits, split_notes, trained_rows = select_rows(cfg, tokenizer, max_length, row_kind)
    if cfg.dpo and row_kind == "labelled":
        split_notes += describe_imbalance(cfg.dpo, splits["train"])
    training = splits["train"].selections
    for selection in training:
        selection.form_packs()
    rows_drawn(cfg, splits["train"])  # refuses weights past the limit
    longest = max(int(each.corpus.sequences["length"].max()) for each in training)
    if longest > limit:
        log.warning(
            "%s, and rows have up to %s tokens, but the model was made for %s.",
            *(cfg.describe("tokenizer.max_seq_len"), f"{longest:,}", f"{limit:,}"),
        )
    trained, tokens = (sum(each.weight * each.total(field) for each in training) for field in ("trained", "length"))
    corpora = [selection.corpus for split in splits.values() for selection in split.selections]
    files = export_files(tokenizer, _end_tokens(cfg, tokenizer, training))
    if has_images := any(corpus.images for corpus in corpora):
        assert tokenizer.images is not None
        files = replace(files, files={**files.files, **tokenizer.images.processor.files()})
    else:
        _refuse_image_keys(cfg, "no row has an image" if tokenizer.images else NO_TOWER)
    return Data(
        splits=splits,
        row_kind=row_kind,
        architecture=source.architecture,
        tokenizer_files=files,
        vocab_size=needed_vocab_size(cfg.lora, tokenizer, source.architecture.vocab_size, corpora),
        max_length=max_length,
        trained_share=trained / tokens,
        fingerprint={name: split.fingerprint(tokenizer.reads_clock) for name, split in splits.items()},
        inputs={name: [_inputs(selection) for selection in split.selections] for name, split in splits.items()},
        split_notes=split_notes,
        trained_rows=trained_rows,
        inherited_system_prompt=tokenizer.default_system_prompt,
        has_images=has_images,
    )


def _refuse_image_keys(cfg: Config, reason: str) -> None:
    for name in ("processor", "rows_together", "cache_gib"):
        if getattr(cfg.vision, name) != getattr(VisionConfig(), name):
            raise UserError(f"{cfg.describe(f'vision.{name}')}, but {reason}. Remove it.")


def _end_tokens(cfg: Config, tokenizer: Tokenizer, training: Sequence[Selection]) -> list[int]:
    """The most frequent first; but a model that is trained to chat at all must stop where its turn ends."""
    ends: list[int] = []
    for kind in ("turn_ends", "text_ends"):
        counts = sum((Counter(dict(selection.corpus.record[kind])) for selection in training), Counter[int]())
        ends += [token for token, _ in counts.most_common() if token not in ends]
    continues_on_purpose = isinstance(cfg.resume_from_checkpoint, str) and cfg.resume_from_checkpoint != "auto"
    if not ends and not continues_on_purpose:
        terminator = tokenizer.chat().capabilities.terminator
        fix = shlex.quote(f"tokenizer.add_tokens={json.dumps([*cfg.tokenizer.add_tokens, terminator])}")
        raise UserError(
            printable(
                f"The chat template ends a turn with {terminator}, which is not one of the tokenizer's special tokens, "
                f"so the exported model would not stop there.\nAdd {fix}. To continue a stopped run as it was, set "
                "resume_from_checkpoint to its checkpoint."
            )
        )
    return ends


def _inputs(selection: Selection) -> dict[str, Any]:
    corpus = selection.corpus
    notes = corpus.notes
    files = dict(enumerate(zip(corpus.files, corpus.hashes, strict=True)))
    if selection.exceptions:  # a held-out file that a glob matched too is not among the training's
        for index in np.setdiff1d(corpus.rows["file"][selection.exceptions], corpus.rows["file"][selection.examples]):
            del files[index]
    return {
        "section": corpus.key,
        "files": [{"name": file.name, "xxh128": digest} for file, digest in files.values()],
        "formats": corpus.record["formats"],
        "rows_read": corpus.record["rows_read"],
        "rows_skipped": notes.count(SKIPPED),
        "rows_truncated": notes.count(TRUNCATED),
        "rows_with_nothing_to_train": sum(map(notes.count, (EMPTY, CUT_AWAY, SAME_SIDES, SAME_WHEN_CUT))),
        "rows": len(selection.examples),
        **({"desirable_rows": int(selection.labels.sum())} if corpus.has_labels else {}),
        "sequences": len(selection.sequences),
        "packs": len(selection) if selection.pack_length else None,
        "tokens": selection.total("length"),
        "trained_tokens": selection.total("trained"),
        "weight": selection.weight,
        **({"images": image_count(selection)} if corpus.images else {}),
    }


def describe_counts(selection: Selection) -> str:
    tokens, trained = selection.total("length"), selection.total("trained")
    text = counted(len(selection.examples), "pair" if selection.corpus.has_pairs else "row")
    if selection.corpus.has_labels:
        text += f" ({selection.labels.sum():,} desirable, {(~selection.labels).sum():,} undesirable)"
    if len(selection.sequences) != len(selection.examples) and not selection.corpus.has_pairs:
        text += f" as {counted(len(selection.sequences), 'sequence')}"
    if selection.pack_length:
        fitting = np.minimum(selection.corpus.sequences["length"][selection.sequences], selection.pack_length).sum()
        fill = np.floor(1000 * fitting / (len(selection) * selection.pack_length)) / 10
        text += f" in {counted(len(selection), 'pack')} of {selection.pack_length:,} tokens ({fill}% full)"
    text += f", {counted(tokens, 'token')}" + (
        " of prompts" if selection.corpus.has_prompts else f", {trained:,} trained"
    )
    if image_count(selection):
        text += f", {describe_images(selection)}"
    return text + (f", weight {selection.weight:g}" if selection.weight != 1 else "")


def _announce(data: Data) -> None:
    if data.inherited_system_prompt is not None:
        log.info(
            "Conversations without a system message get the one that the model was trained with. "
            "dataset.system_prompt sets another."
        )
    for name, split in data.splits.items():
        for selection in split.selections:
            shape = " and ".join(list(selection.corpus.record["formats"])[:3])
            log.info("%s", printable(f"{name}: {describe_counts(selection)}; {selection.corpus.key} is {shape}"))
    for corpus in data.corpora:
        for serious, text in corpus.findings():
            log.log(logging.WARNING if serious else logging.INFO, "%s: %s", corpus.key, text)
    for text in data.split_notes + overlaps(data.splits):
        log.warning("%s", text)
