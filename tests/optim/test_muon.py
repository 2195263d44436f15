"""Muon: torch's own on each of the checkpoint's matrices, and one process's update on every layout."""

import zlib
from functools import cache

import pytest
import torch

from tests.models import zoo
from tests.run.harness import Job, assert_same_weights, weights
from tests.support.layouts import ranks_of, settings_of
from tests.support.parity import (
    EPS,
    LR,
    WEIGHT_DECAY,
    assert_same_tensors,
    assert_same_training,
    config_for,
    make_steps,
    on_layout,
    our_training_on,
    with_engine,
)
from tests.support.tiers import slow
from tuner.checkpoint.gather import gather_tensors
from tuner.config import load_config, loader
from tuner.errors import UserError
from tuner.launch.worker import run_recipe
from tuner.optim import muon
from tuner.optim.newton_schulz import NewtonSchulz

MUON = "optimizer._component_=torch.optim.Muon"
STEPS = 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return zoo.folders_of(zoo.NATIVE | zoo.FALLBACK, tmp_path_factory)


def gradient(name, shape, step):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(f"{name} {step}".encode())))


def updated(folder, settings, values_at_once=None):
    """On every rank: steps on made-up gradients. Rank 0 gets the weights before, each step's gradients and the weights
    after, as the checkpoint stores them; and how many matrices each rank orthogonalised."""
    from tuner.core.ranks import from_all_ranks

    def use(engine):
        stages, worked_on = engine.stages, []
        trained = [shard for shard in stages.shards if shard.parameter.requires_grad]

        def stored(of):
            tensors = gather_tensors(stages, lambda p: of(p) if p.requires_grad else None)
            return {name: each.clone() for name, each in stages.state_dict_adapter.to_stored(tensors)}

        def counted(wholes, kind, orthogonalised=muon._orthogonalised):
            worked_on.append(len(wholes[0]) * kind.pieces)
            return orthogonalised(wholes, kind)

        before, gradients = stored(lambda p: p), []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(muon, "_orthogonalised", counted)
            if values_at_once:
                patch.setitem(muon._VALUES_AT_ONCE, "cpu", values_at_once)
            for step in range(STEPS):
                for shard in trained:
                    shard.parameter.grad = torch.zeros_like(shard.parameter)
                    shard.view(shard.parameter.grad).copy_(
                        gradient(shard.spec.name, shard.spec.shape, step)[shard.chunk]
                    )
                gradients.append(stored(lambda p: p.grad))
                engine.optimizer.step()
        return before, gradients, stored(lambda p: p), from_all_ranks(sum(worked_on) // STEPS)

    return with_engine(folder, f"{MUON} {settings}", use)


def by_torch(before, gradients, adamw_lr=LR, **options):
    """Returns the weights, and how many matrices there are. Each expert of a stack is a parameter of its own."""
    after, matrices, others = {name: each.clone() for name, each in before.items()}, [], []
    for name, tensor in after.items():
        in_block = ".layers." in name or ".h." in name
        if in_block and tensor.ndim > 1 and "bias" not in name and "conv" not in name:
            matrices += [(name, index) for index in (range(len(tensor)) if tensor.ndim == 3 else [...])]
        else:
            others.append((name, ...))
    parameters = {(name, index): after[name][index] for name, index in matrices + others}
    common = {"weight_decay": WEIGHT_DECAY, "eps": EPS}
    options = {"adjust_lr_fn": "match_rms_adamw"} | options
    optimizers = [
        torch.optim.Muon([parameters[key] for key in matrices], lr=LR, **common, **options),
        torch.optim.AdamW([{"params": [parameters[key] for key in others]}], lr=adamw_lr, **common),
    ]
    for step in gradients:
        for (name, index), parameter in parameters.items():
            parameter.grad = step[name][index].clone()
        for optimizer in optimizers:
            optimizer.step()
    return after, len(matrices)


def changes(before, after):
    return {name: after[name].float() - before[name].float() for name in before}


@pytest.mark.parametrize(
    ("family", "layout", "settings"),
    [
        ("phi3", "tp2 fsdp2", ""),  # its files fuse q, k and v, and the gate with the up projection
        ("mixtral", "ddp2 fsdp2 ep2", ""),  # its files keep each expert's gate and up projection apart
        ("gpt-oss", "one", ""),  # its files hold transposed stacks
        ("qwen3-moe", "one", "lora.rank=2 lora.tokens=[]"),
        *slow(
            ("mistral", "fsdp3", "lora.rank=4 lora.use_dora=true lora.tokens=[]"),
            ("mistral", "tp2 sp cp2 offload", ""),
            ("qwen3", "pp2 ddp2 interleaved", ""),
            ("phi3", "ddp3", ""),
            ("granitemoe", "tp2 fsdp2 ep4", ""),
            ("granitemoe", "fsdp4", ""),
            ("gpt-oss", "pp2 fsdp2 ep2", ""),
            ("deepseek-v3", "tp2 cp2 ep2", ""),
            ("qwen3-moe", "tp2 fsdp2 ep4", "lora.rank=2 lora.tokens=[]"),
            ("qwen3.5-moe", "tp2 fsdp2", ""),
            ("gemma4-moe", "fsdp2", ""),
            ("olmoe", "fsdp2", ""),
        ),
    ],
)
def test_given_the_same_gradients_it_is_torchs_muon_and_each_matrix_is_one_ranks_work(family, layout, settings, folder):
    settings = f"{settings_of(layout)} {settings} optimizer.ns_dtype=bf16"
    before, gradients, after, shares = on_layout(layout, updated, folder(family), settings, 3000)
    expected, matrices = by_torch(before, gradients)
    assert_same_tensors(changes(before, after), changes(before, expected), 1e-4, "update")
    assert sum(shares) == matrices
    assert len(shares) == 1 or max(shares) < matrices * 0.7


def test_torchs_other_arguments_keep_their_meaning(folder):
    options = {"momentum": 0.6, "nesterov": False, "ns_steps": 3, "adjust_lr_fn": "original", "adamw_lr": 1e-3}
    settings = " ".join(f"optimizer.{key}={value}" for key, value in options.items())
    before, gradients, after, _ = updated(folder("phi3"), f"{settings} optimizer.ns_dtype=bf16")
    expected, _ = by_torch(before, gradients, **options)
    assert_same_tensors(changes(before, after), changes(before, expected), 1e-4, "update")


def test_a_stack_at_once_as_on_a_gpu_is_each_matrix_alone_and_nearly_orthogonal():
    newton_schulz = NewtonSchulz((3.4445, -4.775, 2.0315), 5, 1e-7)
    stack = gradient("stack", (3, 40, 8), 0) * torch.tensor([1.0, 1e3, 0.0])[:, None, None]
    result = newton_schulz(stack)
    torch.testing.assert_close(result, torch.stack([newton_schulz(matrix) for matrix in stack]))
    assert (torch.linalg.svdvals(result[:2]) - 1).abs().max() < 0.35 and not result[2].any()


@pytest.fixture(scope="module")
def on_one_process(folder):
    return cache(lambda family, settings: our_training_on("one", folder(family), make_steps(), f"{MUON} {settings}"))


@pytest.mark.parametrize(
    ("family", "layout", "settings"),
    [
        ("granitemoe", "tp2 fsdp2 ep4", ""),
        *slow(
            ("mistral", "tp2 fsdp2", ""),
            ("qwen3", "pp2 cp2 ac", ""),
            ("mistral", "ddp2 fsdp2", ""),
            ("mixtral", "fsdp4 ep2", ""),
            ("phi3", "tp2 fsdp2", "lora.rank=4"),
        ),
    ],
)
def test_an_fp32_training_is_one_processs(family, layout, settings, folder, on_one_process):
    ours = our_training_on(layout, folder(family), make_steps(), f"{MUON} {settings}")
    assert_same_training(ours, on_one_process(family, settings))


@pytest.mark.parametrize("layout", ["fsdp2", *slow("tp2 fsdp2 ep2", "fsdp3", "ddp2 pp2")])
def test_bf16_weights_keep_updates_below_their_precision_and_round_alike_on_any_layout(layout, folder):
    settings = "dtype=bf16 optimizer.lr=1e-4"
    before, _, alone, _ = updated(folder("mixtral"), settings)
    _, _, shared, _ = on_layout(layout, updated, folder("mixtral"), f"{settings} {settings_of(layout)}", 3000)
    torch.testing.assert_close(shared, alone, rtol=0, atol=0)
    start, _, exact, _ = updated(folder("mixtral"), "optimizer.lr=1e-4")
    ours, wanted = (
        torch.cat([each.flatten() for name, each in changes(*ends).items() if "experts" in name])
        for ends in [(before, alone), (start, exact)]
    )
    assert (ours @ wanted / (wanted @ wanted)).item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("first", "then"), [("tp2", "one"), *slow(("one", "ddp2 fsdp2"), ("fsdp2", "pp2 tp2"))])
