"""A user's whole job through `tune`, and layouts through `tune verify`."""

import json
import math
import random
from pathlib import Path

from benchmarks.gpu.results import Finding
from benchmarks.gpu.workspace import Workspace, metrics_of, require, write_rows

_STEPS, _ROWS_PER_STEP = 6, 8
_OUT_OF_TIME = 142  # the exit status of a run that `max_time` stops
_SYSTEM = {"role": "system", "content": "Say whether the order has been sent. " * 4}  # rows share it as a prefix


def whole_recipe(workspace: Workspace, model: Path, settings: list[str], processes: int) -> Finding:
    """Train, stop, resume, export, generate and eval, with the defaults of the device."""
    folder, device = workspace.new_folder(), f"device={workspace.device}"
    unbroken, resumed, exported = folder / "unbroken", folder / "resumed", folder / "exported"
    pairs = any(setting.startswith("dpo.") for setting in settings)
    train = write_rows(folder / "train.jsonl", (_row(n, pairs) for n in range(_STEPS * _ROWS_PER_STEP)))
    held_out = write_rows(folder / "held_out.jsonl", (_row(n, pairs) for n in range(1000, 1006)))
    launch = ["--standalone", f"--nproc_per_node={processes}"] if processes > 1 else []
    run = ["run", *launch, f"model.path={model}", f"dataset.path={train}", f"dataset_val.path={held_out}", device]
    run += [f"global_batch_size={_ROWS_PER_STEP}", "epochs=1", f"max_steps={_STEPS}", "optimizer.lr=1e-3", *settings]

    workspace.tune(*run, f"output_dir={unbroken}")
    expected = [line["loss"] for line in metrics_of(unbroken)]
    require(len(expected) == _STEPS and expected[-1] < expected[0], f"the loss does not fall: {expected}")

    workspace.tune(*run, f"output_dir={resumed}", "max_time=0.001", status=_OUT_OF_TIME)
    stopped_at = len(metrics_of(resumed))
    require(0 < stopped_at < _STEPS, f"the run stopped after {stopped_at} of {_STEPS} steps")
    workspace.tune(*run, f"output_dir={resumed}")
    found = [line["loss"] for line in metrics_of(resumed)]
    is_same = all(math.isclose(a, b, rel_tol=0.01, abs_tol=0.005) for a, b in zip(found, expected, strict=True))
    require(is_same, f"the resumed run's losses are {found}, and the unbroken run's {expected}")

    workspace.tune("export", resumed / "checkpoints" / f"step_{_STEPS}", exported)
    workspace.call(_compare_exports, exported, resumed / "final")

    prompts = write_rows(folder / "prompts.jsonl", (_row(n, pairs=False) for n in range(1000, 1006)))
    generate = ["run", "generate", f"model.path={exported}", f"prompt.path={prompts}", "max_new_tokens=8", device]
    answers = [json.loads(line)["answer"] for line in workspace.tune(*generate).splitlines()]
    require(len(answers) == 6, f"generate gave {len(answers)} answers to 6 prompts")
    scores = json.loads(workspace.tune("eval", resumed, "max_new_tokens=8", "--json"))
    require(len(scores) >= 2, "eval did not score both the starting model and the trained one")

    summary = f"trained, stopped, resumed, exported, generated and scored; loss {found[0]:.2f} to {found[-1]:.2f}"
    return Finding(summary, {"first_loss": found[0], "last_loss": found[-1]})


def verify_layout(workspace: Workspace, model: Path, settings: list[str], processes: int) -> Finding:
    if workspace.device == "cpu":  # which has nothing to compare one process with
        processes = max(processes, 2)
    flags = f"--device={workspace.device}", f"--nproc_per_node={processes}"
    unread = "dataset.path=unread.jsonl", f"output_dir={workspace.new_folder()}"
    output = workspace.tune("verify", *flags, f"model.path={model}", *unread, *settings)
    return Finding(output.splitlines()[-1].removeprefix("Passed: "))


def _row(number: int, pairs: bool) -> dict[str, object]:
    rng = random.Random(number)
    prompt = [_SYSTEM, {"role": "user", "content": f"Order {number}: " + "x" * rng.randrange(40)}]
    chosen, rejected = ([{"role": "assistant", "content": text}] for text in ("sent", "who knows"))
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected} if pairs else {"messages": prompt + chosen}


def _compare_exports(exported: Path, final: Path) -> None:
    """`tune export` reads the checkpoint on CPU, and the run wrote `final` from its device."""
    import torch
    from safetensors.torch import load_file

    def weights(folder: Path) -> dict[str, torch.Tensor]:
        return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}

    require(bool(expected := weights(final)), f"{final} has no weights")
    torch.testing.assert_close(weights(exported), expected)
