"""One GPU, no network: tune against a compiled transformers loop, on random models of published shapes.

    python benchmarks/gpu.py 1b [--also "dtype=mixed"]...
    python benchmarks/gpu.py 8b-lora

Every row is one document of 4,096 tokens, so transformers needs no mask and takes its fastest attention.
"""

import argparse
import json
import random
import statistics
import string
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import harness
from race import tune_runner
from random_model import write_random_model

from tuner.core.architecture import Architecture
from tuner.models.families import architecture_of

TOKENS = 4096
ROWS = 8
STEPS = 8
LORA_RANK = 8
H100_PEAK = 989e12  # dense bf16
# The model, LoRA's rank or 0, and the rows at a time for each trainer: the fastest that fits in 80 GB.
JOBS = {
    "1b": ("meta-llama/Llama-3.2-1B-Instruct", 0, 4, 4),
    "8b-lora": ("meta-llama/Llama-3.1-8B-Instruct", LORA_RANK, 2, 2),
}


def flops_per_token(a: Architecture, frozen: bool) -> int:
    """Without recomputation, the lookup, frozen weights' gradients, or the masked half of attention."""
    matrices = a.parameter_count - (0 if a.tied_embeddings else a.vocab_size * a.hidden_size)
    per_pair = sum(flops for layer in a.layers for flops in layer.mixer.flops_per_pair.values())
    return (4 if frozen else 6) * matrices + per_pair * TOKENS // 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--also", action="append", default=[], metavar="OVERRIDES", help="run tune again with these")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--peak", type=float, default=H100_PEAK, help="the GPU's bf16 FLOP/s")
    args = parser.parse_args()
    name, rank, our_rows, peer_rows = JOBS[args.job]
    results = {}
    with TemporaryDirectory() as folder:
        model, rows, rng = write_random_model(name, Path(folder, "model")), Path(folder, "rows.jsonl"), random.Random(0)
        architecture = architecture_of(json.loads((model / "config.json").read_text()), name)
        texts = ("".join(rng.choices(string.ascii_letters, k=TOKENS)) for _ in range((STEPS + 1) * ROWS))
        rows.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        settings = [f"model.path={model}", f"dataset.path={rows}", f"global_batch_size={ROWS}", "dtype=bf16"]
        settings += ["compile=true", f"micro_batch_tokens={our_rows * (TOKENS + 1)}", "save_at_end=false"]
        settings += [f"lora.rank={rank}"] * bool(rank)
        peer = Path(__file__).parent / "peers" / "transformers_loop.py"
        for overrides in ["", *args.also, *[None] * (not args.no_peer)]:
            label = "transformers, compiled" if overrides is None else f"tune {overrides}".strip()
            try:
                if overrides is None:
                    results[label] = harness.run_script(peer, model, TOKENS, ROWS, peer_rows, STEPS, rank)
                else:
                    results[label] = tune_runner(settings + overrides.split(), steps=STEPS).run().lines
            except RuntimeError as error:
                print(f"{label}: {error}", file=sys.stderr)
    table = []
    for label, lines in results.items():
        speed = statistics.median(line["input_tokens"] / line["step_time_s"] for line in lines[harness.WARM_STEPS :])
        utilisation = speed * flops_per_token(architecture, frozen=bool(rank)) / args.peak
        first = lines[0]["step_time_s"]
        table.append((label, f"{speed:,.0f}", f"{utilisation:.1%}", f"{harness.peak_gib(lines):.1f}", f"{first:.0f}"))
    harness.print_table(["trainer", "tokens/s", "MFU", "peak GiB", "first step, seconds"], table)


if __name__ == "__main__":
    main()
