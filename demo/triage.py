"""Made-up support messages, each with the team that it is for, in an Excel workbook. Most are for one team.

python demo/triage.py triage.xlsx
"""

import random
import sys
from pathlib import Path

from openpyxl import Workbook

# How many messages each team gets, and what they say.
_TEAMS = {
    "shipping": (
        110,
        ["My {} has not arrived.", "Where is my {}?", "The {} went to the wrong address.", "Is my {} on its way?"],
    ),
    "billing": (
        45,
        ["I paid twice for the {}.", "The {} cost more than you said.", "Where is the invoice for my {}?"],
    ),
    "repairs": (
        27,
        ["My {} arrived broken.", "The {} has stopped working.", "Can you fix my {}?"],
    ),
    "returns": (
        18,
        ["I want to send the {} back.", "I no longer need the {}.", "Can I swap my {} for another?"],
    ),
}
_PRODUCTS = "lamp kettle chair phone desk radio fan clock oven bike camera heater printer drill mixer tablet"
_GREETINGS = ["", "Hi. ", "Hello. "]


def make_rows(seed: int = 0) -> list[tuple[str, str]]:
    """No message comes twice."""
    rng = random.Random(seed)
    rows = []
    for team, (count, forms) in _TEAMS.items():
        texts = [
            greeting + form.format(each) for form in forms for each in _PRODUCTS.split() for greeting in _GREETINGS
        ]
        rows += [(text, team) for text in rng.sample(texts, count)]
    rng.shuffle(rows)
    return rows


if __name__ == "__main__":
    if len(sys.argv) != 2 or Path(sys.argv[1]).exists():
        sys.exit("Name a new file: python demo/triage.py triage.xlsx")
    workbook = Workbook()
    for row in [("Question", "Answer"), *make_rows()]:
        workbook.worksheets[0].append(row)
    workbook.save(sys.argv[1])
