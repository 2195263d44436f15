"""How long a save holds up training: in the background, against blocking.

    python benchmarks/saving.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data GSM8K_TRAIN.jsonl

The bundled recipe runs twice, saving every few steps. The hold-up is the time that training stands still at a save.
On a CPU the background work also competes for the cores, so the time that the steps lose to it is shown too:
both runs train the same rows, and the blocking run's steps are undisturbed.
"""

import argparse
import json
import logging
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def measure(overrides: list[str], scratch: str | None) -> tuple[list[float], list[float], int]:
    """The hold-up at each save, each step's time, and a checkpoint's size."""
    from tuner.config import load_config
    from tuner.launch.worker import run_recipe
    from tuner.run.checkpointer import Checkpointer

    save, hold_ups = Checkpointer.save, []

    def timed(*arguments: Any, **options: Any) -> None:
        began = time.perf_counter()
        save(*arguments, **options)
        hold_ups.append(time.perf_counter() - began)

    Checkpointer.save = timed  # type: ignore[method-assign]
    logging.getLogger("tuner").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        run_recipe(None, load_config(None, [*overrides, f"output_dir={folder}"]))
        lines = Path(folder, "logs", "metrics.jsonl").read_text().splitlines()
        checkpoint = next(Path(folder, "checkpoints").iterdir())
        size = sum(file.stat().st_size for file in checkpoint.rglob("*"))
    return hold_ups, [json.loads(line)["step_time_s"] for line in lines], size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", required=True, help="any data set that tune reads")
    parser.add_argument("--saves", type=int, default=3)
    parser.add_argument("--every", type=int, default=2, help="steps between saves; they must outlast the writing")
    parser.add_argument("--scratch", help="a folder on the disk to measure (default: the temporary folder)")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()

    overrides = [
        *(f"model.path={args.model}", f"dataset.path={args.data}", "global_batch_size=8", "shuffle=false"),
        # The run ends just short of a further save.
        *(f"max_steps={args.every * (args.saves + 1) - 1}", f"save_every_n_steps={args.every}", "save_at_end=false"),
        *args.overrides,
    ]
    results = {}
    for background in (False, True):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # a fresh heap for each
            settings = [*overrides, f"save_in_background={background}"]
            results[background] = pool.submit(measure, settings, args.scratch).result()

    (blocking, calm_steps, size), (staged, shared_steps, _) = results[False], results[True]
    print(f"A checkpoint is {size / 2**30:.3f} GiB.")
    for name, hold_ups in {"blocking": blocking, "background": staged}.items():
        each = ", ".join(f"{seconds:.3f}" for seconds in hold_ups)
        print(f"{name:>10}: training waits {statistics.mean(hold_ups):.3f} s a save ({each})")
    print(f"     ratio: {statistics.mean(staged) / statistics.mean(blocking):.2f}")
    lost = (sum(shared_steps[1:]) - sum(calm_steps[1:])) / len(staged)
    print(f"The steps that run beside the background work lose a further {lost:.3f} s a save.")


if __name__ == "__main__":
    main()
