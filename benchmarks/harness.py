"""What the benchmarks share: the reference job's settings, the processor's peak, and tables."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPERTS_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ROWS_PER_STEP = 8
STEPS = 6
WARM_STEPS = 2
LR = 2e-5
Line = dict[str, Any]


def reference_settings(gsm8k: Path, model: str = MODEL) -> list[str]:
    """GSM8K's training rows in file order, as user and assistant turns; fp32, AdamW, clipping at 1."""
    return [
        *(f"model.path={model}", f"dataset.path={gsm8k}", "shuffle=false", f"global_batch_size={ROWS_PER_STEP}"),
        *("device=cpu", "dtype=fp32", f"optimizer.lr={LR}", "lr_scheduler.name=constant", "clip_grad_norm=1"),
    ]


def matmul_rate(threads: int) -> float:
    """The best fp32 FLOP/s over a few products, in torch's default library and in the one that tune chooses."""
    import torch

    from tuner.core.ops.matmul import multiply

    torch.set_num_threads(threads)
    best = 0.0
    for rows, inner, columns in [(1024, 576, 576), (1024, 1024, 1024), (2048, 2048, 2048)]:
        a, b, out = torch.randn(rows, inner), torch.randn(inner, columns), torch.empty(rows, columns)
        for product in [torch.mm, multiply] * 4:
            start = time.perf_counter()
            product(a, b, out=out)
            best = max(best, 2 * rows * inner * columns / (time.perf_counter() - start))
    return best


def processor() -> str:
    """With its vector instructions, since a virtual machine may give every generation one name."""
    import torch

    return f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.backends.cpu.get_cpu_capability()}"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """As Markdown, ready for the docs."""
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(table(header, rows))
