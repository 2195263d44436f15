"""The task of `smollm2_135m_tools`: find a colleague's room, which only a tool knows."""

import random
from collections.abc import Iterator
from typing import Any

NAMES = """
Adam Alice Amir Anna Ben Carl Chloe Clara Daniel David Diana Elena Emma Eric Eva Felix Frank George Grace Hannah Helen
Henry Hugo Ian Irene Ivan Jack Jane Julia Karen Kevin Laura Leo Linda Lucy Luke Maria Mark Maya Mia Nina Noah Nora
Oliver Omar Oscar Paul Peter Rachel Raj Rosa Ruth Sam Sara Simon Sofia Tom Victor Yuki Zoe
""".split()  # noqa: SIM905
ROOMS = dict(zip(NAMES, random.Random(0).sample(range(100, 1000), len(NAMES)), strict=True))
QUESTIONS = ["Which room is {} in?", "Where is {}?", "And {}?", "What about {}?", "I need {}'s room."]


def room(name: str) -> int:
    """Look up a room."""
    return ROOMS[name]


def rows() -> Iterator[dict[str, Any]]:
    """A model this small never tries a call that it has not seen, so each conversation opens with one."""
    call = {"type": "function", "function": {"name": "room", "arguments": {"name": "Ben"}}}
    opening = [
        {"role": "user", "content": "Which room is Ben in?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "room", "content": str(ROOMS["Ben"])},
        {"role": "assistant", "content": f"Ben is in room {ROOMS['Ben']}."},
    ]
    for name in NAMES:
        for question in QUESTIONS if name != "Ben" else ():
            asked = {"role": "user", "content": question.format(name)}
            yield {"prompt": [*opening, asked], "answer": ROOMS[name], "person": name}
