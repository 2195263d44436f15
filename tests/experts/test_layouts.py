"""Experts on several ranks: training, resuming and generating are those of one process."""

from functools import cache

import pytest
import torch

import tuner
from tests.evaluation.answering import their_answers, their_tokens
from tests.models import zoo
from tests.run.harness import Job, weights
from tests.support.layouts import settings_of
from tests.support.live_generation import ENDS, REQUESTS, assert_same_completions, train
from tests.support.parity import (
    assert_same_tensors,
    assert_same_training,
    config_for,
    make_steps,
    micro_batches,
    on_layout,
    our_training,
    our_training_on,
    plain_training,
    with_engine,
)
from tests.support.prefixes import branching_steps
from tests.support.tiers import slow
from tests.transforms.oracles import make_adapter, with_adapter
from tuner.assembly.build import check_tp_plan
from tuner.checkpoint.gather import gather_tensors
from tuner.config.layout import check_layout
from tuner.errors import UserError
from tuner.models.families import architecture_of

STEPS = make_steps(sizes=(5, 1))
CASES = [
    ("cp2 fsdp2 ep2", "qwen3-moe"),  # 11 experts, each of them sharded over two ranks
    ("fsdp4 ep4 ac", "three-experts"),
    *slow(("pp2 fsdp2 ep2", "mixtral"), ("ddp2 fsdp2 ep2 zero2", "granitemoe")),
    *slow(("tp2 cp2 ep4", "qwen3-moe"), ("tp2 fsdp2 ep2", "three-experts"), ("fsdp3 ep3 offload", "qwen3-moe")),
    *slow(("pp2 cp2 ep2 interleaved ac", "qwen3-moe"), ("cp2 fsdp2 ep4", "mixtral"), ("cp2 fsdp2 ep2", "granitemoe")),
    *slow(("fsdp4", "three-experts"), ("tp4", "three-experts"), ("tp2 sp fsdp2 ep4 ac", "granitemoe")),
]


@pytest.fixture(scope="module")
def oracle(folder):
    return cache(lambda name: plain_training(folder(name), STEPS))


@pytest.mark.parametrize(("layout", "family"), CASES)
def test_gradients_norm_and_clipping(layout, family, folder, oracle):
    assert_same_training(our_training_on(layout, folder(family), STEPS), oracle(family))


def test_rows_that_share_a_prefix(folder):
    steps = branching_steps()[:1]
    assert_same_training(
        our_training(folder("qwen3-moe"), "", steps, size=7), plain_training(folder("qwen3-moe"), steps)
    )


def held_experts(folder, settings):
    def sizes(engine):
        return {shard.spec.name: shard.sizes for shard in engine.stages.shards}["model.layers.0.mlp.experts.down_proj"]

    return with_engine(folder, settings, sizes)


@pytest.mark.parametrize(("layout", "held"), [("fsdp4 ep4", (3, 48, 16)), ("fsdp4", (11, 12, 16))])
def test_a_rank_holds_its_share(layout, held, folder):
    assert on_layout(layout, held_experts, folder("qwen3-moe"), settings_of(layout)) == held


def weights_after(folder, settings):
    def steps(engine):
        for number, rows in enumerate(STEPS, 1):
            engine.begin_step(number, len(STEPS))
            engine.forward_backward(micro_batches(rows, engine.mesh, size=5))
            engine.update_weights()
        return dict(gather_tensors(engine.stages))

    return with_engine(folder, settings, steps)


def test_updating_in_the_backward_pass(folder):
    layout, model = "fsdp4 ep2", folder("granitemoe")
    ours = on_layout(layout, weights_after, model, f"{settings_of(layout)} clip_grad_norm=null optimizer_in_bwd=true")
    assert_same_tensors(ours, weights_after(model, "clip_grad_norm=null"), 1e-4, "weight")


@pytest.mark.parametrize("dtype", ["mixed", *slow("bf16")])
def test_lower_precision(dtype, folder, oracle):
    ours = our_training_on("tp2 fsdp2 ep4", folder("mixtral"), STEPS, f"dtype={dtype}")
    for step, wanted in zip(ours.steps, oracle("mixtral").steps, strict=True):
        assert step.loss == pytest.approx(wanted.loss, rel=1e-2)
        assert step.grad_norm == pytest.approx(wanted.grad_norm, rel=0.1)


def updated_with_given_gradients(folder, settings):
    """Every layout gets the same gradients to the bit, so any difference is the optimizer's."""

    def steps(engine):
        for step in range(2):
            for shard in engine.stages.shards:
                whole = torch.randn(shard.spec.shape, generator=torch.Generator().manual_seed(step))
                shard.parameter.grad = torch.zeros_like(shard.parameter)
                shard.view(shard.parameter.grad).copy_(whole[shard.chunk])
            engine.optimizer.step()
        state = {shard.spec.name: engine.optimizer.state[shard.parameter] for shard in engine.stages.shards}
        assert "exp_avg_codes" in state["model.layers.0.mlp.experts.gate_up_proj"]
        return dict(gather_tensors(engine.stages))

    return with_engine(folder, settings, steps)


