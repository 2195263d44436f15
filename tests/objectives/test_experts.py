"""DPO and distillation of a model with experts and recurrent layers, against transformers run a row at a time."""

import pytest
import torch

from tests.models import zoo
from tests.objectives.helpers import (
    BETA,
    KD_RATIO,
    assert_matches,
    job_of,
    load,
    observed,
    plain_distillation,
    plain_loop,
    read_rows,
    sequences_of,
)
from tests.support.layouts import settings_of
from tests.support.parity import on_layout

LAYOUT = "fsdp2 ep2"  # in the last step one rank has no row, and still computes its experts


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return zoo.folders_of(zoo.NATIVE, tmp_path_factory)


def plain_dpo(folder, rows, val_rows):
    policy, reference = load(folder), load(folder).requires_grad_(False)

    def log_ratio(prompt, answer):
        ids, trained = map(torch.tensor, sequences_of(folder, prompt + answer))
        trained[: len(sequences_of(folder, prompt)[0])] = False
        logits = (each(ids[None]).logits[0, :-1][trained[1:]] for each in (policy, reference))
        ours, theirs = (each.log_softmax(-1).gather(1, ids[trained, None]).double().sum() for each in logits)
        return ours - theirs

    def score(rows):
        margins = [log_ratio(row["prompt"], row["chosen"]) - log_ratio(row["prompt"], row["rejected"]) for row in rows]
        return -torch.nn.functional.logsigmoid(BETA * torch.stack(margins)).mean(), {}

    return plain_loop(policy, rows, val_rows, score)


def trained(model, kind, files, tmp_path, *settings):
    """What the engine computed and logged, and the rows that it trained and validated on."""
    train, val = (files / f"{kind}_{name}.jsonl" for name in ("train", "val"))
    settings = *settings, *settings_of(LAYOUT).split(), f"dataset_val.path={val}", "save_at_end=false"
    job = job_of(model, train, tmp_path / "run", *settings)
    return on_layout(LAYOUT, observed, job), job.lines(), (read_rows(train), read_rows(val))


def test_dpo(folder, files, tmp_path):
    model = folder("qwen3.5-moe")
    training, lines, rows = trained(model, "pairs", files, tmp_path, f"dpo.beta={BETA}")
    assert_matches(training, lines, plain_dpo(model, *rows))


def test_distillation_from_a_teacher_without_experts(folder, files, tmp_path):
    model, teacher = folder("qwen3.5-moe"), folder("qwen3.5")
    training, lines, rows = trained(model, "chats", files, tmp_path, f"teacher.path={teacher}", f"kd_ratio={KD_RATIO}")
    assert_matches(training, lines, plain_distillation(model, teacher, *rows))
