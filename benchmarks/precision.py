"""Does lean training still learn? 200 steps of llama70b_tp2's precision, optimizer and accumulation on a small model.

    python benchmarks/precision.py [--lr 1e-5] [--side-by-side]

A small Llama is first trained on the source of Python's standard library, and then finetuned on English: Python's
built-in help. Each setting's drop in validation loss is given as a share of fp32 AdamW's.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import harness
from random_model import write_random_model

from tuner.config import load_config
from tuner.config.layout import check_layout

SHAPE = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 264, "head_dim": 32}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
ROW_BYTES = 64
STEPS = 200


def write_rows(texts: Iterable[str], path: Path) -> Path:
    text = "".join(texts).encode("ascii", "ignore").decode()
    pieces = (text[i : i + ROW_BYTES] for i in range(0, min(len(text), 1_000_000), ROW_BYTES))
    path.write_text("".join(json.dumps({"text": piece}) + "\n" for piece in pieces if piece.strip()))
    return path


def train(output: Path, *settings: object) -> dict:
    command = [sys.executable, "-m", "tuner", "run", f"output_dir={output}", "epochs=9", "compile=false", *settings]
    subprocess.run(list(map(str, command)), check=True, stderr=subprocess.DEVNULL)
    return json.loads((output / "summary.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lr", type=float, nargs="+", help="unset: that of llama70b_tp2")
    parser.add_argument("--side-by-side", action="store_true", help="run two settings at once")
    args = parser.parse_args()
    big = load_config("llama70b_tp2", [])
    accumulation = big.global_batch_size // check_layout(big, 8).dp_size  # one row a micro-batch
    settings = {
        "fp32, AdamW": ["dtype=fp32"],
        f"llama70b_tp2: {big.dtype}, {big.optimizer._component_}": [
            f"dtype={big.dtype}",
            f"optimizer._component_={big.optimizer._component_}",
        ],
        "bf16, AdamW, stochastic rounding": ["dtype=bf16"],
        # Without weight decay, Adam is AdamW; and it rounds to the nearest.
        "plain bf16": ["dtype=bf16", "optimizer._component_=torch.optim.Adam"],
    }
    with TemporaryDirectory() as name, ThreadPoolExecutor(2 if args.side_by_side else 1) as pool:
        folder = Path(name)
        write_random_model("meta-llama/Llama-3.2-1B-Instruct", folder / "random", **SHAPE, **HEADS)
        library = write_rows(
            map(Path.read_text, sorted(Path(os.__file__).parent.glob("*.py"))), folder / "library.jsonl"
        )
        english = write_rows(topics.values(), folder / "help.jsonl")
        first = [f"model.path={folder}/random", f"dataset.path={library}", "dtype=fp32", "optimizer.lr=3e-3"]
        train(folder / "base", *first, "max_steps=300", "export_dtype=bf16")
        second = [f"model.path={folder}/base/final", f"dataset.path={english}", "dataset_val.fraction=0.04"]
        second += [f"max_steps={STEPS}", f"global_batch_size={accumulation}", "batch_size=1", "save_best=false"]
        jobs = {
            (lr, label): pool.submit(train, folder / f"{lr}-{index}", *second, f"optimizer.lr={lr}", *overrides)
            for lr in args.lr or [big.optimizer.lr]
            for index, (label, overrides) in enumerate(settings.items())
        }
        scores = {key: job.result()["scores"] for key, job in jobs.items()}
    drops = {key: score["initial_val_loss"] - score["val_loss"] for key, score in scores.items()}
    table = [
        (lr, label, f"{drop:.4f}", f"{drop / drops[lr, 'fp32, AdamW']:.1%}") for (lr, label), drop in drops.items()
    ]
    harness.print_table(["lr", "setting", "drop in validation loss", "share of fp32's"], table)


if __name__ == "__main__":
    main()
