"""Functions from a notebook or a script: what identifies them, and that a job gets them."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import tuner
from tests.support.command import PATIENCE_S
from tuner.config import given_functions
from tuner.config.function_digest import digest_of
from tuner.run.output.function_sources import function_sources

CODE = """
import functools, re
WORDS = {"a", "b", "c"}
TABLE = {}
TABLE["x"] = 1
UNUSED = 1

class Counter:
    def __init__(self, start):
        self.count = start

@functools.cache
def helper(text):
    return helper(text[1:]) if text else len(re.findall("a+", text))

def other():
    return 5

def scaled(by):
    return lambda completions, **kwargs: [by * helper(each) + TABLE["x"] + STATE.count for each in WORDS]

STATE = Counter(0)
reward = scaled(2)
"""
HARMLESS = [("UNUSED = 1", "UNUSED = 2"), ("return 5", "return 6"), ("import f", "# A comment.\n\nimport f")]
CHANGES = [("scaled(2)", "scaled(3)"), ('"a+"', '"b+"'), ('"c"', '"d"'), ('"] = 1', '"] = 2'), ("r(0)", "r(1)")]


def in_a_cell(code, number):
    variables = {"__name__": "__main__"}
    exec(compile(code, f"<cell {number}>", "exec"), variables)
    return digest_of(variables["reward"])


def in_a_module(code, number):
    Path(f"rewards_{number}.py").write_text(code)
    [(_, _, source)] = function_sources(tuner.load_config(model="m", grpo={"rewards": [f"rewards_{number}.reward"]}))
    return source


@pytest.mark.parametrize("identify", [in_a_cell, in_a_module])
def test_a_function_is_identified_by_its_code_and_all_that_it_uses(identify, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    versions = [CODE, *(CODE.replace(*edit) for edit in HARMLESS + CHANGES)]
    first, *others = (identify(code, number) for number, code in enumerate(versions))
    assert [each == first for each in others] == [True] * len(HARMLESS) + [False] * len(CHANGES)


def test_a_function_that_cannot_be_sent_is_refused_by_name():
    lock = threading.Lock()

    def guarded(row):
        with lock:
            return row

    cfg = tuner.load_config(model="m", dataset={"path": "d", "transform": guarded})
    with pytest.raises(tuner.UserError, match=r"guarded_.* cannot be sent to the job's process"):
        given_functions.pack(cfg.tree)


SCRIPT = """
import sys, tuner

KEY = "a secret that the function holds"
calls = []

def add(a: int, b: int) -> int:
    "Add two numbers."
    return a + b

async def marked(completions, mark, **kwargs):
    calls.append(KEY)
    return [mark[0] * len(calls) + index % 2 for index, _ in enumerate(completions)]

result = tuner.train(
    model=sys.argv[1], output_dir="run", device="cpu", global_batch_size=2, nproc_per_node=int(sys.argv[2]),
    dataset={"rows": [{"prompt": f"Row {n}"} for n in range(4)], "transform": lambda row: row | {"mark": 10}},
    tokenizer={"chat_template": "chatml"},
    grpo={"rewards": [marked], "tools": [add], "group_size": 2, "max_new_tokens": 3},
)
print([line["reward/marked"] for line in result.metrics])
"""


@pytest.mark.e2e
@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_job_gets_the_functions_of_a_script_and_stores_none(tiny_model, tmp_path, processes):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", str(tiny_model), str(processes)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [10.5, 20.5]
    assert not any(b"a secret" in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
