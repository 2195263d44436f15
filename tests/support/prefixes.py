"""Rows that begin alike."""

import numpy as np

from tuner.core.batch import Row, TokenSequence


def branching_steps():
    """A long common beginning, two branches of it, a repeated row, a row inside another, a pack and a stranger."""
    rng = np.random.default_rng(0)

    def step(first):
        trunk, left, right, *ends = (rng.integers(0, 259, length) for length in (17, 5, 3, 4, 7, 2, 6, 9))
        tails = [[left, ends[0]], [left, ends[1]], [right, ends[2]], [left, ends[0]], [left], [ends[3]], [right]]
        texts = [*(np.concatenate([trunk, *tail]) for tail in tails), ends[4]]
        sequences = [TokenSequence(first + n, text, rng.random(len(text)) < 0.5) for n, text in enumerate(texts)]
        return [Row(first + n, [each]) for n, each in enumerate(sequences[:6])] + [Row(first + 6, sequences[6:])]

    return [step(0), step(8)]


def alike(count, common, own, trained_from):
    rng = np.random.default_rng(0)
    prefix, trained = rng.integers(0, 259, common), np.arange(common + own) >= trained_from
    return [Row(n, [TokenSequence(n, np.append(prefix, rng.integers(0, 259, own)), trained)]) for n in range(count)]