def test_a_run_resumes_on_another_layout(first, then, tiny_model, chats, tmp_path):
    job = Job(tiny_model, chats, tmp_path / "run").plus(MUON, "max_steps=3", f"optimizer.eps={EPS}")
    job.stop_after(2, *settings_of(first).split(), ranks=ranks_of(first))
    assert "afresh" not in job.train(*settings_of(then).split(), ranks=ranks_of(then)).log
    unbroken = job.at(tmp_path / "unbroken")
    assert "parameters of the blocks' matrices, and AdamW the other" in unbroken.train().log
    assert_same_tensors(weights(job.out / "final"), weights(unbroken.out / "final"), 1e-5, "weight")


def test_a_run_that_began_with_torchs_own_class_goes_on_with_it(tiny_model, chats, tmp_path, monkeypatch):
    job = Job(tiny_model, chats, tmp_path / "run").plus(MUON, "max_steps=2", "lora.rank=2")
    with monkeypatch.context() as first_release:
        first_release.setattr(loader, "settle_muon", lambda cfg: cfg)
        job.stop_after(1)
        job.at(tmp_path / "unbroken").train()
    job.train()
    assert_same_weights(job.out / "final", tmp_path / "unbroken" / "final")


def test_a_config_records_the_defaults_that_differ_from_torchs():
    cfg = load_config(None, ["model.path=m", MUON, "optimizer.betas=[0.9,0.95]"])
    assert cfg.optimizer.arguments == {"adjust_lr_fn": "match_rms_adamw", "ns_dtype": "auto", "betas": [0.9, 0.95]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("optimizer_in_bwd=true clip_grad_norm=null", "Set optimizer_in_bwd=false"),
        ("optimizer.amsgrad=true", "not an argument of Muon"),
        ("optimizer.ns_dtype=fp16", "must be auto, fp32 or bf16"),
        ("optimizer.ns_steps=0", "a whole number from 1"),
        ("optimizer.ns_coefficients=[1,2]", "three numbers"),
        ("optimizer.momentum=1", "below 1"),
        ("optimizer.adamw_lr=fast", "a number from 0"),
    ],
)
def test_bad_settings_are_refused_before_the_model_is_looked_for(settings, message):
    with pytest.raises(UserError, match=message):
        run_recipe(None, config_for("./nowhere", f"{MUON} {settings}"))
