"""A tokenizer may list a token that its model has no embedding for. Shapes change only if something uses it."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.data.helpers import user, write_rows
from tests.run.harness import Job, weights
from tuner.config import load_config
from tuner.generation.prompt import Prompt
from tuner.inference.generator_loader import open_generator
from tuner.inference.generator_source import find_generator

GROWN = Path(__file__).parents[1] / "fixtures" / "format_1" / "grown"
UNBROKEN = json.loads((GROWN / "unbroken.json").read_text())
EMBEDDED = SPARE = 259


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(GROWN, tmp_path / "grown"))
    return Job(Path("base"), Path("rows.jsonl"), Path("out"), tuple(UNBROKEN["settings"]))


def embeddings(job):
    return len(weights(job.out / "final")["model.embed_tokens.weight"])


def generator_source(path):
    return find_generator(
        load_config(None, [f"model.path={path}", "dataset.path=unused", "output_dir=x", "device=cpu"])
    )


def test_an_unused_token_changes_no_shape_so_peft_loads_the_adapter_on_the_base(job):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    job = job.at(Path("new"))
    job.stop_after(2)
    job.train()
    assert embeddings(job) == EMBEDDED
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), job.out / "final" / "adapter")
    merged, tokens = AutoModelForCausalLM.from_pretrained(job.out / "final"), torch.arange(9)[None]
    torch.testing.assert_close(adapted(tokens).logits, merged(tokens).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("setting", "size"),
    [("dataset_val.path=spare.jsonl", 260), ("lora.tokens=[259]", 260), ("tokenizer.add_tokens=[<new>]", 261)],
)
def test_a_token_that_is_used_or_added_gets_an_embedding(job, setting, size):
    write_rows(Path("spare.jsonl"), [{"prompt": "Q", "completion": "<spare>"}])
    job = job.at(Path("new"))
    job.train(setting, "max_steps=1")
    assert embeddings(job) == size


def test_a_run_that_began_with_a_grown_embedding_keeps_it(job):
    job.stop_after(3)  # so that it is also resumed from a checkpoint of today's
    job.train()
    assert job.column("loss") == pytest.approx(UNBROKEN["losses"], rel=1e-5) and embeddings(job) == EMBEDDED + 1
    with open_generator(generator_source(job.out / "final" / "adapter")) as generator:
        assert generator.answer([Prompt([user("<spare>")])], 1)


def test_generation_leaves_the_model_as_it_is_and_spells_such_a_token_out(job):
    source = generator_source("base")
    prompt = Prompt([user("<spare><|im_end|>")])
    tokens = source.encoder.encode(source.encoder.text_of(prompt))
    assert source.encoder.vocab_size == EMBEDDED and SPARE not in tokens and tokens.count(258) == 1
    assert "<spare><|im_end|><|im_end|>" in source.encoder.decode(tokens)
    with open_generator(source) as generator:
        assert generator.answer([prompt], 1)
