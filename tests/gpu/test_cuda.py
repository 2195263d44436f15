"""The CUDA paths against transformers in fp32. With fewer GPUs than ranks, the ranks share one, still over NCCL."""

import os

import pytest
import torch

from tests.run.harness import Job
from tests.support.parity import (
    assert_close,
    assert_same_training,
    make_steps,
    our_training,
    our_trainings,
    plain_training,
)
from tests.support.prefixes import alike, branching_steps
from tests.support.ranks import run_ranks
from tests.support.tiny import make_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
STEPS = make_steps(longest=150)
ONE_GPU = [
    "",
    "dtype=bf16",
    "compile=true",
    "compile=true dtype=bf16 optimizer._component_=torchao.optim.AdamW8bit enable_activation_checkpointing=true",
    "compile=true optimizer._component_=torchao.optim.AdamW4bit",
    "compile=true enable_fp8_training=true",
    "compile=true enable_activation_offloading=true",
    "enable_activation_offloading=true enable_activation_checkpointing=selective",
    "fsdp_cpu_offload=true",
]
LAYOUTS = [
    (2, "data_parallel_shard_dim=2"),
    (2, "data_parallel_replicate_dim=2"),
    (2, "tensor_parallel_dim=2"),
    (2, "context_parallel_dim=2"),
    (2, "pipeline_parallel_dim=2"),
    (2, "pipeline_parallel_dim=2 pipeline_schedule=interleaved_1f1b"),
    (4, "tensor_parallel_dim=2 sequence_parallel=true fsdp_cpu_offload=true"),
    (4, "pipeline_parallel_dim=2 pipeline_schedule=gpipe fsdp_reshard_after_forward=false"),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"hidden_size": 192, "num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 32}
    return make_model(tmp_path_factory.mktemp("model"), intermediate_size=288, initializer_range=0.04, **shape)


@pytest.fixture(scope="module")
def expected(model):
    return plain_training(model, STEPS)


def on_gpus(jobs):
    if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
        # NCCL refuses two ranks of one host on one GPU, so each claims a host of its own, reached over loopback.
        os.environ.update(NCCL_HOSTID=f"rank-{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        os.environ["LOCAL_RANK"] = "0"
    return our_trainings(jobs)


def test_fp32_is_exact(model, expected):
    assert_same_training(our_training(model, "device=cuda dtype=fp32", STEPS), expected)


@pytest.mark.parametrize("settings", ONE_GPU)
def test_one_gpu(settings, model, expected):
    ours = our_training(model, f"device=cuda compile=false {settings}", STEPS)
    assert_close(ours, expected, similarity=0.95 if "fp8" in settings else 0.995)


@pytest.mark.parametrize("rows", ["branching", "long prefix", "trained prefix"])
def test_shared_prefixes(rows, model):
    """A long one has its keys picked twice. A trained one sums more equal gradients than bf16 can count."""
    steps = {
        "branching": branching_steps(),
        "long prefix": [alike(8, common=400, own=30, trained_from=400)],
        "trained prefix": [alike(600, common=4, own=1, trained_from=0)],
    }[rows]
    expected, settings = plain_training(model, steps, device="cuda"), "device=cuda compile=false"
    assert_same_training(our_training(model, f"{settings} dtype=fp32", steps, size=600), expected, 1e-4, 2e-3)
    assert_close(our_training(model, settings, steps, size=600), expected)


def test_shared_prefixes_under_context_parallelism(model):
    steps = [*branching_steps(), alike(8, common=400, own=30, trained_from=400)]
    job = model, "device=cuda compile=false context_parallel_dim=2", steps, None, 8
    assert_close(run_ranks(2, on_gpus, [job], timeout=120)[0][0], plain_training(model, steps))


@pytest.mark.parametrize("settings", ["dtype=fp32", "dtype=fp32 fsdp_cpu_offload=true", "dtype=mixed"])
def test_stepping_in_the_backward_pass(settings, model):
    settings = f"device=cuda compile=false clip_grad_norm=null {settings}"
    usual, ours = (our_training(model, f"{settings} optimizer_in_bwd={on}", STEPS) for on in ("false", "true"))
    assert ours.val_loss == pytest.approx(usual.val_loss, rel=1e-3)
    assert [step.grad_norm for step in ours.steps] == pytest.approx([step.grad_norm for step in usual.steps], rel=1e-2)


@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
def test_layout_over_nccl(ranks, layout, model, expected):
    jobs = [(model, f"device=cuda compile=false {layout} dtype={dtype}", STEPS) for dtype in ("fp32", "mixed")]
    exact, mixed = run_ranks(ranks, on_gpus, jobs, timeout=120)[0]
    assert_same_training(exact, expected)
    assert_close(mixed, expected)


@pytest.mark.parametrize("settings", ["dtype=mixed", "dtype=bf16 optimizer._component_=torchao.optim.AdamW8bit"])
def test_the_recipe_resumes_and_exports(settings, model, chats, tmp_path):
    from transformers import AutoModelForCausalLM

    settings = ["device=cuda", *settings.split()]
    unbroken, broken = Job(model, chats, tmp_path / "unbroken"), Job(model, chats, tmp_path / "broken")
    unbroken.train(*settings)
    broken.stop_after(3, *settings)
    broken.train(*settings)
    assert broken.column("loss") == pytest.approx(unbroken.column("loss"), rel=2e-3)
    _, report = AutoModelForCausalLM.from_pretrained(broken.out / "final", output_loading_info=True)
    assert not any(report.values())
