"""The teacher of a distillation: a second, frozen list of stages on the student's mesh."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import tokenizers
import torch
from torch import Tensor

from tuner.assembly.build import WEIGHT_LOADER, build_meta_model, load_weights, tp_plan_of
from tuner.assembly.parallelize import parallelize
from tuner.config.layout import Layout
from tuner.config.objective_checks import require_teacher
from tuner.config.schema import Config
from tuner.config.schema.data import TokenizerConfig
from tuner.core import ranks
from tuner.core.architecture import Architecture
from tuner.core.batch import Batch
from tuner.core.mesh import Mesh
from tuner.core.model_source import ModelSource
from tuner.core.stage import Stages
from tuner.data import Data
from tuner.data.notes import excerpt
from tuner.data.tokenizer import Tokenizer
from tuner.data.vocabulary import differing_ids, first_in_use
from tuner.errors import UserError
from tuner.models.hub import find_model
from tuner.models.vision.image_encoder import build_tower
from tuner.training.forward_pass import forward_only

log = logging.getLogger("tuner")


@dataclass(frozen=True, kw_only=True)
class TeacherSource(ModelSource):
    """A teacher that suits the student and the layout, before any weight is read."""

    tp_plan: Mapping[str, str]
    width: int  # both models have logits for the ids below this
    unshared: Sequence[int] = ()  # of those, the ones that mean different tokens; no row holds any
    trained_share: float = 1.0
    has_images: bool = False


class Teacher:
    """A micro-batch in progress keeps the teacher's last hidden states, which become logits a chunk at a time."""

    def __init__(self, stages: Stages, source: TeacherSource) -> None:
        self.stages = stages
        self._shared: slice | Tensor = slice(source.width)
        if source.unshared:
            self._shared = torch.tensor(sorted({*range(source.width)} - {*source.unshared}), device=stages.mesh.device)

    def with_logits(self, batches: Sequence[Batch]) -> list[Batch]:
        """The batches with their `teacher_logits`. The engine calls this just before the student's forward pass."""
        # Its head stays gathered afterwards, as FSDP leaves a stage's own weights until a backward pass.
        readers = forward_only(self.stages, list(map(self._readable, batches)), lambda head, _: head.frozen_logits)
        return [replace(batch, teacher_logits=reader) for batch, reader in zip(batches, readers, strict=True)]

    def logits(self, batch: Batch, index: Tensor) -> Tensor:
        """The teacher's logits, [n, shared tokens], for the n targets that `Head.map_logits` has named."""
        if batch.teacher_logits is None:
            raise UserError("The recipe's loss uses a teacher that the engine does not run. Pass it teacher=teacher.")
        return self.shared(batch.teacher_logits(index))

    def shared(self, logits: Tensor) -> Tensor:
        """Of either model's logits, those of the tokens that both have."""
        return logits[:, self._shared]

    def _readable(self, batch: Batch) -> Batch:
        """No row has a token that the teacher lacks, but a student may draw one, such as a row of its padding."""
        return replace(batch, tokens=batch.tokens.clamp(max=self.stages.architecture.vocab_size - 1))


def find_teacher(cfg: Config, data: Data, layout: Layout) -> TeacherSource:
    """Find the model at `teacher.path`, and check it without loading weights. Call it on every rank.

    Args:
        cfg: The config.
        data: From `prepare_data`.
        layout: From `check_layout`.

    Returns:
        The teacher's source, for `claim_output` and `load_teacher`.

    Raises:
        UserError: The config has no teacher, or the teacher has another tokenizer or can't use the layout.
    """
    source = find_model(require_teacher(cfg))
    tp_plan = check_teacher_plan(cfg, source.architecture, layout)
    if data.has_images:
        _check_sees_alike(cfg, source.architecture, data.architecture)
    unshared = [] if source.config_only else ranks.on_rank_zero(lambda: _check_tokens(cfg, source, data))
    width = min(source.architecture.vocab_size, max(data.architecture.vocab_size, data.vocab_size))
    longest = max((int(corpus.sequences["length"].max()) for corpus in data.corpora), default=0)
    if longest > (limit := source.architecture.max_positions):
        log.warning(f"Rows have up to {longest:,} tokens, but the teacher was made for {limit:,}.")
    return TeacherSource(
        **vars(source),
        tp_plan=tp_plan,
        width=width,
        unshared=[index for index in unshared if index < width],
        trained_share=data.trained_share,
        has_images=data.has_images,
    )


