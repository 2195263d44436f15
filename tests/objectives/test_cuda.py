"""Both recipes on one GPU, against the same run on the CPU."""

import math

import pytest
import torch

from tests.objectives.helpers import job_of
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
VARIANTS = {
    "cpu": ["dtype=fp32"],
    "fp32": ["device=cuda", "dtype=fp32"],
    "mixed": ["device=cuda", "dtype=mixed"],
    "bf16": ["device=cuda", "dtype=bf16"],
    "offloaded": ["device=cuda", "dtype=mixed", "fsdp_cpu_offload=true", "enable_activation_checkpointing=true"],
    "compiled": ["device=cuda", "dtype=mixed", "compile=true"],
    "lora_cpu": ["dtype=fp32", "lora.rank=4"],
    "lora": ["device=cuda", "dtype=mixed", "lora.rank=4"],
}


def _train_all(jobs):
    for job in jobs:
        job.train()


@pytest.mark.parametrize("method", ["dpo", "distill"])
def test_a_gpu_trains_as_the_cpu_does(method, student, teacher, files, tmp_path):
    kind, key = ("pairs", "dpo.beta=0.1") if method == "dpo" else ("chats", f"teacher.path={teacher}")
    settings = key, f"dataset_val.path={files}/{kind}_val.jsonl", "compile=false", "optimizer.lr=1e-3"
    base = job_of(student, files / f"{kind}_train.jsonl", tmp_path, *settings)
    jobs = {name: base.at(tmp_path / name).plus(*more) for name, more in VARIANTS.items()}
    run_ranks(1, _train_all, list(jobs.values()))

    for name, job in jobs.items():
        expected, tolerance = jobs["lora_cpu" if "lora" in name else "cpu"], 1e-4 if name == "fp32" else 0.02
        assert job.column("loss") == pytest.approx(expected.column("loss"), rel=tolerance), name
        assert job.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=3 * tolerance), name
        assert job.column("val_loss")[-1] == pytest.approx(expected.column("val_loss")[-1], rel=tolerance), name
        if method == "dpo":
            assert job.column("loss")[0] == pytest.approx(math.log(2), abs=2e-3), name
