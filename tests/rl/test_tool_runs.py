"""Whole runs whose model calls tools, and what a resume makes of a changed reward."""

import json
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer

from tests.data.helpers import write_rows
from tests.models import zoo
from tests.rl.replay import (
    GROUP_SIZE,
    REWARDS,
    advantages,
    completions_of,
    ending_often,
    grpo_job,
    logits_of,
    make_prompts,
    rollouts_of,
)
from tests.rl.script import scripted
from tests.run.harness import weights
from tests.support.layouts import ranks_of, settings_of
from tests.support.tiers import slow
from tests.support.tiny import make_model
from tuner.errors import UserError


def count(by: int) -> int:
    """Add up."""
    with Path("calls.txt").open("a") as file:
        file.write(f"{by}\n")
    return sum(map(int, Path("calls.txt").read_text().split()))


def train_in(job, folder, *settings, ranks=1):
    """The tool keeps its state in the working folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        job.at(folder / "run").train(*settings, ranks=ranks)
    return job.at(folder / "run")


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    return make_prompts(tmp_path_factory.mktemp("prompts") / "prompts.jsonl")


@pytest.fixture(scope="module")
def alone(prompts, tmp_path_factory):
    """Its random model calls the tool because each of 40 tokens is a whole call."""
    sizes = {"vocab_size": 299, "num_hidden_layers": 2, "max_position_embeddings": 1024}
    model = ending_often(make_model(tmp_path_factory.mktemp("model"), **sizes))
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    calls = [json.dumps({"name": "count", "arguments": {"by": number}}) for number in range(40)]
    tokenizer.add_tokens([f"<tool_call>{call}</tool_call>" for call in calls])
    tokenizer.save(str(model / "tokenizer.json"))
    settings = [REWARDS, f"grpo.tools=[{__name__}.count]", "tokenizer.chat_template=chatml", "grpo.max_new_tokens=120"]
    job = grpo_job(model, prompts, None, *settings, "grpo.max_turns=3", "max_steps=2", "save_at_end=false")
    return train_in(job, tmp_path_factory.mktemp("alone"))


def test_only_the_drawn_tokens_are_trained(alone):
    lines, model = [line for line in rollouts_of(alone) if line["step"] == 1], zoo.load(alone.model)
    rewards = torch.tensor([line["reward"] for line in lines]).view(-1, GROUP_SIZE)
    total, tokens = 0, 0
    for line, advantage in zip(lines, advantages(rewards, "group"), strict=True):
        ids = torch.tensor(line["completion_ids"])
        drawn = torch.tensor(line.get("drawn", [1] * len(ids))).bool()
        total -= advantage * logits_of(model, line, 1).log_softmax(-1)[range(len(ids)), ids][drawn].sum()
        tokens += int(drawn.sum())
    (total / tokens).backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()]).item()
    first = alone.lines()[0]
    assert first["grad_norm"] == pytest.approx(norm, rel=1e-4) and first["tokens"] == tokens
    assert first["tool_calls"] > 0 and any(line["advantage"] and 0 in line.get("drawn", []) for line in lines)


@pytest.mark.parametrize("layout", ["fsdp2", *slow("tp2 fsdp2", "pp2 cp2")])
def test_each_call_runs_once_in_any_layout(alone, layout, tmp_path):
    job = train_in(alone, tmp_path, *settings_of(layout).split(), ranks=ranks_of(layout))
    calls = (alone.out.parent / "calls.txt").read_text().split()
    assert (tmp_path / "calls.txt").read_text().split() == calls
    assert len(calls) == round(sum(alone.column("tool_calls")) * 2 * GROUP_SIZE)
    assert completions_of(job) == completions_of(alone)
    torch.testing.assert_close(weights(job.out / "final"), weights(alone.out / "final"), rtol=0, atol=2e-5)


def test_tune_eval_runs_the_tools_and_scores_the_last_turn(alone, command, monkeypatch):
    call = '<tool_call>{"name": "count", "arguments": {"by": 7}}</tool_call>'
    monkeypatch.setattr(
        "tuner.rl.episodes.generate", scripted(alone.model, [f"{call}<|im_end|>", "It is 7.<|im_end|>"])
    )
    write_rows(Path("test.jsonl"), [{"prompt": "Count.", "answer": "7"}])
    settings = ["dataset_test.path=test.jsonl", "output_dir=scores", "--model", "base", "--json"]
    [scores] = json.loads(command("eval", "--config", alone.out / "config.yaml", *settings).out)
    assert scores["final_number"] == 1 and Path("calls.txt").read_text() == "7\n"


def test_a_resume_compares_the_code_of_a_reward(tiny_model, prompts, tmp_path, monkeypatch):
    def write(code):
        Path("own_rewards.py").write_text(code)
        sys.modules.pop("own_rewards", None)

    monkeypatch.chdir(tmp_path)
    job = grpo_job(tiny_model, prompts, tmp_path / "run", "grpo.rewards=[own_rewards.first]")
    code = "def first(completion_ids):\n    return [ids[0] for ids in completion_ids]\n"
    write(code)
    job.stop_after(1)
    write(code.replace("ids[0]", "-ids[0]"))
    job.attempt().ended(UserError, "own_rewards.first", "whose code has changed", "resume_from_checkpoint=")
    write(f"# A comment changes nothing.\n{code}")
    assert "after step 1" in job.train().log
