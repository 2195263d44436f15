"""Users' own losses and model changes: the same on every layout, and refused where they would be lost."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tuner
from tests.run.harness import RECIPE, Job
from tests.support.parity import (
    assert_same_tensors,
    assert_same_training,
    make_steps,
    our_training,
    our_trainings,
    plain_training,
    with_engine,
)
from tests.support.ranks import on_shared_ranks
from tests.support.tiers import quick_of
from tests.support.tiny import make_model

GUIDE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
STEPS = make_steps()
LAYOUTS = [
    "tensor_parallel_dim=2 data_parallel_shard_dim=2",
    "tensor_parallel_dim=2 sequence_parallel=true context_parallel_dim=2 enable_activation_checkpointing=true",
    "pipeline_parallel_dim=2 data_parallel_replicate_dim=2",
]


def test_the_guides_recipe_trains_alike_on_tp_and_fsdp_and_its_export_holds_the_change(tiny_model, chats, tmp_path):
    text = RECIPE.read_text().replace("def main", re.search(r"```python\n(.*?)```", GUIDE, re.S)[1] + "\n\ndef main")
    for old, new in re.findall(r"^-( .*)\n\+(.*)$", re.search(r"```diff\n(.*?)```", GUIDE, re.S)[1], re.M):
        assert old in text
        text = text.replace(old, new)
    (recipe := tmp_path / "my_recipe.py").write_text(text)
    alone = Job(tiny_model, chats, tmp_path / "one").plus("custom.z_loss=0.01", "max_steps=3", "optimizer.eps=1e-3")
    sharded = alone.at(tmp_path / "four")
    alone.train(recipe=recipe)
    sharded.train("tensor_parallel_dim=2", recipe=recipe, ranks=4)
    for key in ("loss", "grad_norm", "z"):
        assert sharded.column(key) == pytest.approx(alone.column(key), rel=1e-5)
    exports = [load_file(next((job.out / "final").glob("*.safetensors"))) for job in (sharded, alone)]
    assert_same_tensors(*exports, 1e-4, "export")
    assert exports[0].keys() == load_file(tiny_model / "model.safetensors").keys()


class EveryView(tuner.NextTokenLoss):
    """Uses each way of seeing the head at once."""

    def loss_sum(self, head, batch):
        sharpness = head.map_logits(lambda logits, _: logits.softmax(-1).square().sum(-1))
        weighted = head.nll_sum(1.0 + head.tokens % 3)
        by_sequence = head.sequence_sums(head.log_probs()).square().sum()
        return weighted + 0.1 * head.logsumexp().square().sum() + sharpness.sum() + 0.01 * by_sequence


def every_view(logits, targets):
    losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    others = 0.1 * logits.logsumexp(-1).square().sum() + logits.softmax(-1).square().sum()
    return (losses * (1 + targets % 3)).sum() + others + 0.01 * losses.sum().square()


def add_gains(model):
    for block in model.model.layers:
        block.mlp.gain = torch.nn.Parameter(torch.full([model.lm_head.in_features], 0.7))
        block.mlp.register_forward_hook(lambda mlp, inputs, output: (output * mlp.gain).tanh())
    model.model.layers[0].requires_grad_(False)


def add_and_declare_gains(model):
    add_gains(model)
    tuner.initialize(model, "model.layers.*.mlp.gain", lambda tensor: tensor.fill_(0.7))
    tuner.export_with(model, "model.layers.*.mlp", lambda tensors: {k: v for k, v in tensors.items() if k != "gain"})


def add_dropout(model):
    for block in model.blocks():
        block.mlp.dropout = tuner.Dropout(0.2)
        block.mlp.register_forward_hook(lambda mlp, inputs, output: mlp.dropout(output, inputs[1]))
    tuner.export_with(model, "model.layers.*.mlp", lambda tensors: tensors)


@pytest.mark.parametrize("layout", quick_of(LAYOUTS, LAYOUTS[1:2]))
def test_a_users_loss_and_parameters_match_a_plain_loop_on_every_layout(layout, tiny_model):
    expected = plain_training(tiny_model, STEPS, every_view, add_gains)
    options = {"objective": EveryView(), "change": add_and_declare_gains}
    assert_same_training(our_training(tiny_model, "", STEPS, options), expected)
    assert_same_training(on_shared_ranks(4, our_training, tiny_model, layout, STEPS, options)[0], expected)


@pytest.mark.slow
def test_dropout_and_new_embedding_rows_are_the_same_on_every_layout(tiny_model):
    options = {"change": add_dropout, "attention_dropout": 0.2, "vocab_size": 270}
    steps = make_steps(vocab_size=270)
    alone = our_training(tiny_model, "", steps, options)
    layouts = [*LAYOUTS, "data_parallel_shard_dim=2 context_parallel_dim=2"]
    for training in on_shared_ranks(4, our_trainings, [(tiny_model, layout, steps, options) for layout in layouts])[0]:
        assert_same_training(training, alone)
    assert alone.weights["model.embed_tokens.weight"].shape[0] == 270
    assert our_training(tiny_model, "seed=1", steps, options).steps[0].loss != alone.steps[0].loss


def test_dropout_drops_its_share_anew_in_each_step_and_not_in_validation(tmp_path):
    folder, seen = make_model(tmp_path), []

    def watch(model):
        add_dropout(model)
        model.model.layers[0].mlp.register_forward_hook(lambda mlp, inputs, output: seen.append(output == 0))

    rows = make_steps([2], longest=300)[0]
    our_training(folder, "", [rows, rows], {"change": watch})
    first, validation, second, _ = seen
    assert first.float().mean() == pytest.approx(0.2, abs=0.02)
    assert (first & second).float().mean() == pytest.approx(0.04, abs=0.01)
    assert not validation.any()


def _uninitialised(model):
    add_gains(model)


def _initialiser_does_nothing(model):
    add_and_declare_gains(model)
    tuner.initialize(model, "model.layers.*.mlp.gain", torch.ones_like)


def _no_fold(model):
    add_gains(model)
    tuner.initialize(model, "model.layers.*.mlp.gain", torch.nn.init.ones_)


def _fold_keeps_the_gain(model):
    _no_fold(model)
    tuner.export_with(model, "model.layers.*.mlp", lambda tensors: tensors)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_uninitialised, r"adds the parameter model.layers.0.mlp.gain, and leaves it uninitialised"),
        (_initialiser_does_nothing, r"leaves model.layers.0.mlp.gain uninitialised"),
        (_no_fold, r"model.layers.0.mlp has a forward hook.*export can't hold"),
        (_fold_keeps_the_gain, r"has the new parameter gain"),
        (lambda m: setattr(m.model.layers[1].mlp, "activation", "relu"), r"layers.1.mlp has another activation"),
        (lambda m: setattr(m.model, "norm", torch.nn.Identity()), r"model.norm is now a Identity"),
        (lambda m: m.model.layers.__delitem__(2), r"export can't hold"),
        (lambda m: m.model.layers[0].add_module("drop", torch.nn.Dropout(0.1)), r"tuner.Dropout"),
        (lambda m: m.requires_grad_(False), r"nothing to train"),
        (lambda m: tuner.initialize(m, "model.nrom.weight", torch.nn.init.ones_), r"Did you mean model.norm.weight"),
    ],
)
def test_a_change_that_would_be_lost_is_refused(change, message, tiny_model):
    with pytest.raises(tuner.UserError, match=message):
        with_engine(tiny_model, "", print, change=change)


@pytest.mark.parametrize(
    ("setting", "call"),
    [
        ("enable_activation_checkpointing=true", "apply_activation_checkpointing"),
        ("enable_activation_offloading=true", "apply_activation_checkpointing"),
        ("enable_fp8_training=true", "apply_transforms"),
        ("compile=true", "apply_compile"),
        ("tensor_parallel_dim=2", "apply_tensor_parallel"),
        ("context_parallel_dim=2", "apply_context_parallel"),
        ("data_parallel_shard_dim=2", "apply_fsdp"),
    ],
)
def test_a_setting_that_no_call_applied_is_refused(setting, call, tiny_model):
    with pytest.raises(tuner.UserError, match=f"never calls tuner.{call}"):
        if setting.endswith("2"):
            on_shared_ranks(2, our_training, tiny_model, setting, STEPS, {"skip": [call]})
        else:
            our_training(tiny_model, setting, STEPS, {"skip": [call]})
