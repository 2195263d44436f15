"""`tune verify`, `tune plan` and `--smoke` of the recipe grpo."""

import json
import re

import pytest

from tests.rl.replay import make_prompts
from tests.support.ranks import start_fork_server
from tests.support.tiers import slow

LLAMA_1B = 1_235_814_400  # parameters


def always_one(completions, **_):
    return [1.0] * len(completions)


@pytest.mark.parametrize(
    "settings",
    ["grpo.loss=grpo", *slow("pipeline_parallel_dim=2 grpo.beta=0.1 grpo.iterations=4 lora.rank=2 grpo.top_p=0.9")],
)
def test_verify_passes(settings, command):
    start_fork_server()
    shown = command("verify", "--nproc_per_node=2", "--config", "llama1b_grpo", *settings.split()).out
    assert "Passed: grpo as " in shown and "grpo.rewards" in shown


def test_a_plan_counts_the_weights_that_are_gathered_to_sample_and_the_reference(command):
    def peak(*settings):
        job = ["--nproc_per_node=16", "--gpu-memory=80", "--config=llama1b_grpo", "--no-search", "--json", *settings]
        small = ["tokenizer.max_seq_len=32", "grpo.max_new_tokens=16", "global_batch_size=1", "grpo.group_size=2"]
        return json.loads(command("plan", *job, *small).out)["peak_gib"] * 2**30

    assert peak("lora.rank=2") > 2 * LLAMA_1B
    assert peak("grpo.beta=0.1") - peak() == pytest.approx(2 * LLAMA_1B / 16, rel=0.05)


def test_a_smoke_test_trains_every_completion_and_warns_of_no_signal(command, tiny_model, tmp_path):
    job = [f"model.path={tiny_model}", f"dataset.path={make_prompts(tmp_path / 'rows.jsonl', 12)}", "output_dir=run"]
    job += [f"grpo.rewards=[{__name__}.always_one]", "grpo.max_new_tokens=4", "grpo.iterations=2"]
    shown = command("run", "--smoke", "grpo", *job, "global_batch_size=2", "dataset_val.fraction=0.3")
    assert re.search(r"projected time .* for \d+ steps", shown.out) and "In these few steps" in shown.err
