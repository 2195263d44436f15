"""A few cases in which every two values meet."""

import random
from itertools import combinations


def pairs_in(case):
    return set(combinations(enumerate(case), 2))


def pairwise(cases, given=(), seed=0):
    """Some of `cases`, which hold every pair of values that any of them holds and that no `given` case does."""
    candidates = {case: pairs_in(case) for case in random.Random(seed).sample(cases, len(cases))}
    uncovered = set().union(*candidates.values()).difference(*map(pairs_in, given))
    chosen = []
    while uncovered:
        chosen.append(max(candidates, key=lambda case: len(candidates[case] & uncovered)))
        uncovered -= candidates.pop(chosen[-1])
    return sorted(chosen)