@pytest.mark.parametrize("layout", ["fsdp4", *slow("tp2 fsdp2 ep4")])  # within each expert, and only between experts
def test_low_bit_adamw_rounds_alike_on_every_layout(layout, folder):
    settings, model = "dtype=bf16 optimizer._component_=torchao.optim.AdamW8bit", folder("qwen3-moe")
    ours = on_layout(layout, updated_with_given_gradients, model, f"{settings_of(layout)} {settings}")
    torch.testing.assert_close(ours, updated_with_given_gradients(model, settings), rtol=0, atol=0)


@pytest.mark.slow
def test_low_bit_state_resumes_on_another_layout(folder, chats, tmp_path):
    job = Job(folder("granitemoe"), chats, tmp_path / "one")
    job = job.plus("max_steps=3", "optimizer._component_=torchao.optim.AdamW8bit")
    job.train()
    moved = job.at(tmp_path / "moved")
    moved.stop_after(1, *settings_of("fsdp4 ep2").split(), ranks=4)
    moved.train()
    assert moved.column("loss") == pytest.approx(job.column("loss"), rel=1e-4)


@pytest.mark.slow
def test_compiled(folder, oracle):
    assert_same_training(our_training(folder("mixtral"), "compile=true", STEPS), oracle("mixtral"))


def test_a_checkpoint_resumes_on_another_layout_with_the_counts_of_its_last_step(folder, chats, tmp_path):
    job = Job(folder("granitemoe"), chats, tmp_path / "one").plus("max_steps=3", "moe.aux_loss_coef=0.5")
    job.train()
    moved = job.at(tmp_path / "moved")
    moved.stop_after(1, *settings_of("fsdp4 ep2").split(), ranks=4)
    moved.train(*settings_of("tp2 cp2 ep4").split(), ranks=4)
    for metric in ("loss", "aux_loss", "max_expert_load"):
        assert moved.column(metric) == pytest.approx(job.column(metric), rel=1e-5)
    assert_same_tensors(weights(moved.out / "final"), weights(job.out / "final"), 1e-3, "exported weight")


@pytest.mark.parametrize("family", ["qwen3-moe", *slow("granite", "granitemoe", "mixtral")])
def test_greedy_answers_are_transformers(family, folder):
    model = zoo.load(folder(family))
    (greedy, *_), _ = train(folder(family), "")
    assert [each.text_tokens for each in greedy] == [
        their_tokens(model, r.prompt, r.max_new_tokens, ENDS) for r in REQUESTS
    ]


@pytest.mark.parametrize("family", ["granitemoe", "gemma4-moe", "deepseek-v3"])
@pytest.mark.parametrize("layout", slow("tp2 sp fsdp2 ep4", "pp2 fsdp2 ep2", "cp2 fsdp2 ep2"))
def test_ranks_that_have_finished_generating_serve_the_others(layout, family, folder):
    completions, _ = on_layout(layout, train, folder(family), settings_of(layout))
    assert_same_completions(completions, train(folder(family), "")[0], layout)


def answers_of(model, adapter, conversations):
    settings = f"model.path={model} lora.adapter={adapter} expert_parallel_dim=4 max_new_tokens=5 prompt=unused"
    with tuner.open_generator(tuner.find_generator(tuner.load_config(None, *settings.split()))) as generator:
        return [answer.text.strip() for answer in generator.answer([tuner.Prompt(each) for each in conversations])]


def test_a_model_that_is_loaded_to_answer_shares_out_its_experts_and_their_adapters(folder, tmp_path):
    model, conversations = folder("mixtral"), [[{"role": "user", "content": text}] for text in ("Why?", "How many?")]
    adapter = make_adapter(model, tmp_path)
    expected = their_answers(model, conversations, 5, with_adapter(zoo.load(model), adapter))
    assert on_layout("fsdp4", answers_of, model, adapter, conversations) == expected


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("mixtral", "expert_parallel_dim=3", r"(?s)does not divide FSDP 4 x CP 1 x TP 1.*Set it to 1, 2 or 4"),
        ("mixtral", settings_of("ddp2 ep4"), "does not divide FSDP 2"),
        ("granite", "expert_parallel_dim=2", "has no routed experts"),
        ("granite", "moe.freeze_router=true", "Remove moe.freeze_router"),
        ("mixtral", "moe.bias_update_rate=0.001", "no selection bias"),
        ("mixtral", settings_of("tp2 ep2") + " tensor_parallel_plan.lm_head=vocab", "leaves the experts whole"),
    ],
)
def test_settings_that_would_have_no_effect_are_refused(family, settings, message):
    model_type, sizes = zoo.NATIVE[family]
    cfg = config_for("m", settings)
    with pytest.raises(UserError, match=message):
        check_tp_plan(cfg, architecture_of(sizes | {"model_type": model_type}, "m"), check_layout(cfg, 4))
