"""Optimizers, schedules and the fast paths that must not change a result."""

import pytest
import torch

import tuner
from tests.support.parity import assert_same_training, config_for, make_steps, our_training, plain_training, with_engine
from tuner.assembly import build
from tuner.config.schema.training import ScheduleConfig
from tuner.core.ops import output_layer
from tuner.launch.worker import run_recipe
from tuner.optim.lr_scheduler import lr_factor
from tuner.optim.optimizer import check_optimizer

STEPS = make_steps()


@pytest.mark.parametrize("name", ["constant", "linear", "cosine", "wsd"])
def test_schedules_are_those_of_transformers_after_warm_up(name):
    from transformers import get_scheduler

    names = {"constant": "constant_with_warmup", "wsd": "warmup_stable_decay"}
    options = {"num_decay_steps": 10, "decay_type": "linear"} if name == "wsd" else None
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    (theirs,) = get_scheduler(names.get(name, name), optimizer, 4, 50, options).lr_lambdas
    ours = [lr_factor(ScheduleConfig(name=name, warmup_steps=4), step, 50) for step in range(1, 51)]
    assert ours[:4] == [0.25, 0.5, 0.75, 1.0]
    assert ours[4:] == pytest.approx([theirs(step) for step in range(4, 50)])


def test_warm_up_is_three_percent_unless_set():
    assert [lr_factor(ScheduleConfig(), step, 100) for step in (1, 2, 3, 4)] == pytest.approx([1 / 3, 2 / 3, 1, 1])


def test_no_decay_spares_the_named_parameters_and_adamw_is_fused(tiny_model):
    def decays(engine):
        groups = {p: group for group in engine.optimizer.param_groups for p in group["params"]}
        assert all(group["fused"] for group in groups.values())
        return {shard.spec.name: groups[shard.parameter]["weight_decay"] for shard in engine.stages.shards}

    for name, decay in with_engine(tiny_model, "optimizer.no_decay=[norm,lm_head.*]", decays).items():
        assert decay == (0 if "norm" in name or "embed" in name else 0.1), name


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("optimizer.wieght_decay=0.1", "Did you mean weight_decay"),
        ("optimizer.fused=flase", "Did you mean false"),
        ("optimizer.betas=[0.9,2.0]", "beta"),
        ("dtype=bf16 optimizer.amsgrad=true", "optimizer.amsgrad is true"),
        ("optimizer._component_=torchao.optim.AdamW8bit optimizer.block_size=100", "multiple of 16"),
        ("optimizer._component_=torch.nn.Linear", "not an optimizer"),
    ],
)
def test_bad_optimizer_settings_are_refused_before_the_model_is_looked_for(settings, message):
    with pytest.raises(tuner.UserError, match=message):
        run_recipe(None, config_for("./nowhere", settings))


def test_an_optimizer_of_whole_matrices_is_refused_where_they_are_sharded():
    cfg = config_for("./nowhere", "optimizer._component_=torch.optim.Adafactor ~optimizer.eps")
    check_optimizer(cfg, tuner.Layout(pp=2, dp_replicate=2))
    with pytest.raises(tuner.UserError, match="whole matrices, but CP 2"):
        check_optimizer(cfg, tuner.Layout(cp=2))


def test_a_wrong_no_decay_pattern_is_refused_before_weights_are_read(tiny_model, monkeypatch):
    monkeypatch.delattr(build, "read_weights")
    with pytest.raises(tuner.UserError, match=r"nrom matches no parameter. Did you mean norm"):
        with_engine(tiny_model, "optimizer.no_decay=[nrom]", print)


def test_a_head_in_many_chunks_gives_the_same_gradients(tiny_model, monkeypatch):
    monkeypatch.setitem(output_layer._CHUNK_LOGITS, "cpu", 1000)
    assert_same_training(our_training(tiny_model, "", STEPS), plain_training(tiny_model, STEPS))
