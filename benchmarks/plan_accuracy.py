"""`tune plan` against the measured peak of tensor memory, over two steps of the real recipe.

    python benchmarks/plan_accuracy.py

SmolLM2 on CPU processes, measured by the profiler's record of each allocation. `make gpu` does the same on a GPU.
"""

import argparse
import io
import json
import random
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from torch.profiler import ProfilerActivity, profile, record_function

from tuner.assembly import build
from tuner.cli.main import main as tune
from tuner.config import load_config
from tuner.core import ranks
from tuner.launch.worker import run_recipe
from tuner.parallel import host
from tuner.rehearsal.verify.spawn import GroupJob, run_jobs, warm_up
from tuner.run.run import Run

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECKPOINTING, LOW_BIT = "enable_activation_checkpointing", "optimizer._component_=torchao.optim.AdamW8bit"
IN_BACKWARD = "optimizer_in_bwd=true clip_grad_norm=null"

# Processes, tokens in a row, rows in a step, and settings. A micro-batch is one row.
MIXES = [
    (1, 256, 2, ""),
    (1, 1024, 1, ""),
    (1, 256, 2, f"{CHECKPOINTING}=true {LOW_BIT}"),
    (1, 256, 1, f"{CHECKPOINTING}=selective {IN_BACKWARD}"),
    (1, 256, 2, "lora.rank=16"),
    (2, 128, 4, ""),
    (2, 128, 4, "fsdp_reshard_after_forward=false"),
    (2, 128, 2, "data_parallel_replicate_dim=2"),
    (2, 256, 2, "tensor_parallel_dim=2 sequence_parallel=true"),
    (2, 512, 1, "context_parallel_dim=2"),
    (2, 128, 4, "pipeline_parallel_dim=2"),
    (4, 16, 4, f"tensor_parallel_dim=2 dtype=bf16 {CHECKPOINTING}=true {LOW_BIT}"),
]


def overrides_for(model: object, device: str, tokens: int, rows: int, settings: str, folder: Path) -> list[str]:
    """Writes rows that are cut at `tokens`, every one of them trained, which is what a plan assumes."""
    rng = random.Random(0)
    with (folder / "rows.jsonl").open("w") as file:
        for _ in range(2 * rows):
            answer = " ".join(str(rng.randrange(10)) for _ in range(tokens))
            messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages}), file=file)
    return [
        *(f"model.path={model}", f"dataset.path={folder / 'rows.jsonl'}", f"output_dir={folder / 'run'}"),
        *(f"device={device}", f"tokenizer.max_seq_len={tokens}", f"global_batch_size={rows}", "batch_size=1"),
        *("dataset.train_on_input=true", "save_at_end=false", "save_every_n_minutes=null", *settings.split()),
    ]


def planned(processes: int, overrides: list[str]) -> float:
    with redirect_stdout(io.StringIO()) as output:
        status = tune(["plan", f"--nproc_per_node={processes}", "--no-search", "--json", *overrides])
    assert status == 0, "tune plan failed"
    return json.loads(output.getvalue())["peak_gib"]


def measured(processes: int, overrides: list[str], folder: Path) -> float:
    """In GiB, on the fullest rank, in new processes."""
    warm_up()
    return (
        run_jobs([GroupJob("the measured run", processes, partial(peak_on_cpu, overrides), folder / "job")])[0] / 2**30
    )


def _train(overrides: list[str]) -> None:
    # Between the profiler's records, memory that is kept for reuse splinters into several times the tensors' size.
    with patch.object(Run, "export"), patch.object(host, "tune_allocator"):
        run_recipe(None, load_config(None, overrides, ranks.world_size()))


def peak_on_cpu(overrides: list[str]) -> int:
    reading = patch.object(build, "read_weights", record_function("reading")(build.read_weights))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler, reading:
        _train(overrides)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() in ("[memory]", "reading")]
    # The profiler counts each mapping of the model's file as a tensor, and misses it when gloo's thread lets one go.
    (read,) = (range(event.start_ns(), event.end_ns()) for event in events if event.name() == "reading")
    events = [event for event in events if event.start_ns() not in read]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return max(ranks.from_all_ranks(peak))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", type=int, nargs="+", metavar="N", help="these mixes, counted from 1")
    args = parser.parse_args()
    print("| processes | rows a step | settings | planned GiB | measured GiB | off by |")
    print("| --: | --- | --- | --: | --: | --: |")
    for number, (processes, tokens, rows, settings) in enumerate(MIXES, 1):
        if args.only and number not in args.only:
            continue
        with TemporaryDirectory() as folder:
            overrides = overrides_for(SMOLLM2, "cpu", tokens, rows, settings, Path(folder))
            plan, measure = planned(processes, overrides), measured(processes, overrides, Path(folder))
        cells = [processes, f"{rows} x {tokens:,}", f"`{settings}`" if settings else ""]
        cells += [f"{plan:.3f}", f"{measure:.3f}", f"{plan / measure - 1:+.1%}"]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    # Other processes find the functions above by this module's name.
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from benchmarks import plan_accuracy

    plan_accuracy.main()
