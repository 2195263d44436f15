"""A few steps through our engine and through a plain transformers loop, on the same rows, and their comparison."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from unittest.mock import patch

import numpy as np
import torch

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


def plain_training(folder, steps, loss_of=cross_entropy, change=None, device="cpu"):
    """The oracle: transformers, one document at a time."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    has_causal_class = type(AutoConfig.from_pretrained(folder)) in MODEL_FOR_CAUSAL_LM_MAPPING
    auto = AutoModelForCausalLM if has_causal_class else AutoModelForImageTextToText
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
            total = total + loss_of(model(tokens[None]).logits[0, :-1][mask], tokens[1:][mask])
            count += int(mask.sum())
        return total / count

    result = Training()
    for rows in steps:
        optimizer.zero_grad()
        loss = mean_loss(rows)
        loss.backward()
        gradients = {name: p.grad.cpu().clone() for name, p in trained.items()}
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), CLIP)
        optimizer.step()
        result.steps.append(Step(loss.item(), norm.item(), gradients))
    result.weights = {name: p.detach().cpu() for name, p in model.named_parameters()}
    result.val_loss = mean_loss(steps[0]).item()
    return result


def config_for(folder, settings=""):
    from tuner.config import load_config

    base = (
        f"model.path={folder} dataset.path=unused.jsonl output_dir=unused device=cpu lr_scheduler.name=constant "
        f"optimizer.lr={LR} optimizer.eps={EPS} optimizer.weight_decay={WEIGHT_DECAY} clip_grad_norm={CLIP}"
    )
    return load_config(None, [*base.split(), *settings.split()])


def with_engine(folder, settings, use, objective=None, change=None, skip=(), **model_arguments):
    """Assemble the model as the recipe does, less the calls in `skip`, and hand the engine to `use`."""
    from tuner.assembly import build, parallelize
    from tuner.assembly.model_transforms import apply_transforms
    from tuner.config.layout import check_layout
    from tuner.core.ranks import world_size
    from tuner.models.hub import find_model
    from tuner.objectives.next_token import NextTokenLoss
    from tuner.optim.optimizer import build_optimizer
    from tuner.parallel.process_groups import open_mesh
    from tuner.training.engine import Engine

    cfg = config_for(folder, settings)
    layout, source = check_layout(cfg, world_size()), find_model(cfg.model)
    plan = build.check_tp_plan(cfg, source.architecture, layout)
    with open_mesh(layout, cfg) as mesh:
        model = build.build_meta_model(source, **model_arguments)
        if change:
            change(model)
        if "apply_transforms" not in skip:
            apply_transforms(model, cfg)
        with ExitStack() as skipped:
            for call in set(skip) - {"apply_transforms"}:
                skipped.enter_context(patch.object(parallelize, call))
            stages = parallelize.parallelize(model, mesh, cfg, plan, "training")
        build.load_weights(stages, source, mesh, seed=cfg.seed)
        return use(Engine(stages, objective or NextTokenLoss(), build_optimizer(stages, cfg), mesh, cfg))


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
        result.weights = dict(gather_tensors(engine.stages))
        _check_shards(engine.stages)
        return result

    return with_engine(folder, settings, train, **options or {})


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


def assert_same_tensors(ours, expected, tolerance, what):
    assert ours.keys() == expected.keys()
    for name, wanted in expected.items():
        assert ours[name].shape == wanted.shape, f"{what}: shape of {name}"
        error = (ours[name].float() - wanted.float()).abs().max() / wanted.abs().max().clamp_min(1e-30)
        assert error <= tolerance, f"{what}: {name} is off by {error:.1e} of its largest value"
