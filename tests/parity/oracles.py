"""Each recipe's loss, written out for transformers' model and one conversation at a time."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import cross_entropy, kl_div, logsigmoid

from tests.models import zoo
from tests.objectives.helpers import BETA, KD_RATIO, sequences_of
from tests.support.parity import CLIP, EPS, LR, WEIGHT_DECAY, Step, Training
from tests.transforms import oracles as peft_oracles


class Loss(NamedTuple):
    rows: str  # "chats" or "pairs"
    settings: str  # those that imply the recipe
    of: Callable  # takes a step's rows, and `predict` bound to the model, to the model as it started and to the teacher


def next_token(rows, model, start, teacher):
    return cross_entropy(*model(*(row["messages"] for row in rows)))


def dpo(rows, model, start, teacher):
    def reward(turns):
        return BETA * (cross_entropy(*start(turns), reduction="sum") - cross_entropy(*model(turns), reduction="sum"))

    margins = [reward(row["prompt"] + row["chosen"]) - reward(row["prompt"] + row["rejected"]) for row in rows]
    return -logsigmoid(torch.stack(margins)).mean()


def distill(rows, model, start, teacher):
    (ours, targets), (theirs, _) = (each(*(row["messages"] for row in rows)) for each in (model, teacher))
    divergence = kl_div(ours.log_softmax(-1), theirs.softmax(-1), reduction="batchmean")
    return (1 - KD_RATIO) * cross_entropy(ours, targets) + KD_RATIO * divergence


LOSSES = {
    "next_token": Loss("chats", "", next_token),
    "dpo": Loss("pairs", f"dpo.beta={BETA}", dpo),
    "distill": Loss("chats", f"teacher.path={{teacher}} kd_ratio={KD_RATIO}", distill),
}


def predict(folder, model, *conversations):
    """The logits for the assistant's tokens, and those tokens."""
    logits, targets = [], []
    for turns in conversations:
        ids, trained = map(torch.tensor, sequences_of(folder, turns))
        ids, trained = ids[:-1], trained[:-1]  # a row ends with its last trained token
        logits.append(model(input_ids=ids[None]).logits[0, :-1][trained[1:]])
        targets.append(ids[trained])
    return torch.cat(logits), torch.cat(targets)


def make_adapter(folder, destination, **settings):
    """By peft, on the attention and the MLP of the text model, and far from zero."""
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    model = _load(folder, None)
    layers = {
        name: module
        for name, module in model.named_modules()
        if type(module) in (torch.nn.Linear, Conv1D) and module.weight.requires_grad and name != "lm_head"
    }
    turned = any(isinstance(module, Conv1D) for module in layers.values())
    torch.manual_seed(1)
    model = get_peft_model(model, LoraConfig(r=2, target_modules=list(layers), fan_in_fan_out=turned, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(destination, save_embedding_layers=False)
    return destination


def plain_steps(loss, steps, folder, adapter, teacher):
    """Each step's loss, norm and gradients, under the names that we give parameters."""
    model = _load(folder, adapter)
    frozen = [_load(folder, adapter), _load(teacher, None)]
    predictors = [partial(predict, folder, each) for each in (model, *(f.requires_grad_(False) for f in frozen))]
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), lr=LR, eps=EPS, weight_decay=WEIGHT_DECAY)
    training = Training()
    for rows in steps:
        optimizer.zero_grad()
        value = loss.of(rows, *predictors)
        value.backward()
        gradients = {name: parameter.grad.clone() for name, parameter in trained.items()}
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), CLIP)
        optimizer.step()
        training.steps.append(Step(value.item(), norm.item(), gradients))
    if adapter is None:
        return zoo.in_our_names(training, folder).steps
    for step in training.steps:
        step.gradients = {
            name.replace("text_model.", ""): gradient
            for name, gradient in peft_oracles.in_our_names(step.gradients).items()
        }
    return training.steps


def _load(folder, adapter):
    model = zoo.load(folder)
    zoo.text_only(model)
    if adapter:
        peft_oracles.with_adapter(model, adapter, is_trainable=True)
    return model
