"""A few steps through our engine and through a plain transformers loop, on the same rows, and their comparison."""

from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.command import ROOT
from tests.support.layouts import ranks_of, settings_of
from tests.support.ranks import on_shared_ranks

LR = 3e-3
# With AdamW's usual 1e-8, a gradient that is rounding noise moves its weight by the whole learning rate.
EPS = 1e-3
WEIGHT_DECAY = 0.1
CLIP = 0.5


@dataclass
class Step:
    loss: float
    grad_norm: float
    gradients: dict


@dataclass
class Training:
    steps: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)
    val_loss: float = 0.0


def make_steps(sizes=(5, 1, 7), vocab_size=259, seed=0, longest=23):
    """Rows for each step. The step of one row leaves ranks with none; some rows are packs, and one trains nothing."""
    from tuner.core.batch import Row, TokenSequence

    rng, steps, count = np.random.default_rng(seed), [], 0
    for size in sizes:
        steps.append([])
        for index in range(size):
            sequences = []
            for _ in range(3 if index == 1 else 1):
                length = int(rng.integers(2, longest + 1))
                trained = rng.random(length) < 0.6
                trained[-1] = True
                sequences.append(TokenSequence(count, rng.integers(0, vocab_size, length), trained & (index != 4)))
                count += 1
            steps[-1].append(Row(count, sequences))
    return steps


def cross_entropy(logits, targets):
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")


def plain_training(folder, steps, loss_of=cross_entropy, change=None, device="cpu", image_inputs=None):
    """The oracle: transformers, one document at a time. `image_inputs` gives a sequence's further arguments."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    has_causal_class = type(AutoConfig.from_pretrained(folder)) in MODEL_FOR_CAUSAL_LM_MAPPING
    auto = AutoModelForCausalLM if has_causal_class and not image_inputs else AutoModelForImageTextToText
    model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").train()
    if change:
        change(model)
    model.to(device)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), lr=LR, eps=EPS, weight_decay=WEIGHT_DECAY)

    def mean_loss(rows):
        total, count = 0, 0
        for sequence in (sequence for row in rows for sequence in row.sequences):
            tokens, mask = torch.tensor(sequence.tokens, device=device), torch.tensor(sequence.loss_mask[1:])
            logits = model(tokens[None], **image_inputs(sequence) if image_inputs else {}).logits
            total = total + loss_of(logits[0, :-1][mask], tokens[1:][mask])
            count += int(mask.sum())
        return total / count

    result = Training()
    for rows in steps:
        optimizer.zero_grad()
        loss = mean_loss(rows)
        loss.backward()
        for parameter in trained.values() if image_inputs else ():  # a step without a picture still decays the tower
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        gradients = {name: p.grad.cpu().clone() for name, p in trained.items()}
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), CLIP)
        optimizer.step()
        result.steps.append(Step(loss.item(), norm.item(), gradients))
    result.weights = {name: p.detach().cpu() for name, p in weights_of(model).items()}
    result.val_loss = mean_loss(steps[0]).item()
    return result


def weights_of(model):
    """The parameters of a model of transformers', and the routers' selection biases."""
    biases = {name: buffer for name, buffer in model.named_buffers() if name.endswith("e_score_correction_bias")}
    return dict(model.named_parameters()) | biases


def config_for(folder, settings=""):
    from tuner.config import load_config

    base = (
        f"model.path={folder} dataset.path=unused.jsonl output_dir=unused device=cpu lr_scheduler.name=constant "
        f"optimizer.lr={LR} optimizer.eps={EPS} optimizer.weight_decay={WEIGHT_DECAY} clip_grad_norm={CLIP}"
    )
    return load_config(None, [*base.split(), *settings.split()])


class _Used(Exception):
    """Ends the recipe where its loop would begin."""


@cache
def _recipe():
    path = ROOT / "recipes" / "full_finetune_distributed.py"
    return compile(path.read_text(), path, "exec")


def with_engine(folder, settings, use, objective=None, change=None, skip=(), **model_arguments):
    """Let the bundled recipe assemble its engine, less the calls in `skip`, and return what `use` makes of it.

    The recipe reads no rows and writes no folder, so that `use` can give the engine rows that no file would.
    """
    import tuner

    results = []

    def build_meta_model(source, **arguments):
        model = tuner.build_meta_model(source, **arguments | model_arguments)
        if change:
            change(model)
        return model

    def run(cfg, engine, sampler, output):
        results.append(use(engine))
        raise _Used

    calls = {name: getattr(tuner, name) for name in tuner.__all__} | {
        "prepare_data": lambda *_: SimpleNamespace(vocab_size=0, trained_share=1.0),
        "claim_output": lambda *_: nullcontext(),
        "open_mesh": partial(_open_mesh_until_used, tuner.open_mesh),
        "build_meta_model": build_meta_model,
        "apply_transforms": lambda model, cfg, data: tuner.apply_transforms(model, cfg),
        "NextTokenLoss": lambda: objective or tuner.NextTokenLoss(),
        "Sampler": lambda *_, **__: None,
        "Run": run,
    }
    recipe = {}
    exec(_recipe(), recipe)
    recipe["tuner"] = SimpleNamespace(**calls | dict.fromkeys(skip, lambda *_: None))
    recipe["main"](config_for(folder, settings))
    return results[0]


@contextmanager
def _open_mesh_until_used(open_mesh, *arguments):
    """The mesh closes as it does after a whole run, and not as after an error."""
    with open_mesh(*arguments) as mesh, suppress(_Used):
        yield mesh


def micro_batches(rows, mesh, size=2):
    from tuner.core.batch import Batch
    from tuner.core.prefixes import Sharing

    own = rows[mesh.dp_rank :: mesh.dp_size]
    return [Batch.from_rows(own[i : i + size], Sharing()) for i in range(0, len(own), size)]


def our_training(folder, settings, steps, options=None, size=2):
    """Call on every rank; rank 0's result has the tensors. Also checks that replicas agree and padding stays zero."""
    from tuner.checkpoint.gather import gather_tensors

    def train(engine):
        result = Training()
        for number, rows in enumerate(steps, 1):
            engine.begin_step(number, len(steps))
            loss = engine.forward_backward(micro_batches(rows, engine.mesh, size))
            gradients = dict(gather_tensors(engine.stages, lambda parameter: parameter.grad))
            result.steps.append(Step(loss, engine.update_weights(), gradients))
            if number in (1, len(steps)):  # the first only to show that it disturbs no later step
                result.val_loss = engine.evaluate([micro_batches(steps[0], engine.mesh)])
        # No step changes Gemma 4's layer_scalar.
        result.weights = {name: t for name, t in gather_tensors(engine.stages) if not name.endswith("layer_scalar")}
        _check_shards(engine.stages)
        return result

    return with_engine(folder, settings, train, **options or {})


