"""The reference job on each layout of two ranks, at one thread a rank: speed, memory, and the losses' difference.

python benchmarks/layouts.py GSM8K_TRAIN_JSONL [--rows 8] [--only ddp2,pp2]
"""

import argparse
from dataclasses import replace
from pathlib import Path

from harness import ROWS_PER_STEP, STEPS, print_table
from jobs import Job

IN_TURN = str(Path(__file__).resolve().parent / "pipeline_in_turn.py")
_IN_A_RACE = 3  # layouts between two runs of one process
LAYOUTS = {
    "ddp2": ("DDP 2", ["data_parallel_replicate_dim=2"]),
    "pp2": ("pipeline 2, 1F1B", ["pipeline_parallel_dim=2"]),
    "in_turn": (
        "the same split, one micro-batch at a time",
        [IN_TURN, "pipeline_parallel_dim=2", "pipeline_schedule=gpipe"],
    ),
    "fsdp2": ("FSDP 2", ["data_parallel_shard_dim=2"]),
    "zero2": ("FSDP 2 without resharding", ["data_parallel_shard_dim=2", "fsdp_reshard_after_forward=false"]),
    "tp2": ("TP 2", ["tensor_parallel_dim=2"]),
    "cp2": ("CP 2", ["context_parallel_dim=2"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("--rows", type=int, default=ROWS_PER_STEP, help="rows a step")
    parser.add_argument("--only", default=",".join(LAYOUTS), help="the layouts to run beside one process")
    parser.add_argument("--steps", type=int, default=STEPS, help="all but the first two are timed")
    args = parser.parse_args()
    chosen, rows = [LAYOUTS[key] for key in args.only.split(",")], []
    shared = [f"global_batch_size={args.rows}", "compile=false"]
    job = Job(rows=args.gsm8k.resolve(), settings=shared, steps=args.steps)
    for first in range(0, len(chosen), _IN_A_RACE):
        alone = job.ours(name="one process", threads=1)
        runners = [replace(job, ranks=2).ours(*own, name=name) for name, own in chosen[first:][:_IN_A_RACE]]
        for runner in [alone, *runners, alone]:  # not by turns: together they would need 30 GiB
            runner.run()
        for runner in [alone, *runners]:
            difference = runner.loss_difference(alone)
            seconds, speed, gib = runner.seconds(), alone.seconds() / runner.seconds(), runner.peak_gib()
            rows.append((runner.name, f"{seconds:.1f}", f"{speed:.2f}x", f"{gib:.2f}", f"{difference:.0e}"))
    print_table(["layout", "seconds a step", "speed", "peak resident GiB a rank", "largest loss difference"], rows)


if __name__ == "__main__":
    main()
