"""64 greedy answers to GSM8K's test questions: tune against transformers' batched `generate`, in turn.

    python benchmarks/generation.py GSM8K/test.jsonl [--new-tokens 128] [--batch-sizes 16 32 64] [--rounds 2]

Both are in fp32 in one process, so they share its threads and allocator. Loading is not timed. transformers gets the
prompts sorted by length, which spares it padding, and counts at its best batch size.
"""

import argparse
import json
import time
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import torch
from harness import MODEL, print_table
from transformers import AutoModelForCausalLM

import tuner
from tuner.config import load_config
from tuner.generation.generator import encode_prompt

ANSWERS = 64


def with_transformers(model: Any, prompts: list[list[int]], batch_size: int, new_tokens: int) -> list[list[int]]:
    end, answers = model.generation_config.eos_token_id, {}
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    for first in range(0, len(order), batch_size):
        batch = [prompts[index] for index in order[first : first + batch_size]]
        width = len(batch[-1])
        tokens = torch.tensor([[end] * (width - len(prompt)) + prompt for prompt in batch])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in batch])
        rows = model.generate(tokens, attention_mask=mask, max_new_tokens=new_tokens, do_sample=False)
        for index, row in zip(order[first:], rows[:, width:].tolist(), strict=False):
            answers[index] = list(takewhile(lambda token: token != end, row))
    return [answers[index] for index in range(len(prompts))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 32, 64])
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()

    with args.gsm8k.open() as file:
        questions = [json.loads(line)["question"] for line in islice(file, ANSWERS)]
    prompts = [tuner.Prompt([{"role": "user", "content": question}]) for question in questions]
    source = tuner.find_generator(load_config(None, [f"model.path={MODEL}", "device=cpu"]))
    tokens = [encode_prompt(source, prompt)[0] for prompt in prompts]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    seconds: dict[int | None, list[float]] = {size: [] for size in [None, *args.batch_sizes]}
    answers = {}
    with tuner.open_generator(source) as generator:
        generator.answer(prompts[:2], 2)
        with_transformers(model, tokens[:2], 2, 2)
        for _ in range(args.rounds):
            for size, times in seconds.items():
                start = time.perf_counter()
                if size is None:
                    answers[size] = [answer.tokens for answer in generator.answer(prompts, args.new_tokens)]
                else:
                    answers[size] = with_transformers(model, tokens, size, args.new_tokens)
                times.append(time.perf_counter() - start)

    print_table(
        ["generator", "seconds", "new tokens", "answers equal to tune's"],
        [
            (
                f"transformers, batches of {size}" if size else "tune",
                ", ".join(f"{each:.1f}" for each in times),
                sum(map(len, answers[size])),
                sum(a == b for a, b in zip(answers[size], answers[None], strict=True)),
            )
            for size, times in seconds.items()
        ],
    )
    best = min(min(seconds[size]) for size in args.batch_sizes)
    print(f"\ntune is {best / min(seconds[None]):.2f} times as fast as transformers at its best.")


if __name__ == "__main__":
    main()
