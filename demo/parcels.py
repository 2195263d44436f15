"""Made-up parcel labels with three questions each, whose answers follow a rule that no model can know beforehand.

python demo/parcels.py parcel_labels

A label's colour decides its dock, its shape the carrier, and its letter the shift. Each question lists its four
choices, which are equally frequent. An answer first names what it sees, as in `red, so east`, which a small model
learns much sooner than the choice alone. No combination of colour, shape and letter is in both train.csv and test.csv.
"""

import csv
import random
import sys
from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

DOCKS = {"red": "east", "green": "north", "blue": "west", "yellow": "south"}
CARRIERS = {"circle": "ship", "square": "plane", "triangle": "truck", "cross": "train"}
SHIFTS = {"A": "night", "K": "morning", "R": "evening", "X": "noon"}
QUESTIONS = {
    "Which dock goes with this colour": DOCKS,
    "Which carrier goes with this shape": CARRIERS,
    "Which shift goes with this letter": SHIFTS,
}
_SIDE = 256
# Of the 64 combinations, those whose three places in the tables above add up to these numbers, modulo 4.
_SPLITS = {"train": (0, 1), "test": (2,)}


def draw_label(colour: str, shape: str, letter: str, rng: random.Random) -> Image.Image:
    """Its size, its place and the paper's shade are random."""
    image = Image.new("RGB", (_SIDE, _SIDE), (rng.randint(225, 255),) * 3)
    draw, radius = ImageDraw.Draw(image), rng.randint(60, 75)
    x, y = rng.randint(85, _SIDE - 85), rng.randint(80, 95)
    if shape == "circle":
        draw.circle((x, y), radius, colour)
    elif shape == "cross":
        draw.rectangle((x - radius, y - radius // 3, x + radius, y + radius // 3), colour)
        draw.rectangle((x - radius // 3, y - radius, x + radius // 3, y + radius), colour)
    else:
        draw.regular_polygon((x, y, radius + 8), 4 if shape == "square" else 3, fill=colour)
    draw.text((rng.randint(85, _SIDE - 85), 212), letter, "black", ImageFont.load_default(rng.randint(60, 72)), "mm")
    return image


def with_choices(question: str) -> str:
    *others, last = sorted(QUESTIONS[question].values())
    return f"{question}: {', '.join(others)} or {last}?"


def same_last_word(answer: str, expected: str) -> bool:
    """A score that is fair to the base model, which writes `East.` for `red, so east`."""
    return answer.lower().strip(" .").split()[-1:] == expected.split()[-1:]


def write_parcels(folder: Path, seed: int = 0) -> None:
    (folder / "labels").mkdir(parents=True)
    rng = random.Random(seed)
    for split, sums in _SPLITS.items():
        rows = [("image", "question", "answer")]
        for places in (each for each in product(range(4), repeat=3) if sum(each) % 4 in sums):
            colour, shape, letter = (list(rule)[at] for rule, at in zip(QUESTIONS.values(), places, strict=True))
            name = f"labels/{split}_{len(rows) // len(QUESTIONS):02}.png"
            draw_label(colour, shape, letter, rng).save(folder / name)
            for (question, rule), seen in zip(QUESTIONS.items(), (colour, shape, letter), strict=True):
                rows.append((name, with_choices(question), f"{seen}, so {rule[seen]}"))
        with (folder / f"{split}.csv").open("x", newline="") as file:
            csv.writer(file).writerows(rows)


if __name__ == "__main__":
    if len(sys.argv) != 2 or Path(sys.argv[1]).exists():
        sys.exit("Name a new folder: python demo/parcels.py parcel_labels")
    write_parcels(Path(sys.argv[1]))
