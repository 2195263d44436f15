"""A GRPO run is the same on any layout and after any stop, and says truly what it has learnt."""

import json
import os
import re

import pytest
import torch

from tests.data.helpers import write_rows
from tests.models import zoo
from tests.rl.replay import (
    GROUP_SIZE,
    MAX_NEW_TOKENS,
    REWARDS,
    checksum,
    completions_of,
    ending_often,
    grpo_job,
    make_prompts,
    rollouts_of,
)
from tests.run.harness import assert_same_weights, at_step, die, poison, weights
from tests.support.command import ROOT
from tests.support.layouts import ranks_of, settings_of
from tests.support.tiers import slow
from tests.support.tiny import make_model
from tuner.errors import RunError, UserError

METHOD = (REWARDS, "grpo.beta=0.3", "grpo.iterations=2", "grpo.clip=0.02", "grpo.temperature=0.9")
_TIMED = ("step_time_s", "sampling_time_s", "tokens_per_second_per_gpu", "tflops_per_gpu", "peak_memory_gib")


def breaks_in_step_3(completion_ids, trainer_state, **columns):
    if trainer_state.global_step == 2 and os.environ.get("REWARD_IS_BROKEN"):
        raise ValueError("no such answer")
    return checksum(completion_ids, **columns)


def always_one(completions, **_):
    return [1.0] * len(completions)


def none_if_flat(completion_ids, is_flat, **_):
    return [None if flat else sum(tokens) for tokens, flat in zip(completion_ids, is_flat, strict=True)]


def logs_metrics(completion_ids, trainer_state, log_metric, **columns):
    for name in ("parsed", "tokens", "loss", "completion_length", "val_reward"):
        log_metric(name, -1)
    progress = trainer_state.global_step + trainer_state.epoch
    return [progress + each / 1e6 for each in checksum(completion_ids, **columns)]


def untimed(job):
    return [{key: value for key, value in line.items() if key not in _TIMED} for line in job.lines()]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ending_often(make_model(tmp_path_factory.mktemp("model"), num_hidden_layers=2))


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    return make_prompts(tmp_path_factory.mktemp("prompts") / "prompts.jsonl")


@pytest.fixture(scope="module")
def unbroken(model, prompts, tmp_path_factory):
    job = grpo_job(model, prompts, tmp_path_factory.mktemp("unbroken") / "run", *METHOD)
    job.train()
    return job


@pytest.fixture
def job(model, prompts, tmp_path):
    return grpo_job(model, prompts, tmp_path / "run")


def assert_same_run(job, expected):
    assert completions_of(job) == completions_of(expected)
    torch.testing.assert_close(weights(job.out / "final"), weights(expected.out / "final"), rtol=0, atol=2e-5)
    for key in ("reward", "entropy", "kl", "clip_ratio", "tokens"):
        ours, wanted = ({line["step"]: line[key] for line in each.lines() if key in line} for each in (job, expected))
        assert ours == pytest.approx(wanted, rel=1e-3, abs=1e-6), key


@pytest.mark.parametrize(
    "layout", ["fsdp2", *slow("pp2 cp2", "tp2 fsdp2", "ddp2", "tp2 sp cp2 ac", "pp2 fsdp2 gpipe zero2")]
)
def test_a_layout_draws_the_completions_of_one_process_and_ends_with_its_weights(layout, unbroken, tmp_path):
    job = unbroken.at(tmp_path / "run")
    job.train(*settings_of(layout).split(), ranks=ranks_of(layout))
    assert_same_run(job, unbroken)


@pytest.mark.parametrize("layout", slow("fsdp2 ep2", "tp2 cp2 ep4"))
def test_so_does_expert_parallelism(layout, prompts, tmp_path):
    model = ending_often(zoo.make(tmp_path / "model", *zoo.NATIVE["mixtral"]))
    alone = grpo_job(model, prompts, tmp_path / "alone", *METHOD, "moe.aux_loss_coef=0.01", "max_steps=4")
    alone.train()
    job = alone.at(tmp_path / "run")
    job.train(*settings_of(layout).split(), ranks=ranks_of(layout))
    assert_same_run(job, alone)


