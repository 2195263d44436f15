"""Time the preparation of GSM8K conversations for SmolLM2-135M-Instruct, beside TRL's.

    python benchmarks/data_preparation.py --data path/to/gsm8k/train.jsonl

GSM8K's rows are repeated up to --rows, each with its number in the question so that no two are equal. Both sides read
that JSONL file and make token ids with a mask for the assistant's turn, from an empty cache, in a process of their own.
Imports are not timed, except in the comparison of starts, which times whole processes.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="GSM8K's train.jsonl")
    parser.add_argument("--rows", type=int, default=75_000)
    parser.add_argument("--scale", type=int, default=10, help="times the rows for the scaling check; 1 skips it")
    parser.add_argument("--trl-processes", type=int, help="TRL's dataset_num_proc (default: TRL's own, one)")
    parser.add_argument("--side", choices=["tune", "trl"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        work = prepare_with_tune(args.data) if args.side == "tune" else prepare_with_trl(args.data, args.trl_processes)
        print(json.dumps(measure(work)))
        return 0
    if not args.data.is_file():
        parser.error(f"{args.data} is missing. Give --data the train.jsonl of github.com/openai/grade-school-math.")

    with tempfile.TemporaryDirectory() as scratch:

        def run(name: str, side: str, rows: int) -> dict[str, float]:
            path = Path(scratch, f"{rows}.jsonl")
            if not path.exists():
                write_rows(args.data, path, rows)
            result = in_new_process(side, path, Path(scratch), args.trl_processes)
            print(
                f"{name:<20}{rows:>9,}{result['seconds']:>10.1f}{result['cpu_seconds']:>8.1f}"
                f"{result['process_seconds']:>11.1f}{result['peak_mib']:>10,.0f}",
                flush=True,
            )
            return result

        print(
            f"{os.cpu_count()} cores\n{'':<20}{'rows':>9}{'seconds':>10}{'CPU s':>8}{'process s':>11}{'peak MiB':>10}"
        )
        first = run("tune", "tune", args.rows)
        second = run("tune, second start", "tune", args.rows)
        empty = run("tune, empty start", "tune", 1)
        trl = run("TRL", "trl", args.rows)
        speed, extra = trl["seconds"] / first["seconds"], second["process_seconds"] - empty["process_seconds"]
        checks = [
            (f"{speed:.2f}x as fast as TRL (target: 3 or more)", speed >= 3),
            (f"a second start takes {extra:+.2f} s beside an empty one (target: under 2)", extra < 2),
        ]
        if args.scale > 1:
            large = run(f"tune, {args.scale}x the rows", "tune", args.scale * args.rows)
            slower, larger = large["seconds"] / first["seconds"], large["peak_mib"] / first["peak_mib"]
            checks += [
                (f"time grows {slower:.2f}x (target: at most {1.1 * args.scale:g})", slower <= 1.1 * args.scale),
                (f"peak memory grows {larger:.2f}x (target: under 1.5)", larger < 1.5),
            ]
    for text, met in checks:
        print(f"{'met   ' if met else 'MISSED'} {text}")
    return 0 if all(met for _, met in checks) else 1


def write_rows(source: Path, path: Path, rows: int) -> None:
    problems = [json.loads(line) for line in source.read_text("utf-8").splitlines()]
    with path.open("w") as file:
        for number, problem in enumerate(islice(cycle(problems), rows), 1):
            question = {"role": "user", "content": f"Problem {number}. {problem['question']}"}
            print(json.dumps({"messages": [question, {"role": "assistant", "content": problem["answer"]}]}), file=file)


def in_new_process(side: str, path: Path, scratch: Path, trl_processes: int | None) -> dict[str, float]:
    command = [sys.executable, __file__, "--side", side, "--data", str(path)]
    command += ["--trl-processes", str(trl_processes)] if trl_processes else []
    caches = {"TUNE_CACHE_DIR": str(scratch / "tune"), "HF_DATASETS_CACHE": str(scratch / "datasets")}
    start = time.perf_counter()
    done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1]) | {"process_seconds": time.perf_counter() - start}


def measure(work: Callable[[], object]) -> dict[str, float]:
    start, cpu_start = time.perf_counter(), sum(os.times()[:4])
    work()
    return {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": sum(os.times()[:4]) - cpu_start,
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10),
    }


def prepare_with_tune(path: Path) -> Callable[[], object]:
    """Up to the first step's micro-batches."""
    from tuner.config import load_config
    from tuner.data import Sampler, prepare_data
    from tuner.models.hub import find_model

    cfg = load_config(None, [f"model.path={MODEL}", f"dataset.path={path}", f"output_dir={path.parent / 'run'}"])
    source = find_model(cfg.model, weights=False)
    return lambda: Sampler(prepare_data(cfg, source), cfg, dp_rank=0, dp_size=1).micro_batches(1)


def prepare_with_trl(path: Path, processes: int | None) -> Callable[[], object]:
    """The trainer prepares its rows when it is built. Its model is tiny, so that nothing else takes time."""
    from datasets import Dataset
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    settings = SFTConfig(
        output_dir=str(path.parent / "trl"),
        assistant_only_loss=True,
        dataset_num_proc=processes,
        use_cpu=True,
        bf16=False,
        report_to=[],
    )
    return lambda: SFTTrainer(model, settings, train_dataset=Dataset.from_json(str(path)), processing_class=tokenizer)


if __name__ == "__main__":
    sys.exit(main())