def our_training_on(layout, folder, steps, settings="", options=None):
    """Rank 0's result, on as many shared ranks as the layout takes."""
    return on_layout(layout, our_training, folder, f"{settings_of(layout)} {settings}", steps, options)


def on_layout(layout, function, *args):
    """Rank 0's result. A layout of one process runs in this one."""
    ranks = ranks_of(layout)
    return function(*args) if ranks == 1 else on_shared_ranks(ranks, function, *args)[0]


def our_trainings(jobs):
    """Several jobs in one group of processes."""
    return [our_training(*job) for job in jobs]


def _check_shards(stages):
    from tuner.core.params import local
    from tuner.core.ranks import from_all_ranks

    held = {}
    for shard in stages.shards:
        values = shard.view(shard.parameter)
        assert values.count_nonzero() == local(shard.parameter).count_nonzero(), f"{shard.spec.name}: padding moved"
        held[shard.spec.name, shard.offsets, shard.sizes] = hash(tuple(values.flatten().tolist()[:100_000]))
    for other in from_all_ranks(held):
        assert all(held.get(chunk, digest) == digest for chunk, digest in other.items()), "replicas differ"


def assert_same_training(ours, expected, scalars=1e-5, tensors=1e-4):
    for number, (step, wanted) in enumerate(zip(ours.steps, expected.steps, strict=True), 1):
        assert abs(step.loss - wanted.loss) <= scalars * abs(wanted.loss), f"loss of step {number}"
        assert abs(step.grad_norm - wanted.grad_norm) <= scalars * wanted.grad_norm, f"norm of step {number}"
        assert_same_tensors(step.gradients, wanted.gradients, tensors, f"gradient in step {number}")
    assert_same_tensors(ours.weights, expected.weights, tensors, "final weight")
    assert abs(ours.val_loss - expected.val_loss) <= scalars * abs(expected.val_loss), "validation loss"


def assert_close(ours, expected, similarity=0.995):
    """For a training at lower precision."""
    for step, wanted in zip(ours.steps, expected.steps, strict=True):
        assert step.loss == pytest.approx(wanted.loss, rel=0.01)
        assert step.grad_norm == pytest.approx(wanted.grad_norm, rel=0.05)
    for name, gradient in expected.steps[0].gradients.items():
        ours_flat = ours.steps[0].gradients[name].float().flatten()
        assert torch.cosine_similarity(ours_flat, gradient.flatten(), dim=0) > similarity, name
    gain = expected.steps[0].loss - expected.val_loss
    assert ours.val_loss == pytest.approx(expected.val_loss, abs=0.15 * abs(gain))


def assert_same_tensors(ours, expected, tolerance, what):
    assert ours.keys() == expected.keys()
    for name, wanted in expected.items():
        assert ours[name].shape == wanted.shape, f"{what}: shape of {name}"
        error = (ours[name].float() - wanted.float()).abs().max() / wanted.abs().max().clamp_min(1e-30)
        assert error <= tolerance, f"{what}: {name} is off by {error:.1e} of its largest value"
