"""Preference pairs with a rule to learn: of two words, the first is the right answer.

    python demo/pairs.py > pick.jsonl

Any word is as likely to be chosen as rejected, so only a model that reads the prompt can tell the answers apart.
"""

import json
import random
from itertools import permutations

WORDS = (
    "apple river stone cloud tiger piano garden window candle forest bridge pencil orange rabbit castle mirror "
    "ladder basket engine island jacket lemon market needle ocean pepper rocket silver table wagon"
)

if __name__ == "__main__":
    for first, second in random.Random(0).sample(list(permutations(WORDS.split(), 2)), 260):
        print(json.dumps({"prompt": f"Pick one: {first} or {second}?", "chosen": first, "rejected": second}))
