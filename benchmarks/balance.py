"""How long ranks wait for each other: each round's fullest micro-batch against the mean, summed over a run.

python benchmarks/balance.py [--ranks 8] [--rows 128] [--micro-batch-tokens 4096] [--longest-row 4096]
"""

import argparse
import math
from itertools import zip_longest

import numpy as np

from tuner.data import load_balance

Shares = list[list[list[int]]]  # by rank, then by micro-batch: indices of rows


def draw_steps(steps: int, rows: int, longest: int | None, seed: int = 0) -> list[list[int]]:
    """Log-normal row lengths, with a median of 600 tokens and a sigma of 0.7."""
    lengths = np.random.default_rng(seed).lognormal(math.log(600), 0.7, (steps, rows))
    return lengths.astype(int).clip(2, longest).tolist()


def in_rounds(lengths: list[int], ranks: int, most_tokens: int) -> Shares:
    return load_balance.micro_batches_by_rank(lengths, ranks, most_tokens, most_rows=None)


def each_rank_alone(lengths: list[int], ranks: int, most_tokens: int) -> Shares:
    shares = []
    for own in load_balance.deal(lengths, ranks):
        groups = load_balance.micro_batches([lengths[row] for row in own], most_tokens, most_rows=None)
        shares.append([[own[index] for index in group] for group in groups])
    return shares


def imbalance(steps: list[list[int]], dealt: list[Shares]) -> float:
    fullest = mean = 0.0
    for lengths, shares in zip(steps, dealt, strict=True):
        for groups in zip_longest(*shares, fillvalue=[]):
            loads = [sum(lengths[row] for row in group) for group in groups]
            fullest, mean = fullest + max(loads), mean + sum(loads) / len(loads)
    return fullest / mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--rows", type=int, default=128, help="rows a step")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--micro-batch-tokens", type=int, default=4096)
    parser.add_argument("--longest-row", type=int, help="cut longer rows, as tokenizer.max_seq_len does")
    args = parser.parse_args()
    steps = draw_steps(args.steps, args.rows, args.longest_row)
    for name, deal in (("dealt in rounds", in_rounds), ("each rank cuts its own", each_rank_alone)):
        dealt = [deal(lengths, args.ranks, args.micro_batch_tokens) for lengths in steps]
        print(f"{name}: {imbalance(steps, dealt):.3f}")


if __name__ == "__main__":
    main()
