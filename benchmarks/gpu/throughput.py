"""tune against transformers, in bf16: training against a compiled loop, and decoding against `generate`."""

import random
import statistics
import string
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.gpu.results import Finding
from benchmarks.gpu.workspace import END_TOKEN, Workspace, metrics_of, require, train_without_export, write_rows

_STEPS, _WARM_STEPS = 5, 2
_MICRO_BATCHES = 2  # in a step
_ROW_TOKENS = {"cuda": 4096, "cpu": 64}
_DECODED = {"cuda": (32, 128, 256), "cpu": (2, 8, 4)}  # prompts, the tokens of each, and the new tokens of each


def training_speed(workspace: Workspace, model: Path, rows_at_a_time: int, lora_rank: int) -> Finding:
    """Each pack is one document, so transformers needs no mask and takes its fastest attention."""
    folder, rng, device = workspace.new_folder(), random.Random(0), workspace.device
    tokens, rows = _ROW_TOKENS[device], _MICRO_BATCHES * rows_at_a_time
    texts = ("".join(rng.choices(string.ascii_letters, k=tokens)) for _ in range(_STEPS * rows))
    path = write_rows(folder / "rows.jsonl", ({"text": text} for text in texts))
    settings = [f"model.path={model}", f"dataset.path={path}", f"output_dir={folder / 'run'}", f"device={device}"]
    settings += [f"global_batch_size={rows}", f"micro_batch_tokens={rows_at_a_time * (tokens + 1)}", "dtype=bf16"]
    settings += [f"tokenizer.max_seq_len={tokens + 1}", "epochs=1", f"compile={device == 'cuda'}"]
    if lora_rank:
        settings.append(f"lora.rank={lora_rank}")
    workspace.call(train_without_export, settings)
    lines = metrics_of(folder / "run")[_WARM_STEPS:]
    figures = {"tokens_per_second": _speed(lines), "peak_gib": max(line["peak_memory_gib"] for line in lines)}
    summary = f"{figures['tokens_per_second']:,.0f} tokens/s in {figures['peak_gib']:.1f} GiB"
    if all(line.get("mfu") for line in lines):  # the run knows the peak of most GPUs
        figures["mfu"] = statistics.median(line["mfu"] for line in lines)
        summary += f", {figures['mfu']:.1%} MFU"
    try:
        theirs = workspace.call(_train_peer, model, device, tokens, rows, rows_at_a_time, _STEPS, lora_rank)
    except (RuntimeError, TimeoutError) as error:
        raise RuntimeError(f"{summary}, but transformers did not finish: {error!r}") from error
    figures["transformers_tokens_per_second"] = _speed(theirs[_WARM_STEPS:])
    ratio = figures["tokens_per_second"] / figures["transformers_tokens_per_second"]
    return Finding(f"{summary}; {ratio:.2f} times compiled transformers", figures)


def decoding_speed(workspace: Workspace, model: Path) -> Finding:
    """One batch of greedy answers of one length, prompts included. tune's time includes capturing its graphs."""
    count, length, new_tokens = _DECODED[workspace.device]
    rng = random.Random(0)
    prompts = [rng.choices(range(256), k=length) for _ in range(count)]
    ours, theirs = workspace.call(_decoding_seconds, model, workspace.device, prompts, new_tokens)
    speed, their_speed = count * new_tokens / ours, count * new_tokens / theirs
    summary = f"{speed:,.0f} tokens/s for {count} prompts; {speed / their_speed:.2f} times transformers' `generate`"
    return Finding(summary, {"tokens_per_second": speed, "transformers_tokens_per_second": their_speed})


def _speed(lines: list[dict[str, Any]]) -> float:
    return statistics.median(line["input_tokens"] / line["step_time_s"] for line in lines)


def _train_peer(*args: Any) -> list[dict[str, Any]]:
    from benchmarks.peers.transformers_loop import train

    return train(*args)


def _decoding_seconds(model: Path, device: str, prompts: list[list[int]], new_tokens: int) -> tuple[float, float]:
    import torch
    from transformers import AutoModelForCausalLM

    import tuner
    from tuner.config import load_config
    from tuner.generation.request import Request

    def seconds(answer: Callable[[int], list[list[int]]]) -> float:
        answer(4)  # loads the kernels
        start = time.perf_counter()
        lengths = {len(tokens) for tokens in answer(new_tokens)}
        require(lengths == {new_tokens}, f"answers have {lengths} tokens, not {new_tokens}")
        return time.perf_counter() - start

    def with_tune(most: int) -> list[list[int]]:
        requests = [Request(row, prompt, most, ()) for row, prompt in enumerate(prompts)]
        return [answer.tokens for answer in generator._answers(requests)]

    def with_transformers(most: int) -> list[list[int]]:
        ids = torch.tensor(prompts, device=device)
        options = {"max_new_tokens": most, "do_sample": False, "eos_token_id": None, "pad_token_id": END_TOKEN}
        return peer.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, ids.shape[1] :].tolist()

    source = tuner.find_generator(load_config(None, [f"model.path={model}", f"device={device}", "dtype=bf16"]))
    with tuner.open_generator(source) as generator:
        ours = seconds(with_tune)
    peer = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).to(device)
    torch.backends.cuda.enable_cudnn_sdp(False)  # as tune does: it would plan anew for every token
    return ours, seconds(with_transformers)
