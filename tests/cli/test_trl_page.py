"""The jobs of docs/trl.md, read from its tables."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch
import trl
from omegaconf import OmegaConf

from tests.data.helpers import assistant, user, write_rows
from tests.run.harness import weights
from tests.support.tiers import slow
from tests.support.tiny import make_model, write_tokenizer
from tuner.cli.main import main

SUPERVISED = "Supervised finetuning"
# No line break follows a turn, since TRL would train it.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TRL_CONFIGS = {"DPO": "DPOConfig", "KTO": "KTOConfig", "GRPO": "GRPOConfig"}


def read_jobs():
    """Each job's settings in TRL, and in tune."""
    jobs = {}
    for section in (Path(__file__).parents[2] / "docs/trl.md").read_text().split("\n## ")[1:]:
        if rows := re.findall(r"^\| `(\w+: .*?)` \|.*\| (?:`(\S+=\S+)` )?\|$", section, re.MULTILINE):
            theirs = OmegaConf.to_container(OmegaConf.create("\n".join(row[0] for row in rows)))
            jobs[section.partition("\n")[0]] = theirs, dict(row[1].split("=") for row in rows if row[1])
    theirs, ours = jobs[SUPERVISED]
    return {name: (theirs | job[0], ours | job[1]) for name, job in jobs.items()}


JOBS = read_jobs()


def rows_for(job):
    """Eight, which is one step, so that the order of the rows makes no difference."""

    def answers(number):
        good, bad = [assistant(str(number * 7))], [assistant(f"not {number}")]
        by_job = {"DPO": {"chosen": good, "rejected": bad}, "KTO": {"completion": good, "label": number % 2 == 0}}
        return by_job.get(job, {} if job == "GRPO" else {"completion": good})

    return [{"prompt": [user(f"{number} x 7?")], **answers(number)} for number in range(8)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8, "num_key_value_heads": 4}
    folder = make_model(tmp_path_factory.mktemp("model"), **sizes, num_hidden_layers=1)
    write_tokenizer(folder, TEMPLATE)
    return folder


def train_ours(job, model, folder, monkeypatch):
    monkeypatch.chdir(folder)
    Path("my_rewards.py").write_text("def varied(completion_ids):\n    return [sum(ids) % 7 for ids in completion_ids]")
    places = {"MODEL": model, "ROWS": write_rows(folder / "rows.jsonl", rows_for(job)), "OUT": folder / "out"}
    assert main(["run", *(f"{key}={places.get(value, value)}" for key, value in JOBS[job][1].items())]) == 0
    return weights(folder / "out/final")


def test_trls_keys_exist():
    from trl.scripts.grpo import GRPOScriptArguments

    assert len(JOBS) == 7
    for job, (theirs, _) in JOBS.items():
        classes = getattr(trl, TRL_CONFIGS.get(job, "SFTConfig")), trl.ModelConfig, GRPOScriptArguments
        unknown = theirs.keys() - {field.name for each in classes for field in dataclasses.fields(each)}
        assert unknown == ({"max_length"} if job == "GRPO" else set())


@pytest.mark.parametrize("job", [job for job in JOBS if job not in (SUPERVISED, "DPO")])
def test_each_job_trains(job, model, tmp_path, monkeypatch):
    before, after = weights(model), train_ours(job, model, tmp_path, monkeypatch)
    name = "model.layers.0.mlp.up_proj.weight"
    assert after[name].isfinite().all() and not torch.equal(after[name], before[name])


@pytest.mark.parametrize("job", [SUPERVISED, *slow("DPO")])
def test_trl_ends_with_the_same_weights(job, model, tmp_path, monkeypatch):
    from datasets import Dataset

    ours, before = train_ours(job, model, tmp_path, monkeypatch), weights(model)
    settings = {key: value for key, value in JOBS[job][0].items() if key not in ("model_name_or_path", "dataset_name")}
    config = getattr(trl, TRL_CONFIGS.get(job, "SFTConfig"))(**settings, use_cpu=True, bf16=False, save_strategy="no")
    kind = trl.DPOTrainer if job == "DPO" else trl.SFTTrainer
    trainer = kind(str(model), args=config, train_dataset=Dataset.from_list(rows_for(job)))
    trainer.train()
    for name, theirs in trainer.model.named_parameters():
        change = (theirs - before[name]).norm()
        assert change > 0 and (ours[name] - theirs).norm() < 0.02 * change, name
