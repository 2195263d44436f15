"""GRPO through `tune`, on a task that a random model learns in a few steps."""

import statistics
from pathlib import Path

from benchmarks.gpu.results import Finding
from benchmarks.gpu.workspace import Workspace, metrics_of, require, write_rows

_SIZES = {"cuda": (16, 32), "cpu": (8, 8)}  # steps, and the most tokens in a completion
_LEAST_RISE = 0.06
_PROMPTS_PER_STEP = 4
_SYSTEM = {"role": "system", "content": "Use only the first letters. " * 2}  # groups share it as a prefix


def low_share(completion_ids: list[list[int]], **_: object) -> list[float]:
    """The reward: the share of tokens with an id below 128."""
    return [statistics.mean(token < 128 for token in tokens) for tokens in completion_ids]


def learns_from_rewards(workspace: Workspace, model: Path, settings: list[str], processes: int) -> Finding:
    """The reward must rise, so each step samples with the latest weights, and no CUDA graph may have been dropped."""
    folder, (steps, new_tokens) = workspace.new_folder(), _SIZES[workspace.device]
    questions = (f"What became of order {number}?" for number in range(steps * _PROMPTS_PER_STEP))
    rows = write_rows(folder / "rows.jsonl", ({"prompt": [_SYSTEM, {"role": "user", "content": q}]} for q in questions))
    launch = ["--standalone", f"--nproc_per_node={processes}"] if processes > 1 else []
    own = [f"model.path={model}", f"dataset.path={rows}", f"output_dir={folder / 'run'}", f"device={workspace.device}"]
    own += [f"grpo.rewards=[{__name__}.low_share]", f"grpo.max_new_tokens={new_tokens}", "epochs=1"]
    own += [f"global_batch_size={_PROMPTS_PER_STEP}", "optimizer.lr=3e-3", "lr_scheduler.name=constant"]
    workspace.tune("run", *launch, "grpo", *{each.partition("=")[0]: each for each in own + settings}.values())

    lines = metrics_of(folder / "run")
    rewards = [line["reward"] for line in lines]
    require(len(rewards) == steps and rewards[-1] > rewards[0] + _LEAST_RISE, f"the reward does not rise: {rewards}")
    require("without a CUDA graph" not in workspace.log.read_text(), "sampling gave up its CUDA graph")
    speed = statistics.median(line["tokens"] / line["step_time_s"] for line in lines)
    summary = f"reward {rewards[0]:.2f} to {rewards[-1]:.2f} in {steps} steps, at {speed:,.0f} completion tokens/s"
    return Finding(summary, {"first_reward": rewards[0], "last_reward": rewards[-1], "tokens_per_second": speed})