def load_teacher(source: TeacherSource, mesh: Mesh, cfg: Config) -> Teacher:
    """Build, shard and load the frozen teacher, in the forward pass's precision. Call it on every rank.

    Args:
        source: From `find_teacher`.
        mesh: The student's mesh.
        cfg: The config.

    Returns:
        The teacher, for `DistillationLoss` and `Engine`.
    """
    log.info(f"Loading the teacher, {source.name}.")
    with WEIGHT_LOADER.current.on_meta_device():
        model = build_meta_model(source)
        if source.has_images:
            model.add_tower()
        stages = parallelize(model, mesh, cfg, source.tp_plan, "scoring", source.trained_share)
    load_weights(stages, source, mesh)
    return Teacher(stages, source)


def check_teacher_plan(cfg: Config, architecture: Architecture, layout: Layout) -> Mapping[str, str]:
    """Always `auto`: the config's plan names the student's modules."""
    try:
        return tp_plan_of(require_teacher(cfg).path, architecture, cfg, layout, auto=True)
    except UserError as error:
        raise UserError(f"{cfg.describe('teacher.path')}, and the teacher shares the layout.\n{error}") from None


def _check_sees_alike(cfg: Config, teacher: Architecture, student: Architecture) -> None:
    """The teacher gets the student's tokens, and the pixels of the student's image processor."""
    formats = [a.vision and (a.vision.image_token_id, build_tower(a.vision).pixel_format) for a in (teacher, student)]
    if formats[0] != formats[1]:
        problem = "cuts pictures into other tokens than the model does" if formats[0] else "takes no images in tune"
        raise UserError(
            f"{cfg.describe('teacher.path')}, which {problem}, but the rows have images.\n"
            "Choose a teacher of the model's family, with the same image and patch sizes."
        )


def _check_tokens(cfg: Config, source: ModelSource, data: Data) -> list[int]:
    """The ids that the two models do not share. Releases of one family often differ in a few special tokens."""
    opening = cfg.describe("teacher.path")
    ours = theirs = tokenizers.Tokenizer.from_buffer(data.tokenizer_files.files["tokenizer.json"])
    if (source.folder / "tokenizer.json").exists():
        theirs = Tokenizer(TokenizerConfig(), source).backend
    elif cfg.tokenizer.path:
        log.warning(f"{opening}, which has no tokenizer.json, so it is taken to read the tokens of tokenizer.path.")
    else:
        raise UserError(
            f"{opening}, which has no tokenizer.json, so its tokens cannot be checked against the model's.\n"
            "Copy its tokenizer's files into that folder, or name the tokenizer of both in tokenizer.path."
        )

    def contrast(index: int) -> str:
        student, teacher = (excerpt(token) if (token := each.id_to_token(index)) else "none" for each in (ours, theirs))
        return f"token {index} is {student} to the model, and {teacher} to the teacher"

    ordinary, added = differing_ids(ours, theirs)
    if ordinary:
        raise UserError(
            f"{opening}, whose tokenizer has other tokens than the model's: {len(ordinary):,} differ; "
            f"{contrast(ordinary[0])}.\nChoose a teacher with the same tokenizer, such as a larger model of its family."
        )
    if (used := first_in_use(added, data.corpora)) is not None:
        raise UserError(
            f"{opening}, whose tokenizer lacks a token that the rows use: {contrast(used)}.\n"
            "Use a chat template and tokenizer.add_tokens that both know, or a teacher that was trained with it."
        )
    rows = source.architecture.vocab_size
    if (used := first_in_use(list(range(rows, data.vocab_size)), data.corpora)) is not None:
        raise UserError(
            f"{opening}, which has embeddings for {rows:,} tokens, but the rows use token {used}.\n"
            "Choose a teacher that was trained with the model's tokens."
        )
    return added
