"""What `tune report` shows of a run on rewards."""

import html
import json
from pathlib import Path

from tests.evaluation.answering import write_lines

MARKUP = "<script>alert(1)</script>{{7*7}}"


def test_the_page_has_each_reward_and_the_best_and_worst_rollouts_as_text(command):
    logs = Path("run/logs")
    logs.mkdir(parents=True)
    names = ["reward", f"reward/{MARKUP}", "completion_length", "cut_off_share", "entropy", "kl", "no_signal_share"]
    write_lines(logs / "metrics.jsonl", [{"step": 1, **dict.fromkeys(names, 0.5)}])
    call = {"function": {"name": "add", "arguments": {"a": MARKUP}}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": MARKUP}]
    lines = [
        {"step": 1 + row // 4, "row": row, "prompt": MARKUP, "completion": f"{MARKUP} {row}", "reward": reward}
        for row, reward in enumerate([9, -5, 1, None, 1, 0, 2, 0.5])
    ]
    lines[0] |= {"messages": turns, "rewards": {MARKUP: 4, "b": 5}}
    with write_lines(logs / "rollouts.jsonl", lines).open("a") as file:
        file.write('{"step": 3, "ro')

    [run] = json.loads(command("report", "run", "--json", "-o", "page.html").out)["runs"]
    assert {kind: [each["row"] for each in found] for kind, found in run["rollouts"].items()} == {
        "best": [0, 6, 4],
        "worst": [1, 5, 7],
    }
    assert "rollouts.jsonl is damaged at line 9." in run["problems"]
    page = Path("page.html").read_text()
    assert "<script" not in page
    shown = [f"Reward: {MARKUP}", "Tokens in a", "cut off", "Entropy", "KL div", "no signal", f"{MARKUP} 1", 'add({"a"']
    assert all(text in html.unescape(page) for text in shown)
