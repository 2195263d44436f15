"""Made-up support tickets, each with one right answer, in a CSV file as a spreadsheet saves it.

python demo/tickets.py tickets.csv
"""

import csv
import json
import random
import sys
from pathlib import Path

ROWS = 200

_PROBLEMS = {
    "billing": [
        "I was charged twice for order {order}.",
        "The invoice for order {order} shows the wrong amount.",
        "My card was billed too much on order {order}.",
        "Order {order} has a fee that I never agreed to pay.",
    ],
    "shipping": [
        "Order {order} has still not arrived.",
        "The tracking page for order {order} has not moved in days.",
        "The courier left order {order} at the wrong address.",
        "When will order {order} be delivered?",
    ],
    "repairs": [
        "The lamp from order {order} will not switch on.",
        "The screen in order {order} is cracked.",
        "My kettle, order {order}, stopped working after a week.",
        "The chair from order {order} has a broken leg.",
    ],
}
_PRIORITIES = {
    "high": ["This is urgent!", "I need help right now.", "Please fix this today."],
    "low": ["No rush.", "Whenever you have time.", "It can wait."],
}
_GREETINGS = ["", "Hi. ", "Hello, ", "Good morning. "]


def make_tickets(count: int, seed: int = 0) -> list[tuple[str, str]]:
    """Tickets with their answers. No two share an order number, so a held-out answer cannot be memorised."""
    rng = random.Random(seed)
    tickets = []
    for order in rng.sample(range(1000, 10000), count):
        team, priority = rng.choice(list(_PROBLEMS)), rng.choice(list(_PRIORITIES))
        problem = rng.choice(_PROBLEMS[team]).format(order=order)
        text = f"{rng.choice(_GREETINGS)}{problem} {rng.choice(_PRIORITIES[priority])}"
        tickets.append((text, json.dumps({"team": team, "priority": priority, "order": order})))
    return tickets


def write_tickets(path: Path) -> None:
    """With a byte-order mark, CRLF and doubled quotes, as Excel's "CSV UTF-8" has."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([("Question", "Answer"), *make_tickets(ROWS)])


if __name__ == "__main__":
    if len(sys.argv) != 2 or Path(sys.argv[1]).exists():
        sys.exit("Name a new file: python demo/tickets.py tickets.csv")
    write_tickets(Path(sys.argv[1]))
