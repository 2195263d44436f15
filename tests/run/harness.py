"""Runs the real recipe, here or on forked ranks, and plants faults in it from outside."""

import json
import logging
import os
import signal
from argparse import Namespace
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.ranks import on_shared_ranks, run_ranks
from tuner.errors import Finished, RunError, Stopped, UserError

RECIPE = Path(__file__).parents[2] / "recipes" / "full_finetune_distributed.py"


@dataclass(frozen=True)
class Outcome:
    ending: Exception | None
    log: str

    def ended(self, kind, *phrases):
        assert isinstance(self.ending, kind), f"{self.ending!r}\n{self.log}"
        for phrase in phrases:
            assert phrase in str(self.ending)
        return self


@dataclass(frozen=True)
class Job:
    """24 rows at 4 a step: 6 steps an epoch."""

    model: Path
    data: Path
    out: Path
    settings: tuple[str, ...] = ("global_batch_size=4", "optimizer.lr=3e-3", "device=cpu")

    def at(self, out):
        return replace(self, out=out)

    def plus(self, *settings):
        return replace(self, settings=self.settings + settings)

    def overrides(self, *more):
        paths = (f"model.path={self.model}", f"dataset.path={self.data}", f"output_dir={self.out}")
        return [*paths, *self.settings, *more]

    def attempt(self, *overrides, ranks=1, recipe=None, faults=(), fork=False):
        """How the launch ended, which must be alike on all ranks.

        One rank runs in this process, and several on the shared ranks. The processes are new with `fork`, and for
        a test's own fault on several ranks, which may leave them changed.
        """
        arguments = (self.overrides(*overrides), recipe and str(recipe), faults)
        if ranks == 1 and not fork:
            return _launch(*arguments)
        is_undone = all(getattr(fault, "func", None) is _plant for fault in faults)
        run = on_shared_ranks if is_undone and not fork else run_ranks
        first, *others = run(ranks, _launch, *arguments)
        assert all(repr(other.ending) == repr(first.ending) for other in others)
        return first

    def train(self, *overrides, **how):
        return self.attempt(*overrides, **how).ended(type(None))

    def stop_after(self, step, *overrides, ranks=1, **how):
        fault = at_step(step, partial(signal.raise_signal, signal.SIGTERM))
        return self.attempt(*overrides, ranks=ranks, faults=[fault], **how).ended(Stopped)

    def lines(self):
        return [json.loads(line) for line in (self.out / "logs" / "metrics.jsonl").read_text().splitlines()]

    def column(self, key):
        return [line.get(key) for line in self.lines()]

    def summary(self):
        return json.loads((self.out / "summary.json").read_text())

    def checkpoint(self, step):
        return self.out / "checkpoints" / f"step_{step}"

    def saved_steps(self):
        return sorted(int(path.name.removeprefix("step_")) for path in self.out.glob("checkpoints/step_*"))


def _launch(overrides, recipe, faults):
    from tuner.config import load_config
    from tuner.launch.worker import run_recipe

    log, messages = logging.getLogger("tuner"), []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    handlers = {
        number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
    }
    level, ending = log.level, None
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with pytest.MonkeyPatch.context() as patch:
            for fault in faults:
                fault(patch)
            run_recipe(recipe, load_config(None, overrides))
    except (UserError, RunError, Stopped, Finished) as error:
        ending = error
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        for number, earlier in handlers.items():
            signal.signal(number, earlier)
    return Outcome(ending, "\n".join(messages))


def at_step(step, action, rank=None):
    """A fault: do something between a step's backward pass and its update. `action` must be picklable."""
    return partial(_plant, {step}, partial(_without_engine, action), rank)


def poison(*steps, rank=0):
    """A fault: one gradient of one rank is not a number."""
    return partial(_plant, set(steps), _spoil_gradient, rank)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def _without_engine(action, engine):
    action()


def _spoil_gradient(engine):
    shard = next(shard for shard in engine.stages.shards if shard.owner and all(shard.sizes))
    shard.view(shard.parameter.grad).fill_(torch.nan)


def _plant(steps, action, rank, patch):
    from tuner.core import ranks
    from tuner.training.engine import Engine

    begin_step, update_weights, current = Engine.begin_step, Engine.update_weights, []

    def begin(engine, step, total_steps):
        current.append(step)
        begin_step(engine, step, total_steps)

    def update(engine):
        if current[-1] in steps and rank in (None, ranks.rank()):
            action(engine)
        return update_weights(engine)

    patch.setattr(Engine, "begin_step", begin)
    patch.setattr(Engine, "update_weights", update)


def edited_recipe(path, *edits):
    """A copy of the bundled recipe, with each (old, new) replaced."""
    text = RECIPE.read_text()
    for old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    path.write_text(text)
    return path


def tune_export(checkpoint, destination, model=None):
    """`tune export`, with its refusal as an exception."""
    from tuner.cli import export

    export.run(
        Namespace(checkpoint=str(checkpoint), destination=str(destination), dtype=None, recipe=None, model=model)
    )
    return destination


def weights(folder):
    found = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    assert found, f"no weights in {folder}"
    return found


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=0, atol=0)


def contents(folder):
    """Enough to tell that nothing was touched."""
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in [folder, *folder.rglob("*")]
    }


def transformers_loss(model_folder, data):
    """The mean loss over the assistant's tokens, from the raw conversations."""
    from tokenizers import Tokenizer
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    tokenizer = Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    total, count = 0.0, 0
    for row in data.read_text().splitlines():
        ids, labels = [], []
        for message in json.loads(row)["messages"]:
            pieces = [f"<|im_start|>{message['role']}\n", f"{message['content']}<|im_end|>", "\n"]
            for index, piece in enumerate(pieces):
                tokens = tokenizer.encode(piece).ids
                ids += tokens
                labels += tokens if index == 1 and message["role"] == "assistant" else [-100] * len(tokens)
        trained = sum(label != -100 for label in labels)
        with torch.no_grad():
            total += model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item() * trained
        count += trained
    return total / count
