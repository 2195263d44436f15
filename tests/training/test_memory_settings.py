"""Settings that save memory either change nothing, or change it the same way on every layout."""

import math
from functools import cache

import pytest
import torch

from tests.support.parity import (
    LR,
    assert_same_training,
    make_steps,
    micro_batches,
    our_training,
    plain_training,
    with_engine,
)
from tests.support.ranks import on_shared_ranks
from tests.support.tiers import quick_of, slow
from tests.support.tiny import make_model
from tuner.checkpoint.gather import gather_tensors
from tuner.core.randomness import mix
from tuner.errors import RunError, UserError
from tuner.objectives.next_token import NextTokenLoss
from tuner.optim.low_bit_adamw import round_stochastically

STEPS = make_steps()
TP_FSDP = "tensor_parallel_dim=2 data_parallel_shard_dim=2"
TP_DDP = "tensor_parallel_dim=2 data_parallel_replicate_dim=2"
IN_BACKWARD = "optimizer_in_bwd=true clip_grad_norm=null"
EXACT = [
    "enable_activation_checkpointing=selective",
    "enable_activation_offloading=true",
    "enable_activation_offloading=true enable_activation_checkpointing=true fsdp_cpu_offload=true",
]
ROUNDED = [
    "dtype=mixed",
    "dtype=bf16 optimizer._component_=torchao.optim.AdamW8bit",
    "enable_fp8_training=true",
]
MORE_ROUNDED = [
    (TP_FSDP, "dtype=bf16"),
    (TP_DDP, "dtype=bf16"),
    (TP_FSDP, "optimizer._component_=torchao.optim.AdamW4bit"),
]


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """Wide enough for its optimizer state to be quantised, with three KV heads, which TP 2 pads."""
    shape = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 16}
    return make_model(tmp_path_factory.mktemp("wide"), intermediate_size=144, num_hidden_layers=2, **shape)


@pytest.fixture(scope="module")
def on_four_ranks(wide_model):
    return cache(
        lambda layout, settings: on_shared_ranks(4, our_training, wide_model, f"{layout} {settings}", STEPS)[0]
    )


@pytest.fixture(scope="module")
def expected(wide_model):
    return plain_training(wide_model, STEPS)


@pytest.mark.parametrize("settings", EXACT)
def test_activation_settings_change_nothing(settings, wide_model, expected):
    assert_same_training(our_training(wide_model, settings, STEPS), expected)


@pytest.mark.parametrize("settings", quick_of(EXACT, EXACT[-1:]))
def test_activation_settings_change_nothing_on_ranks(settings, on_four_ranks, expected):
    assert_same_training(on_four_ranks(TP_FSDP, settings), expected)


@pytest.mark.parametrize(("layout", "settings"), [*((TP_FSDP, each) for each in ROUNDED), *slow(*MORE_ROUNDED)])
def test_lower_precision_stays_within_a_percent(layout, settings, wide_model, on_four_ranks, expected):
    alone, sharded = our_training(wide_model, settings, STEPS), on_four_ranks(layout, settings)
    for one, many, exact in zip(alone.steps, sharded.steps, expected.steps, strict=True):
        assert many.loss == pytest.approx(one.loss, rel=0.01)
        assert one.loss == pytest.approx(exact.loss, rel=0.01)
        assert many.grad_norm == pytest.approx(exact.grad_norm, rel=0.1)
    for name, gradient in expected.steps[0].gradients.items():
        ours = sharded.steps[0].gradients[name].float()
        assert torch.cosine_similarity(ours.flatten(), gradient.flatten(), dim=0) > 0.95, name
    assert alone.val_loss != expected.val_loss, "the setting was ignored"


def test_float8_scales_do_not_depend_on_the_layout(wide_model, on_four_ranks, expected):
    alone = our_training(wide_model, "enable_fp8_training=true", STEPS).steps[0].loss
    sharded = on_four_ranks(TP_FSDP, "enable_fp8_training=true").steps[0].loss
    assert abs(sharded - alone) < abs(alone - expected.steps[0].loss) / 10


