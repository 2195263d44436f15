"""Shell completion, asked for as bash asks for it."""

import os
import shlex
import subprocess
import sys

import pytest

from tests.support.tiers import slow

ASK = """
eval "$(tune completion bash)"
COMP_LINE=$1 COMP_POINT=${#1} COMP_TYPE=9
function=$(complete -p tune | sed -E 's/.*-F ([^ ]+).*/\\1/')
"$function" tune
printf '%s\\n' "${COMPREPLY[@]}"
"""


@pytest.fixture
def completed(tmp_path):
    program = tmp_path / "bin" / "tune"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m tuner "$@"\n')
    program.chmod(0o755)
    (tmp_path / "bin" / "torch.py").write_text("raise SystemExit('completion must answer without torch')")
    (tmp_path / "rows.csv").touch()
    (tmp_path / "mine.yaml").touch()
    python_path = os.pathsep.join(filter(None, [str(program.parent), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PATH": f"{program.parent}:{os.environ['PATH']}", "PYTHONPATH": python_path}

    def ask(line):
        done = subprocess.run(["bash", "-c", ASK, "bash", line], cwd=tmp_path, env=variables, capture_output=True)
        return {word.rpartition("=")[2] or word for word in done.stdout.decode().split()}

    return ask


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("tune v", {"validate", "verify"}),
        ("tune run --nproc_per_node 2 full", {"full_finetune_distributed"}),
        ("tune run --config small_d", {"small_data", "small_data_lora"}),
        ("tune run --config small_data optimizer.l", {"optimizer.lr="}),
        *slow(
            ("tune run dpo --config mi", {"mine.yaml", "mistral7b"}),
            ("tune run dtype=", {"auto", "fp32", "bf16", "mixed"}),
            ("tune data dataset.path=ro", {"rows.csv"}),
            ("tune cat small_data teach", {"teacher.path=", "teacher.revision="}),
            ("tune plan --nnod", {"--nnodes"}),
            ("tune cp slu", {"slurm"}),
            ("tune report ro", {"rows.csv"}),
        ),
    ],
)
def test_bash_completes_commands_recipes_configs_and_keys(completed, line, expected):
    assert completed(line) == expected
