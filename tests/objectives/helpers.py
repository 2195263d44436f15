"""The real recipes on tiny models, with their gradients noted, and the plain loops that they must match."""

import json
import random
import shutil
from functools import partial

import torch

from tests.data.helpers import assistant, user, write_rows
from tests.run.harness import Job
from tests.support.parity import CLIP, EPS, LR, WEIGHT_DECAY, Step, assert_same_tensors

BETA = 0.3
KD_RATIO = 0.7
SETTINGS = (
    *("device=cpu", "global_batch_size=4", "batch_size=2", "shuffle=false", "lr_scheduler.name=constant"),
    *(f"optimizer.lr={LR}", f"optimizer.eps={EPS}", f"optimizer.weight_decay={WEIGHT_DECAY}", f"clip_grad_norm={CLIP}"),
)
ROWS = 9  # two whole steps, then one that leaves ranks without a row
_TRL_METRICS = {
    "reward_accuracy": "rewards/accuracies",
    "reward_margin": "rewards/margins",
    "chosen_reward": "rewards/chosen",
    "rejected_reward": "rewards/rejected",
}


def make_pairs(path, rows=ROWS, seed=0):
    """Of varying length; every third has an earlier exchange."""
    rng = random.Random(seed)

    def text():
        return " ".join(str(rng.randrange(1000)) for _ in range(rng.randint(1, 4)))

    exchanges = [[user(text()), assistant(text()), user(text())] for _ in range(rows)]
    prompts = [turns if index % 3 == 0 else turns[-1:] for index, turns in enumerate(exchanges)]
    return write_rows(
        path, [{"prompt": prompt, "chosen": [assistant(text())], "rejected": [assistant(text())]} for prompt in prompts]
    )


def job_of(model, data, out, *settings):
    return Job(model, data, out, (*SETTINGS, *settings))


def observed(job):
    """Run it in this process, on each rank. Rank 0 gets each step's gradients."""
    from tuner.config import load_config
    from tuner.launch.worker import run_recipe
    from tuner.rehearsal.verify.observer import observe

    return observe(partial(run_recipe, None), load_config(None, job.overrides()))


def sequences_of(model, turns):
    """ChatML spelt out by hand: the ids, and which of them belong to an assistant's turn and its end."""
    from tokenizers import Tokenizer

    tokenizer, ids, trained = Tokenizer.from_file(str(model / "tokenizer.json")), [], []
    for turn in turns:
        for index, piece in enumerate([f"<|im_start|>{turn['role']}\n", f"{turn['content']}<|im_end|>", "\n"]):
            ids += (tokens := tokenizer.encode(piece).ids)
            trained += [index == 1 and turn["role"] == "assistant"] * len(tokens)
    return ids, trained


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def load(folder, adapter=None):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    if adapter is None:
        return model
    from peft import PeftModel

    return PeftModel.from_pretrained(model, adapter, is_trainable=True)


def make_adapter(model, folder, seed=0):
    """By peft, and far from zero."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    settings = LoraConfig(r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(load(model), settings).save_pretrained(folder)
    return folder


def copy_model(model, folder, **config):
    shutil.copytree(model, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def plain_loop(model, rows, val_rows, score):
    """`score(rows)` gives the loss and the named metrics. Returns the steps, their metrics, and the validation's."""
    trained = {_our_name(name): p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), lr=LR, eps=EPS, weight_decay=WEIGHT_DECAY)
    steps, lines = [], []
    for start in range(0, len(rows), 4):
        optimizer.zero_grad()
        loss, named = score(rows[start : start + 4])
        loss.backward()
        gradients = {name: p.grad.clone() for name, p in trained.items()}
        steps.append(Step(loss.item(), torch.nn.utils.clip_grad_norm_(trained.values(), CLIP).item(), gradients))
        lines.append(named)
        optimizer.step()
    loss, named = score(val_rows)
    lines[-1] |= {f"val_{name}": value for name, value in {"loss": loss.item(), **named}.items()}
    return steps, lines


def trl_trainer(method, folder, adapter, rows, scratch, **settings):
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer

    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    return getattr(trl, f"{method}Trainer")(
        load(folder, adapter),
        ref_model=None if adapter else load(folder),
        args=getattr(trl, f"{method}Config")(str(scratch), beta=BETA, **options, **settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>"),
    )


def trl_ids(folder, row, answers):
    """A row for TRL's collators. Its own tokenising would also train the line break after an answer's end."""
    ids = {name: sequences_of(folder, row["prompt"] + row[name]) for name in answers}
    first, trained = ids[answers[0]]
    start = trained.index(True, len(sequences_of(folder, row["prompt"])[0]))
    return {"prompt_ids": first[:start]} | {f"{name}_ids": whole[start:-1] for name, (whole, _) in ids.items()}


def trl_training(folder, adapter, rows, val_rows, scratch, **settings):
    """The loss is that of TRL's DPO trainer. From step 2 on, the policy is unlike the reference."""
    trainer = trl_trainer("DPO", folder, adapter, rows, scratch, **settings)

    def score(rows):
        batch = trainer.data_collator([trl_ids(folder, row, ["chosen", "rejected"]) for row in rows])
        loss = trainer.compute_loss(trainer.model.train(), batch)
        return loss, {ours: float(trainer._metrics["train"][theirs][-1]) for ours, theirs in _TRL_METRICS.items()}

    return plain_loop(trainer.model, rows, val_rows, score)


def plain_distillation(folder, teacher_folder, rows, val_rows, adapter=None, shared=slice(None), ratio=KD_RATIO):
    """transformers and torch's own losses, a conversation at a time, on full logits."""
    from torch.nn.functional import cross_entropy, kl_div

    student, teacher = load(folder, adapter), load(teacher_folder)

    def score(rows):
        ce, kl, count = 0, 0, 0
        for row in rows:
            ids, trained = map(torch.tensor, sequences_of(folder, row["messages"]))
            ours, theirs = (each(ids[None]).logits[0, :-1][trained[1:]] for each in (student, teacher))
            ce = ce + cross_entropy(ours, ids[trained], reduction="sum")
            ours, theirs = ours[:, shared].log_softmax(-1), theirs[:, shared].detach().softmax(-1)
            kl, count = kl + kl_div(ours, theirs, reduction="sum"), count + int(trained.sum())
        return ((1 - ratio) * ce + ratio * kl) / count, {"ce_loss": ce.item() / count, "kd_loss": kl.item() / count}

    return plain_loop(student, rows, val_rows, score)


def assert_matches(training, lines, expected):
    steps, expected_lines = expected
    for number, (ours, wanted) in enumerate(zip(training.steps, steps, strict=True), 1):
        torch.testing.assert_close(
            [ours.loss, ours.grad_norm], [wanted.loss, wanted.grad_norm], rtol=2e-5, atol=1e-6, check_dtype=False
        )
        gradients = {name: torch.from_numpy(values) for name, values in ours.gradients.items()}
        assert_same_tensors(gradients, wanted.gradients, 2e-4, f"gradient in step {number}")
    for line, wanted in zip(lines, expected_lines, strict=True):
        torch.testing.assert_close({name: line[name] for name in wanted}, wanted, rtol=1e-4, atol=2e-5)


def _our_name(name):
    name = name.removeprefix("base_model.model.")
    return name.replace("lora_A.default.weight", "adapter.a").replace("lora_B.default.weight", "adapter.b")