@pytest.mark.parametrize("layout", [TP_FSDP, *slow(TP_DDP)])
def test_stepping_in_the_backward_pass_gives_the_same_weights(layout, wide_model, on_four_ranks):
    usual = our_training(wide_model, "clip_grad_norm=null", STEPS)
    for step in usual.steps:
        step.gradients = {}  # none is left to see after the backward pass
    assert_same_training(our_training(wide_model, IN_BACKWARD, STEPS), usual)
    assert_same_training(on_four_ranks(layout, IN_BACKWARD), usual)


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ("optimizer_in_bwd=true", "clip_grad_norm=null"),
        (f"{IN_BACKWARD} pipeline_parallel_dim=2", "a pipeline keeps"),
        (f"{IN_BACKWARD} gradient_accumulation_steps=2", "gradient_accumulation_steps=1"),
        ("dtype=bf16 optimizer.amsgrad=true", "optimizer.amsgrad"),
    ],
)
def test_mixes_that_cannot_work_are_refused(settings, fix, tiny_model):
    with pytest.raises(UserError, match=fix):
        our_training(tiny_model, settings, STEPS)


class NanLoss(NextTokenLoss):
    def loss_sum(self, head, batch):
        return head.nll_sum() * math.nan


class NanGradient(NextTokenLoss):
    def loss_sum(self, head, batch):
        total = head.nll_sum()
        return total + (total * 0).sqrt()


def one_step(engine):
    before = dict(gather_tensors(engine.stages))
    engine.forward_backward(micro_batches(STEPS[0], engine.mesh, size=8))
    engine.update_weights()
    return engine.skipped, all(torch.equal(before[name], after) for name, after in gather_tensors(engine.stages))


@pytest.mark.parametrize(("settings", "objective"), [("", NanLoss()), ("", NanGradient()), (IN_BACKWARD, NanLoss())])
def test_a_non_finite_step_is_skipped(settings, objective, tiny_model):
    assert with_engine(tiny_model, settings, one_step, objective) == (True, True)


def test_a_non_finite_gradient_in_the_backward_pass_ends_the_run(tiny_model):
    with pytest.raises(RunError, match="without saving"):
        with_engine(tiny_model, IN_BACKWARD, one_step, NanGradient())


def test_stochastic_rounding_keeps_the_mean_of_what_nearest_rounding_loses():
    values = torch.tensor([1.001, -3.002, 0.0]).repeat(100_000, 1)
    rounded = round_stochastically(values, mix(7, torch.arange(values.numel())).view_as(values))
    assert values[0].bfloat16().tolist() == [1, -3, 0]
    assert rounded.double().mean(0).tolist() == pytest.approx(values[0].tolist(), abs=5e-5)


@pytest.mark.parametrize("bits", [8, 4])
def test_low_bit_adamw_takes_the_steps_of_torchao(bits, wide_model):
    import torchao.optim

    def compare(engine):
        shard = next(s for s in engine.stages.shards if s.spec.name.endswith("0.mlp.up_proj.weight"))
        ours, start = shard.parameter, shard.parameter.detach().clone()
        theirs = torch.nn.Parameter(start.clone())
        kind = getattr(torchao.optim, f"AdamW{bits}bit")
        oracle = kind([theirs], lr=LR, eps=1e-3, weight_decay=0.1, block_size=engine.optimizer.block_of(shard))
        for _ in range(5):
            ours.grad = torch.randn_like(start) * torch.randn_like(start)
            theirs.grad = ours.grad.clone()
            engine.optimizer.step()
            with torch.compiler.set_stance("force_eager"):
                oracle.step()
        state = engine.optimizer.state[ours]
        assert sum(state[f"{m}_codes"].values.nbytes for m in ("exp_avg", "exp_avg_sq")) == ours.numel() * bits // 4
        assert (ours - theirs).norm() < 1e-3 * (theirs - start).norm()
        quantised = {s.spec.name for s in engine.stages.shards if engine.optimizer.block_of(s)}
        assert quantised == {name for name in engine.stages.specs if "_proj" in name}

    with_engine(wide_model, f"optimizer._component_=torchao.optim.AdamW{bits}bit", compare)
