"""Both recipes on every layout, against TRL's DPO trainer and a plain distillation loop: losses and gradients."""

import math
from functools import cache
from itertools import product

import pytest
import torch

from tests.objectives.helpers import (
    BETA,
    KD_RATIO,
    assert_matches,
    job_of,
    observed,
    plain_distillation,
    read_rows,
    trl_training,
)
from tests.run.harness import assert_same_weights
from tests.support.layouts import ranks_of, settings_of
from tests.support.parity import on_layout
from tests.support.tiers import slow

METHODS = ["dpo", "distill"]
RESUMED = [("tp2", "distill", False), ("pp2", "dpo", False)]
RESUMED_TOO = [case for case in product(["pp2", "tp2 fsdp2"], METHODS, [False, True]) if case not in RESUMED]
RESUMED_TOO += [("fsdp2", "dpo", True)]
CASES = [
    *RESUMED,
    *product(["one"], METHODS, [False, True]),
    *slow(*product(["ddp2", "tp2 sp cp2 ac", "pp2 fsdp2 zero2 interleaved"], METHODS, [False])),
]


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


@pytest.fixture(scope="module")
def trained(student, teacher, adapter, files, tmp_path_factory):
    """The job, and what its engine computed. Each has a cache of its own, so that it scores its reference."""

    def train(layout, method, lora):
        kind = "pairs" if method == "dpo" else "chats"
        settings = [f"dpo.beta={BETA}"] if method == "dpo" else [f"teacher.path={teacher}", f"kd_ratio={KD_RATIO}"]
        settings += [f"dataset_val.path={files}/{kind}_val.jsonl", *settings_of(layout).split()]
        if lora:
            settings += [f"lora.adapter={adapter}", "lora.tokens=[]"]
        if (layout, method, lora) in RESUMED + RESUMED_TOO:
            settings += ["save_every_n_steps=1", "keep_last_n_checkpoints=3"]
        else:
            settings += ["save_at_end=false"]
        job = job_of(student, files / f"{kind}_train.jsonl", tmp_path_factory.mktemp(method) / "run", *settings)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TUNE_CACHE_DIR", f"{job.out}_cache")
            return job, on_layout(layout, observed, job)

    return cache(train)


@pytest.mark.parametrize(("layout", "method", "lora"), CASES + slow(*RESUMED_TOO))
def test_losses_gradients_and_metrics_are_the_oracles(layout, method, lora, trained, oracle):
    job, training = trained(layout, method, lora)
    assert_matches(training, job.lines(), oracle(method, lora))
    if method == "dpo":
        first, second, _ = job.column("loss")
        assert [first, job.summary()["scores"]["initial_val_loss"]] == pytest.approx([math.log(2)] * 2, abs=1e-12)
        assert abs(second - first) > 1e-3


@pytest.mark.parametrize(("layout", "method", "lora"), RESUMED + slow(*RESUMED_TOO))
def test_a_resumed_run_ends_with_the_same_bits(layout, method, lora, trained, monkeypatch):
    job, _ = trained(layout, method, lora)
    monkeypatch.setenv("TUNE_CACHE_DIR", f"{job.out}_cache")
    again = job.at(job.out.with_name("resumed")).plus(f"resume_from_checkpoint={job.checkpoint(1)}")
    log = again.train(ranks=ranks_of(layout)).log
    assert "after step 1 of 3" in log
    assert again.column("loss") == job.column("loss")
    assert_same_weights(again.out / "final", job.out / "final")
    torch.testing.assert_close(again.summary()["scores"], job.summary()["scores"], rtol=0, atol=0)
    if method == "dpo":
        assert "12 pairs from the cache" in log and "scoring" not in log