def test_a_run_that_is_killed_between_iterations_resumes_to_the_same_bits(unbroken, tmp_path):
    """It saves after the first of two iterations, and has logged later rollouts when it dies."""
    job = unbroken.at(tmp_path / "run").plus("save_every_n_steps=3", "save_in_background=false")
    with pytest.raises((AssertionError, RuntimeError), match="ended with -9"):
        job.attempt(faults=[at_step(6, die)], fork=True)
    assert job.saved_steps() == [3] and rollouts_of(job)[-1]["step"] == 5
    job.train()
    assert_same_weights(job.out / "final", unbroken.out / "final")
    assert rollouts_of(job) == rollouts_of(unbroken) and untimed(job) == untimed(unbroken)


@pytest.mark.parametrize(("step", "layout"), slow((1, "fsdp2"), (2, "one"), (5, "tp2")))
def test_a_stopped_run_goes_on_under_another_layout(step, layout, unbroken, tmp_path):
    job = unbroken.at(tmp_path / "run")
    job.stop_after(step)
    job.train(*settings_of(layout).split(), ranks=ranks_of(layout))
    assert_same_run(job, unbroken)


def test_a_resume_compares_the_sampling_keys(unbroken):
    unbroken.attempt("grpo.top_k=9").ended(UserError, "grpo.top_k is 9", "and was null")


def test_a_run_that_goes_back_keeps_the_rollouts_that_it_abandons(job):
    job = job.plus(REWARDS, "save_every_n_steps=1", "keep_last_n_checkpoints=null")
    job.train()
    before = rollouts_of(job)
    job.train(f"resume_from_checkpoint={job.checkpoint(1)}", "grpo.temperature=0.3")
    assert [json.loads(line) for line in (job.out / "superseded" / "rollouts.jsonl").open()] == before
    assert rollouts_of(job)[: 2 * GROUP_SIZE] == before[: 2 * GROUP_SIZE] and rollouts_of(job) != before
    assert len(rollouts_of(job)) == len(before)


def test_a_reward_that_fails_loses_no_step(job, monkeypatch):
    job = job.plus(f"grpo.rewards=[{__name__}.breaks_in_step_3]")
    monkeypatch.setenv("REWARD_IS_BROKEN", "1")
    job.attempt().ended(RunError, "breaks_in_step_3", "line 5")
    assert job.saved_steps() == [2] and job.summary()["status"] == "failed"
    monkeypatch.delenv("REWARD_IS_BROKEN")
    assert "after step 2" in job.train().log


@pytest.mark.slow
def test_a_reward_that_fails_after_an_early_stop_loses_no_step(job, prompts, tmp_path, monkeypatch):
    recipe, step_end = tmp_path / "recipe.py", "\n            run.export()"
    stop = "\n                if run.step == 2:\n                    run.stop_early()"
    recipe.write_text((ROOT / "recipes" / "grpo.py").read_text().replace(step_end, stop + step_end))
    held_out = make_prompts(tmp_path / "held_out.jsonl", rows=1, seed=1)
    monkeypatch.setenv("REWARD_IS_BROKEN", "1")
    job = job.plus(f"grpo.rewards=[{__name__}.breaks_in_step_3]", f"dataset_val.path={held_out}")
    job.attempt(recipe=recipe).ended(RunError, "At step 2", "held_out.jsonl, line 1")
    assert job.saved_steps() == [2]


