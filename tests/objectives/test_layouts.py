"""Both recipes on every layout, against TRL's DPO trainer and a plain distillation loop: losses and gradients."""

import math
import os
from functools import cache

import pytest
import torch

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
from tests.run.harness import assert_same_weights
from tests.support.depth import more
from tests.support.ranks import run_ranks
from tests.training.test_layouts import settings_of

METHODS = ["dpo", "distill"]
FULL = {1: ["one"], 2: ["pp2", "ddp2"], 4: ["tp2 fsdp2", "tp2 sp cp2 ac", *more("pp2 fsdp2 zero2 interleaved")]}
LORA = {1: ["one"], 2: ["pp2"], 4: more("tp2 fsdp2")}
CASES = [
    (ranks, layout, method, lora)
    for lora, table in [(False, FULL), (True, LORA)]
    for ranks, layouts in table.items()
    for layout in layouts
    for method in METHODS
]
RESUMED = [case for case in CASES if case[1] in ("pp2", "tp2 fsdp2")]
_TRL_METRICS = {
    "reward_accuracy": "rewards/accuracies",
    "reward_margin": "rewards/margins",
    "chosen_reward": "rewards/chosen",
    "rejected_reward": "rewards/rejected",
}


def trl_training(folder, adapter, rows, val_rows, scratch):
    """The loss is TRL's own. From step 2 on, the policy is unlike the reference."""
    trl = pytest.importorskip("trl")
    from datasets import Dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>")
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    trainer = trl.DPOTrainer(
        load(folder, adapter),
        ref_model=None if adapter else load(folder),
        args=trl.DPOConfig(str(scratch), beta=BETA, **options),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
    )

    def example(row):
        """TRL would also train the line break after an answer's end."""
        prompt = sequences_of(folder, row["prompt"])[0] + tokenizer.encode("<|im_start|>assistant\n")
        sides = {side: sequences_of(folder, row["prompt"] + row[side])[0] for side in ("chosen", "rejected")}
        return {"prompt_ids": prompt} | {f"{side}_ids": ids[len(prompt) : -1] for side, ids in sides.items()}

    def score(rows):
        loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator([example(row) for row in rows]))
        return loss, {ours: float(trainer._metrics["train"][theirs][-1]) for ours, theirs in _TRL_METRICS.items()}

    return plain_loop(trainer.model, rows, val_rows, score)


@pytest.fixture(scope="module")
def oracle(student, teacher, adapter, files, tmp_path_factory):
    @cache
    def of(method, lora):
        kind = "pairs" if method == "dpo" else "chats"
        rows = [read_rows(files / f"{kind}_{name}.jsonl") for name in ("train", "val")]
        if method == "dpo":
            return trl_training(student, adapter if lora else None, *rows, tmp_path_factory.mktemp("trl"))
        return plain_distillation(student, teacher, *rows, adapter if lora else None, shared=slice(263))

    return of


def _run_all(jobs):
    """Each job with a cache of its own, so that it scores its reference; some once more, from their first step."""
    results = []
    for job, resumed in jobs:
        os.environ["TUNE_CACHE_DIR"] = f"{job.out}_cache"
        training = observed(job)
        again = job.at(job.out.with_name("resumed")).plus(f"resume_from_checkpoint={job.checkpoint(1)}")
        results.append((job, training, again, again.train().log if resumed else None))
    return results


@pytest.fixture(scope="module")
def trained(student, teacher, adapter, files, tmp_path_factory, request):
    """All the selected cases with one number of ranks share their processes."""
    items = [item for item in request.session.items if item.module is request.module]
    selected = dict.fromkeys(item.callspec.params["case"] for item in items)

    def job(case):
        _, layout, method, lora = case
        kind = "pairs" if method == "dpo" else "chats"
        settings = [f"dpo.beta={BETA}"] if method == "dpo" else [f"teacher.path={teacher}", f"kd_ratio={KD_RATIO}"]
        settings += [f"dataset_val.path={files}/{kind}_val.jsonl", *settings_of(layout).split()]
        settings += [f"lora.adapter={adapter}", "lora.tokens=[]"] if lora else []
        settings += ["save_every_n_steps=1", "keep_last_n_checkpoints=3"] if case in RESUMED else ["save_at_end=false"]
        return job_of(student, files / f"{kind}_train.jsonl", tmp_path_factory.mktemp(method) / "run", *settings)

    @cache
    def on(ranks):
        cases = [case for case in selected if case[0] == ranks]
        try:
            results = run_ranks(ranks, _run_all, [(job(case), case in RESUMED) for case in cases])[0]
            return dict(zip(cases, results, strict=True))
        except Exception as error:
            return error

    def result(case):
        if isinstance(results := on(case[0]), Exception):
            raise results
        return results[case]

    return result


def _name(case):
    return f"{case[2]}{' lora' * case[3]} {case[1]}"


@pytest.mark.parametrize("case", CASES, ids=_name)
def test_losses_gradients_and_metrics_are_the_oracles(case, trained, oracle):
    job, training, *_ = trained(case)
    assert_matches(training, job.lines(), oracle(*case[2:]))
    if case[2] == "dpo":
        first, second, _ = job.column("loss")
        assert [first, job.summary()["scores"]["initial_val_loss"]] == pytest.approx([math.log(2)] * 2, abs=1e-12)
        assert abs(second - first) > 1e-3


@pytest.mark.parametrize("case", RESUMED, ids=_name)
def test_a_resumed_run_ends_with_the_same_bits(case, trained):
    job, _, again, log = trained(case)
    assert "after step 1 of 3" in log
    assert again.column("loss") == job.column("loss")
    assert_same_weights(again.out / "final", job.out / "final")
    torch.testing.assert_close(again.summary()["scores"], job.summary()["scores"], rtol=0, atol=0)
    if case[2] == "dpo":
        assert "12 pairs from the cache" in log and "scoring" not in log
