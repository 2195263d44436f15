"""The task of `smollm2_135m_grpo`: say where a traveller changed planes."""

import random
from collections.abc import Iterator
from typing import Any

CITIES = ["Berlin", "Cairo", "Delhi", "Dublin", "Lagos", "Lima", "Madrid", "Oslo", "Paris", "Rome", "Seoul", "Tokyo"]
PEOPLE = ["Anna", "Ben", "Ivan", "Lucy", "Maria", "Omar", "Sara", "Tom"]
ROUTES = ["from {start} to {end} via {stop}", "from {start} via {stop} to {end}", "to {end} from {start} via {stop}"]


def rows(count: int = 1000) -> Iterator[dict[str, str]]:
    rng = random.Random(0)
    for _ in range(count):
        person, (start, stop, end) = rng.choice(PEOPLE), rng.sample(CITIES, 3)
        route = rng.choice(ROUTES).format(start=start, stop=stop, end=end)
        yield {"prompt": f"{person} flew {route}. Where did {person} change planes?", "city": stop}


def right_city(completions: list[str], city: list[str], **kwargs: Any) -> list[float]:
    """1 for naming the right city and no other, so that repeating the route earns nothing."""
    named = [[each for each in CITIES if each in completion] for completion in completions]
    return [float(found == [right]) for found, right in zip(named, city, strict=True)]