def test_a_reward_sees_the_steps_done_and_its_metrics_displace_none_of_ours(job, tmp_path):
    """A step has 2 of the 5 rows."""
    held_out = make_prompts(tmp_path / "held_out.jsonl", rows=1, seed=1)
    job.train(f"grpo.rewards=[{__name__}.logs_metrics]", f"dataset_val.path={held_out}", "max_steps=2")
    last = job.lines()[-1]
    assert [*job.column("reward/logs_metrics"), last["val_reward"]] == pytest.approx([0, 1.4, 2.8], abs=1e-4)
    assert last["tokens"] == pytest.approx(2 * GROUP_SIZE * last["completion_length"]) and last["tokens"] > 0
    own = {"parsed", *(f"log_metric/{name}" for name in ("tokens", "loss", "completion_length", "val_reward"))}
    assert {name for name, value in last.items() if value == -1} == own


@pytest.mark.parametrize("layout", slow("pp2 cp2", "tp2 sp fsdp2"))
def test_a_step_with_nothing_to_train_is_the_same_on_any_layout(layout, job, tmp_path):
    rows = [{"prompt": str(index), "is_flat": index in (2, 3)} for index in range(6)]
    alone = job.plus(REWARDS, "grpo.iterations=2", f"dataset.path={write_rows(tmp_path / 'rows.jsonl', rows)}")
    alone.train()
    assert [tokens == 0 for tokens in alone.column("input_tokens")] == [False, False, True, True, False, False]
    job = alone.at(tmp_path / "parallel")
    job.train(*settings_of(layout).split(), ranks=ranks_of(layout))
    assert_same_run(job, alone)


def test_a_run_whose_rewards_never_differ_is_no_success(job):
    job = job.plus(f"grpo.rewards=[{__name__}.always_one]")
    for _ in range(2):  # also when it is started again
        job.attempt().ended(RunError, "the same reward", "rollouts.jsonl")
        assert job.summary()["status"] == "failed" and not (job.out / "final").exists()
    assert job.column("no_signal_share") == [1.0] * 3 and job.column("input_tokens") == [0] * 3


@pytest.mark.slow
def test_a_signal_before_a_resume_still_counts(job, tmp_path):
    rows = [{"prompt": str(index), "is_flat": index > 1} for index in range(4)]
    job = job.plus(REWARDS, f"dataset.path={write_rows(tmp_path / 'rows.jsonl', rows)}")
    job.stop_after(1)
    job.train()
    assert job.column("no_signal_share") == [0.0, 1.0]


def test_a_prompt_is_computed_once_and_a_group_without_signal_not_at_all(job):
    job.train(REWARDS, "max_steps=1")
    group = [line for line in rollouts_of(job) if line["row"] == 0]
    completions = sum(len(line["completion_ids"]) - 1 for line in group)
    assert job.column("input_tokens") == [len(group[0]["prompt_ids"]) + completions]


def test_a_row_that_a_step_has_twice_draws_two_groups(job, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "is_flat": False}])
    job.train(REWARDS, f"dataset.path={rows}", "dataset.weight=2")
    assert {line["row"] for line in rollouts_of(job)} == {0}
    assert len({tuple(line["completion_ids"]) for line in rollouts_of(job)}) == 2 * GROUP_SIZE


def test_the_few_rollouts_that_are_logged_have_the_best_and_the_worst(job, tmp_path):
    few = job.at(tmp_path / "few")
    job.train(REWARDS, "max_steps=1")
    few.train(REWARDS, "max_steps=1", "grpo.log_rollouts=2")
    rewards = [line["reward"] for line in rollouts_of(job)]
    assert sorted(line["reward"] for line in rollouts_of(few)) == [min(rewards), max(rewards)]


@pytest.mark.slow
def test_a_skipped_last_step_is_tested_without_logging_a_rollout_twice(unbroken, tmp_path):
    job = unbroken.at(tmp_path / "run")
    job.train(faults=[poison(5, 6)])
    assert completions_of(job) == completions_of(unbroken)


