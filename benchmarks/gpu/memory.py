"""`tune plan` against the peak of tensor memory that the allocator records over two steps."""

import json
import random
import string
from pathlib import Path

from benchmarks.gpu.results import Finding
from benchmarks.gpu.workspace import Workspace, require, train_without_export, write_rows

_TOLERANCE = 0.1
_OWN_TOKENS = 50  # of a row, after a shared prefix


def plan_against_measured(
    workspace: Workspace, model: Path, tokens: int, settings: list[str], shared_tokens: int
) -> Finding:
    """Two micro-batches of `tokens` a step. A plan assumes that rows share nothing, and must cover rows that do."""
    folder, rng = workspace.new_folder(), random.Random(0)
    if workspace.device == "cpu":
        tokens, shared_tokens = tokens // 16, shared_tokens // 16
    own_tokens = _OWN_TOKENS if shared_tokens else tokens
    rows = 2 * ((tokens - shared_tokens) // own_tokens)
    prefix = "".join(rng.choices(string.ascii_letters, k=shared_tokens))
    texts = (prefix + "".join(rng.choices(string.ascii_letters, k=own_tokens - 1)) for _ in range(2 * rows))
    path = write_rows(folder / "rows.jsonl", ({"text": text} for text in texts))
    own = [f"model.path={model}", f"dataset.path={path}", f"output_dir={folder / 'run'}", f"device={workspace.device}"]
    own += [f"tokenizer.max_seq_len={tokens}", f"micro_batch_tokens={tokens}", f"global_batch_size={rows}", *settings]

    planned = json.loads(workspace.tune("plan", "--no-search", "--json", *own))["peak_gib"]
    measured = workspace.call(_peak_bytes, workspace.device, own) / 2**30
    error = planned / measured - 1
    summary = f"planned {planned:.3g} GiB and measured {measured:.3g}: {error:+.1%}"
    require(error >= -_TOLERANCE if shared_tokens else abs(error) <= _TOLERANCE, summary)
    return Finding(summary, {"planned_gib": planned, "measured_gib": measured})


def _peak_bytes(device: str, settings: list[str]) -> int:
    import torch

    from benchmarks.plan_accuracy import peak_on_cpu

    if device == "cpu":
        return peak_on_cpu([*settings, "save_at_end=false"])
    train_without_export(settings)
    return torch.cuda.max_memory_allocated()
