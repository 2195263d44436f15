"""The task of `smollm2_135m_grpo`: say where a traveller changed planes."""

import random
from collections.abc import Iterator
from typing import Any

CITIES = ["Berlin", "Cairo", "Delhi", "Dublin", "Lagos", "Lima", "Madrid", "Oslo", "Paris", "Rome", "Seoul", "Tokyo"]
PEOPLE = ["Anna", "Ben", "Ivan", "Lucy", "Maria", "Omar", "Sara", "Tom"]
ROUTES = ["from {start} to {end} via {stop}", "from {start} via {stop} to {end}", "to {end} from {start} via {stop}"]
MOST_WORDS = 6


def rows(count: int = 1000) -> Iterator[dict[str, str]]:
    rng = random.Random(0)
    for _ in range(count):
        person, (start, stop, end) = rng.choice(PEOPLE), rng.sample(CITIES, 3)
        route = rng.choice(ROUTES).format(start=start, stop=stop, end=end)
        yield {"prompt": f"{person} flew {route}. Where did {person} change planes?", "city": stop}


def right_city(completions: list[str], city: list[str], **kwargs: Any) -> list[float]:
    """1 for naming the right city and no other, so that repeating the route earns nothing.

    A longer answer gets half. Otherwise the model learns to name the city and then ramble until it is cut off.
    """
    rewards = []
    for completion, right in zip(completions, city, strict=True):
        named = [each for each in CITIES if each in completion]
        is_brief = len(completion.split()) <= MOST_WORDS
        rewards.append(0.0 if named != [right] else 1.0 if is_brief else 0.5)
    return rewards
