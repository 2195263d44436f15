"""What `sync_to` adds to a step.

    python benchmarks/mirroring.py GSM8K_TRAIN.jsonl s3://bucket/new-prefix

The reference job trains the same eight rows in every step, so that steps differ only by what runs beside them. Saves
block, which keeps their own cost out of the steps. The steps that overlap an upload are compared with the median of
those that don't, and a short run without `sync_to` checks that median. The mirror is left at the URL.
"""

import argparse
import json
import logging
import multiprocessing
import statistics
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from harness import MODEL, ROWS_PER_STEP, WARM_STEPS, print_table, reference_settings

DEFAULT_SAVE_S, LOG_UPLOAD_S = 1800, 60


class Span(NamedTuple):
    start: float
    stop: float
    cpu_seconds: float = 0.0  # of an upload

    @property
    def seconds(self) -> float:
        return self.stop - self.start

    def overlaps(self, others: list["Span"]) -> bool:
        return any(self.start < other.stop and other.start < self.stop for other in others)


def background_cpu_seconds() -> float:
    """Of Python's threads but the one that trains: the uploader's, and those of the store's library."""
    others = {thread.native_id for thread in threading.enumerate() if thread is not threading.main_thread()}
    return sum(thread.user_time + thread.system_time for thread in psutil.Process().threads() if thread.id in others)


def measure(overrides: list[str]) -> tuple[list[Span], list[Span], list[Span], int]:
    """The warm steps, the uploads of checkpoints, those of logs alone, and a checkpoint's size."""
    from tuner.config import load_config
    from tuner.launch.worker import run_recipe
    from tuner.run.metrics.history import History
    from tuner.run.mirror.upload import Upload

    append, update = History.append, Upload.update
    steps, of_checkpoints, of_logs = [], [], []

    def noting_step(history: History, line: dict[str, Any]) -> None:
        now = time.perf_counter()
        steps.append(Span(now - line["step_time_s"], now))
        append(history, line)

    def noting_upload(upload: Upload) -> list[str]:
        began, cpu = time.perf_counter(), background_cpu_seconds()
        sent = update(upload)
        (of_checkpoints if sent else of_logs).append(Span(began, time.perf_counter(), background_cpu_seconds() - cpu))
        return sent

    History.append, Upload.update = noting_step, noting_upload  # type: ignore[method-assign,assignment]
    logging.getLogger("tuner").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        run_recipe(None, load_config(None, [*overrides, f"output_dir={folder}"]))
        manifests = [json.loads(path.read_bytes()) for path in Path(folder).glob("checkpoints/*/checkpoint.json")]
    size = max((sum(file["bytes"] for file in each["files"].values()) for each in manifests), default=0)

    def while_training(uploads: list[Span]) -> list[Span]:
        return [each for each in uploads if each.overlaps(steps[WARM_STEPS:])]

    return steps[WARM_STEPS:], while_training(of_checkpoints), while_training(of_logs), size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("url", help="an empty place in a store")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--saves", type=int, default=2)
    parser.add_argument("--every", type=int, default=25, help="steps between saves; they must outlast an upload")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_intermixed_args()

    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as rows, args.gsm8k.open() as source:
        rows.writelines(islice(source, ROWS_PER_STEP))
        rows.flush()
        settings = [*reference_settings(Path(rows.name), args.model), "save_at_end=false", *args.overrides]
        mirrored = [f"sync_to={args.url}", f"save_every_n_steps={args.every}", "save_in_background=false"]
        results = []
        for more in (["epochs=8"], [*mirrored, f"epochs={args.every * (args.saves + 1) - 1}"]):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # a fresh heap for each
                results.append(pool.submit(measure, settings + more).result())

    (plain, *_), (steps, of_checkpoints, of_logs, size) = results
    print("Steps, with * beside an upload:", *(f"{s.seconds:.2f}{'*' * s.overlaps(of_checkpoints)}" for s in steps))
    print("Uploads:", *(f"{each.seconds:.1f} s ({each.cpu_seconds:.1f} s of CPU)" for each in of_checkpoints))
    if len(of_checkpoints) != args.saves or of_checkpoints[-1].stop > steps[-1].stop:
        raise SystemExit("An upload outlasted the steps between two saves. Raise --every.")
    calm = statistics.median(step.seconds for step in steps if not step.overlaps(of_checkpoints + of_logs))
    beside = [step.seconds for step in steps if step.overlaps(of_checkpoints)]
    lost = sum(seconds - calm for seconds in beside) / args.saves
    # At worst, training stands still for as long as the logs take.
    logs = max((each.seconds for each in of_logs), default=0) / LOG_UPLOAD_S
    print_table(
        ["", "measured"],
        [
            ["a step without sync_to", f"{statistics.median(step.seconds for step in plain):.2f} s"],
            ["a step between uploads", f"{calm:.2f} s"],
            ["a step beside an upload", f"{statistics.mean(beside):.2f} s"],
            [
                f"an upload of {size / 2**30:.2f} GiB",
                f"{statistics.mean(each.seconds for each in of_checkpoints):.1f} s",
            ],
            ["its CPU time, without the server's", f"{statistics.mean(u.cpu_seconds for u in of_checkpoints):.1f} s"],
            ["training lost to it", f"{lost:.1f} s"],
            ["an upload of the logs", ", ".join(f"{each.seconds:.2f} s" for each in of_logs) or "none fell due"],
            [f"added to a step, saving every {args.every} steps", f"{lost / (args.every * calm) + logs:.1%}"],
            ["added to a step, saving every 30 minutes (computed)", f"{lost / DEFAULT_SAVE_S + logs:.1%}"],
        ],
    )


if __name__ == "__main__":
    main()