def test_validation_is_the_reward_of_greedy_completions(job, model, tmp_path):
    from transformers import AutoTokenizer

    held_out = make_prompts(tmp_path / "held_out.jsonl", rows=4, seed=1)
    tokenizer, rows = AutoTokenizer.from_pretrained(model), [json.loads(line) for line in held_out.open()]

    def reward(folder):
        answers, loaded = [], zoo.load(folder)
        for row in rows:
            turns = [{"role": "user", "content": row["prompt"]}]
            asked = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
            ids = loaded.generate(**asked, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
            answers.append(ids[0, asked["input_ids"].shape[1] :].tolist())
        return sum(checksum(answers, [row["is_flat"] for row in rows])) / len(rows)

    settings = (f"dataset_val.path={held_out}", f"dataset_test.path={held_out}", "run_val_every_n_steps=1")
    outcome = job.train(REWARDS, *settings, "optimizer.lr=0.1")
    scores, by_step = job.summary()["scores"], job.column("val_reward")
    assert len(set(by_step)) > 1 and scores["best_step"] == 1 + by_step.index(max(by_step))
    assert [scores["initial_val_reward"], scores["val_reward"], scores["best_val_reward"]] == pytest.approx(
        [reward(model), reward(job.out / "final"), reward(job.out / "best")]
    )
    assert scores["test_reward"] == scores["best_val_reward"]
    assert re.search(
        f"validation reward\\W+{scores['best_val_reward']:.4f}", (job.out / "best" / "README.md").read_text()
    )
    assert all(word in outcome.log for word in ("reward ", "length ", "cut off ", "entropy ", "no signal "))


def test_a_teacher_alone_validates_by_its_divergence(job, model, tmp_path):
    held_out = make_prompts(tmp_path / "held_out.jsonl", rows=3, seed=1)
    job.train(f"teacher.path={model}", f"dataset_val.path={held_out}", "max_steps=1", "optimizer.weight_decay=9")
    scores = job.summary()["scores"]
    assert abs(scores["initial_val_loss"]) < 1e-6 < scores["val_loss"] == pytest.approx(scores["val_kd_loss"])


@pytest.mark.slow
def test_rewards_that_apply_to_no_held_out_row_cost_no_export(job, tmp_path):
    held_out = write_rows(tmp_path / "held_out.jsonl", [{"prompt": "a", "is_flat": True}])
    outcome = job.train(f"grpo.rewards=[{__name__}.none_if_flat]", f"dataset_val.path={held_out}", "max_steps=1")
    assert "so it has no score" in outcome.log and (job.out / "final").exists()
    assert [(line["reward"], line["advantage"]) for line in rollouts_of(job) if line["row"] == 1] == [(None, 0)] * 3


def test_a_student_may_draw_tokens_that_its_teacher_lacks(job, model, tmp_path):
    student = make_model(tmp_path / "student", vocab_size=600, num_hidden_layers=1)
    job.train(f"model.path={student}", f"teacher.path={model}", "max_steps=1")
    assert max(max(line["completion_ids"][:-1]) for line in rollouts_of(job)) > 263 and job.column("kd_loss")[0] > 0


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ("dtype=mixed", 1),
        *slow(("dtype=mixed", 2), ("dtype=bf16 lora.rank=2 lora.use_dora=true lora.quantize_base=true", 2)),
        *slow(("optimizer_in_bwd=true clip_grad_norm=null", 1), ("fsdp_cpu_offload=true", 1)),
    ],
)
def test_the_reference_is_the_starting_model_and_leaves_the_weights_as_they_were(settings, ranks, job, tmp_path):
    """With a weight too small to change a gradient's bits, the run is the one without a reference."""
    job = job.plus(REWARDS, *settings.split(), "export_dtype=fp32", "grpo.top_k=50", "dataset.split=train[2:]")
    without = job.at(tmp_path / "without")
    job.train("grpo.beta=1e-30", ranks=ranks)
    without.train(ranks=ranks)
    first, second = job.column("kl")
    assert first < 1e-6 < second
    assert_same_weights(job.out / "final", without.out / "final")
