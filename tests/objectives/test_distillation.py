"""Teachers: which are taken, over which tokens, and how many logits exist at once."""

import json
import shutil

import pytest
import torch

from tests.data.helpers import make_tokenizer
from tests.objectives.helpers import (
    KD_RATIO,
    assert_matches,
    copy_model,
    job_of,
    observed,
    plain_distillation,
    read_rows,
)
from tests.run.harness import weights
from tests.support.tiny import make_model, write_tokenizer
from tuner.core.ops import output_layer
from tuner.errors import UserError


@pytest.fixture
def job(student, teacher, files, tmp_path):
    settings = f"teacher.path={teacher}", f"kd_ratio={KD_RATIO}", f"dataset_val.path={files / 'chats_val.jsonl'}"
    return job_of(student, files / "chats_train.jsonl", tmp_path / "run", *settings)


def check(job, files, student, teacher, **options):
    job = job.plus(f"model.path={student}", f"teacher.path={teacher}")
    rows = [read_rows(files / f"chats_{name}.jsonl") for name in ("train", "val")]
    assert_matches(observed(job), job.lines(), plain_distillation(student, teacher, *rows, **options))


def test_a_student_with_more_embeddings_keeps_them_and_logits_come_in_chunks(job, files, student, teacher, monkeypatch):
    sizes, whole_logits = [], output_layer.OutputLayer._gathered_logits

    def noting(layer, hidden, weight):
        sizes.append(len(hidden))
        return whole_logits(layer, hidden, weight)

    monkeypatch.setitem(output_layer._CHUNK_LOGITS, "cpu", 4 * 7 * 271)
    monkeypatch.setattr(output_layer.OutputLayer, "_gathered_logits", noting)
    check(job, files, teacher, student, shared=slice(263))
    assert max(sizes) <= 7 < job.column("tokens")[0] / 4
    assert len(weights(job.out / "final")["lm_head.weight"]) == 271


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gemma2", {"final_logit_softcapping": 0.5, "sliding_window": 8, "num_key_value_heads": 1, "head_dim": 8}),
        ("gpt2", {"n_positions": 512}),
    ],
)
def test_a_teacher_of_another_family(job, files, student, tmp_path, family, config):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 263, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    more = {"intermediate_size": 24, "initializer_range": 0.2, "bos_token_id": 256, "eos_token_id": 258}
    AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes, **more, **config)).save_pretrained(
        tmp_path / family
    )
    write_tokenizer(tmp_path / family)
    check(job, files, student, tmp_path / family)


def test_a_teacher_with_longrope_sees_each_row_by_its_own_length(job, files, student, teacher, tmp_path):
    """All rows begin alike, and some are longer than its first limit."""
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 100.0}
    rope |= {"original_max_position_embeddings": 60, "factor": 2.0}
    check(job, files, student, copy_model(teacher, tmp_path / "teacher", rope_parameters=rope), shared=slice(263))


def test_special_tokens_that_differ_and_are_never_used_are_left_out(job, files, student, teacher, tmp_path):
    other = make_tokenizer(copy_model(teacher, tmp_path / "teacher"), tokens=["<|image|>"])
    check(job.plus("kd_ratio=1"), files, student, other, shared=[*range(259), 260, 261, 262], ratio=1)


def test_a_teacher_with_other_tokens_is_refused_before_anything_is_written(job, teacher, tmp_path):
    other = copy_model(teacher, tmp_path / "teacher")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    job.attempt(f"teacher.path={other}").ended(UserError, "teacher.path", "is 'a' to the model, and 'b' to the teacher")

    job.attempt("tokenizer.add_tokens=[assistant]").ended(UserError, "the rows use", "and none to the teacher")
    small = make_model(tmp_path / "small", vocab_size=258, eos_token_id=1)
    job.attempt(f"teacher.path={small}").ended(UserError, "embeddings for 258 tokens, but the rows use token 258")
    (other / "tokenizer.json").unlink()
    job.attempt(f"teacher.path={other}").ended(UserError, "teacher.path", "no tokenizer.json")
    job.attempt(f"teacher.path={tmp_path / 'nowhere'}").ended(UserError, "teacher.path")
    assert not job.out.exists()


def test_a_resume_takes_a_moved_teacher_and_refuses_another(job, teacher, student, tmp_path):
    job.train("max_steps=1")
    job.attempt(f"teacher.path={student}").ended(UserError, "teacher.path", "not the teacher that it had")
    job.attempt("kd_ratio=0.2").ended(UserError, "kd_ratio is 0.2")
    assert "Resuming" in job.train(f"teacher.path={shutil.copytree(teacher, tmp_path / 'moved')}").log


def test_a_teacher_like_the_student_has_nothing_to_teach_in_mixed_precision_either(job, student):
    job.train(f"teacher.path={student}", "dtype=mixed", "max_steps=1", "kd_ratio=1", fork=True)
    assert job.column("kd_loss") == [0] and job.column("ce_loss")[0] > 5
