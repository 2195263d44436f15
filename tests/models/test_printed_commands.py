"""What a message advises can be pasted into a shell, whatever characters its paths have."""

import re
import subprocess
from pathlib import Path

from tuner.cli.main import main


def pasted(words):
    """The arguments that a real shell makes of them."""
    printed = subprocess.run(["sh", "-c", f"printf '%s\\n' {words}"], capture_output=True, text=True, check=True)
    return printed.stdout.splitlines()


def test_advice_about_a_run_works_when_pasted(tiny_model, chats, tmp_path, monkeypatch, capsys):
    folder = "my run; it's #1 & $HOME"
    monkeypatch.chdir(tmp_path)

    def refusal(*arguments):
        capsys.readouterr()
        assert main(list(arguments)) == 2
        return capsys.readouterr().err

    train = ["run", f"model.path={tiny_model}", f"dataset.path={chats}", f"output_dir={folder}", "device=cpu"]
    train += ["global_batch_size=2"]
    assert main([*train, "max_steps=1"]) == 0
    changed = [*train, "max_steps=2", "optimizer.lr=0.01"]
    override = re.search("or add (.*) to continue", refusal(*changed))[1]
    assert main([*changed, *pasted(override)]) == 0

    checkpoint = f"{folder}/checkpoints/step_2"
    export = re.search("tune (export .*)", refusal("export", checkpoint, f"{folder} copy.gguf"))[1]
    assert main(pasted(export)) == 0 and Path(f"{folder} copy", "config.json").is_file()
    export = re.search("tune (export .*)", refusal("run", "generate", f"model.path={checkpoint}", "prompt=Hi"))[1]
    assert main(pasted(export)) == 0 and Path("DEST", "config.json").is_file()
