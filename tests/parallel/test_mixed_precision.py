"""`mixed` without FSDP. The oracle is FSDP's own mixed precision, which `fsdp_cpu_offload` still goes through."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from tests.support.parity import assert_same_training, make_steps, micro_batches, our_training, with_engine
from tests.support.tiers import slow
from tuner.generation.completions import generate
from tuner.generation.request import Request
from tuner.generation.sampling import Sampling
from tuner.objectives.next_token import NextTokenLoss

STEPS = make_steps()
WITH_FSDP = "fsdp_cpu_offload=true"


@pytest.mark.parametrize(
    "settings",
    ["", "optimizer_in_bwd=true clip_grad_norm=null", *slow("lora.rank=4", "enable_activation_checkpointing=true")],
)
def test_losses_gradients_and_weights_are_those_of_fsdp_to_the_bit(settings, tiny_model):
    ours, expected = (our_training(tiny_model, f"dtype=mixed {settings} {more}", STEPS) for more in ("", WITH_FSDP))
    assert_same_training(ours, expected, scalars=1e-12, tensors=0)  # the norm is summed in another order


def test_one_device_casts_each_weight_once_a_step_and_needs_no_group(tiny_model):
    seen = []

    def step(engine):
        (stage,) = engine.stages
        assert not dist.is_initialized() and not any(isinstance(module, FSDPModule) for module in stage.modules())
        stage.register_forward_pre_hook(lambda module, _: seen.append(module.lm_head.weight))
        engine.forward_backward(micro_batches(STEPS[0], engine.mesh))
        assert {(weight.dtype, weight.grad.dtype) for weight in stage.parameters()} == {(torch.float32, torch.float32)}

    with_engine(tiny_model, "dtype=mixed", step)
    assert len(seen) == 3 and all(weight is seen[0] for weight in seen)
    assert seen[0].dtype == torch.bfloat16 and seen[0].grad is None


def test_stepping_in_the_backward_pass_holds_no_other_blocks_gradient(tiny_model):
    def step(engine):
        held, parameters = [], [shard.parameter for shard in engine.stages.shards]
        engine.optimizer.register_step_pre_hook(lambda *_: held.append(sum(p.grad is not None for p in parameters)))
        engine.forward_backward(micro_batches(STEPS[0], engine.mesh, size=8))
        assert held == [1] * len(parameters)

    with_engine(tiny_model, "dtype=mixed optimizer_in_bwd=true clip_grad_norm=null", step)


def test_a_failed_pass_leaves_the_master_weights_in_the_model(tiny_model):
    class Failing(NextTokenLoss):
        def loss_sum(self, head, batch):
            raise ZeroDivisionError

    def step(engine):
        with pytest.raises(ZeroDivisionError):
            engine.forward_backward(micro_batches(STEPS[0], engine.mesh))
        assert set(engine.stages[0].parameters()) == {shard.parameter for shard in engine.stages.shards}

    with_engine(tiny_model, "dtype=mixed", step, Failing())


def test_the_live_model_generates_with_the_weights_of_the_last_step(tiny_model):
    def answers(engine):
        found = []
        for rows in STEPS:
            engine.forward_backward(micro_batches(rows, engine.mesh))
            engine.update_weights()
            (completion,) = generate(engine.stages, [Request(0, [5, 6, 7], 8, ())], Sampling(1.0), max_batch_tokens=64)
            found.append(completion.text_tokens)
        return found

    ours, expected = (with_engine(tiny_model, f"dtype=mixed {more}", answers) for more in ("", WITH_FSDP))
    assert ours == expected and ours[0] != ours[-1]
