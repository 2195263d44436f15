"""`tuner.train`, `evaluate` and `generate`, against the commands that do the same."""

import json
import os
import runpy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tuner
from tests.support.command import PATIENCE_S, ROOT, wait_until
from tuner.cli.main import main
from tuner.config import bundled
from tuner.errors import Stopped

pytestmark = pytest.mark.e2e  # each call starts a process
SETTINGS = ["device=cpu", "global_batch_size=4", "optimizer.lr=1e-2", "dataset_test.fraction=0.25"]


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def losses(metrics):
    return [line["loss"] for line in metrics]


@pytest.fixture(scope="module")
def job(tiny_model, chats):
    return {"model": tiny_model, "dataset": lines(chats)}


@pytest.fixture(scope="module")
def expected(tiny_model, chats, tmp_path_factory):
    """The losses of `tune run` on the file that the rows come from."""
    folder = tmp_path_factory.mktemp("command")
    assert main(["run", f"model.path={tiny_model}", f"dataset.path={chats}", f"output_dir={folder}", *SETTINGS]) == 0
    return losses(lines(folder / "logs/metrics.jsonl"))


@pytest.fixture(scope="module")
def result(job, tmp_path_factory):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(tuner.train, *SETTINGS, **job, output_dir=tmp_path_factory.mktemp("call")).result()


def test_rows_in_memory_train_as_their_file_does(result, expected):
    assert losses(result.metrics) == expected and len(expected) > 2
    assert result.summary["status"] == "finished"
    assert result.final == result.output_dir / "final" and (result.final / "model.safetensors").is_file()


@pytest.mark.slow
def test_two_processes_give_the_same_losses(job, expected, tmp_path):
    result = tuner.train(*SETTINGS, **job, output_dir=tmp_path, nproc_per_node=2)
    assert losses(result.metrics) == pytest.approx(expected, rel=1e-5)
    assert "FSDP 2" in json.dumps(result.summary["hardware"])


def test_a_finished_run_returns_its_result_and_refuses_other_rows(result, job):
    before = {path: path.stat().st_mtime_ns for path in result.output_dir.rglob("*") if path.suffix and path.is_file()}
    assert tuner.train(*SETTINGS, **job, output_dir=result) == result
    with pytest.raises(tuner.UserError, match="gives other tokens"):
        tuner.train(*SETTINGS, **job | {"dataset": job["dataset"][2:]}, output_dir=result)
    assert {path: path.stat().st_mtime_ns for path in before} == before
    assert len(list(result.output_dir.glob("rows/*"))) == 1


@pytest.mark.slow
def test_a_refusal_on_the_ranks_is_a_user_error(job, tmp_path):
    broken = [*job["dataset"], {"messages": [{"role": "narrator", "content": "Hi"}]}]
    with pytest.raises(tuner.UserError, match=r"line 25.*narrator"):
        tuner.train(**job | {"dataset": broken}, device="cpu", output_dir=tmp_path / "run", nproc_per_node=2)
    assert not list(tmp_path.iterdir())


def test_evaluate_returns_what_the_command_prints(result, tmp_path, capsys):
    moved = result.output_dir.rename(tmp_path / "moved")  # with the rows that were saved in it
    try:
        scores = tuner.evaluate(moved, max_new_tokens=4)
        capsys.readouterr()
        assert main(["eval", str(moved), "--json", "max_new_tokens=4"]) == 0
    finally:
        moved.rename(result)
    printed = capsys.readouterr()
    assert scores == json.loads(printed.out) and "was trained on" not in printed.err
    assert [each["label"] for each in scores] == ["base", "final"]


def test_generate_answers_as_transformers_does(result):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "7 8"}]
    answers = tuner.generate(result, prompts=["12 ${x}", chat], max_new_tokens=5)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(result.final), AutoTokenizer.from_pretrained(result.final)
    for answer, messages in zip(answers, [[{"role": "user", "content": "12 ${x}"}], chat], strict=True):
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert isinstance(answer, tuner.Answer)
        assert answer.tokens == [token for token in tokens.tolist() if token != tokenizer.eos_token_id]


@pytest.mark.slow
def test_a_hung_job_raises_here(job, tmp_path):
    text = bundled.recipes()["full_finetune_distributed"].read_text()
    (tmp_path / "hangs.py").write_text(text.replace("engine.update_weights()", "__import__('time').sleep(600)"))
    with pytest.raises(tuner.RunError, match="step 1 has not ended after"):
        tuner.train(*SETTINGS, **job, recipe=tmp_path / "hangs.py", step_timeout=0.5, output_dir=tmp_path / "run")


def test_a_recipe_that_is_called_directly_is_a_guest_in_the_process(job, expected, tmp_path, monkeypatch):
    train = runpy.run_path(str(bundled.recipes()["full_finetune_distributed"]))["main"]
    cfg = tuner.load_config(*SETTINGS, **job, output_dir=tmp_path)
    finish_step, handler = tuner.Run.finish_step, signal.getsignal(signal.SIGTERM)
    with monkeypatch.context() as patch, pytest.raises(Stopped, match="after step 1"):
        patch.setattr(
            tuner.Run,
            "finish_step",
            lambda run, **line: (signal.raise_signal(signal.SIGTERM), finish_step(run, **line)),
        )
        train(cfg)
    assert signal.getsignal(signal.SIGTERM) is handler
    with ThreadPoolExecutor(1) as thread:
        thread.submit(train, cfg).result()
    assert losses(lines(tmp_path / "logs/metrics.jsonl")) == expected


# With no guard for __main__. The first call waits in step 2 for the test's interrupt.
SCRIPT = """
import gc, json, logging, os, random, signal, sys, threading
import psutil
import tuner

def state():
    log = logging.getLogger("tuner")
    return (
        dict(os.environ), [*sys.path], random.getstate(), threading.enumerate(), psutil.Process().children(),
        [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)],
        gc.isenabled(), gc.get_freeze_count(), [*logging.root.handlers, *log.handlers], log.level, log.propagate,
        logging.root.manager.disable, "torch" in sys.modules,
    )

signal.signal(signal.SIGINT, signal.default_int_handler)
model, chats, *overrides = sys.argv[1:]
job = dict(model=model, dataset=[json.loads(line) for line in open(chats)], recipe="waits.py", output_dir="run")
before = state()
try:
    tuner.train(*overrides, **job)
except KeyboardInterrupt:
    print("saved", *os.listdir("run/checkpoints"))
assert state() == before
result = tuner.train(*overrides, **job)
assert state() == before
print(json.dumps(result.metrics))
"""
WAITING = """\
                if run.step == 2:
                    open("waiting", "w").close()
                    while not run._stop._received:
                        __import__("time").sleep(0.02)
"""


def test_an_interrupted_script_saves_continues_and_keeps_its_process(tiny_model, chats, expected, tmp_path):
    text, anchor = bundled.recipes()["full_finetune_distributed"].read_text(), "                grad_norm = "
    (tmp_path / "waits.py").write_text(text.replace(anchor, WAITING + anchor))
    (tmp_path / "script.py").write_text(SCRIPT)
    script = subprocess.Popen(
        [sys.executable, "script.py", tiny_model, chats, *SETTINGS],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        wait_until((tmp_path / "waiting").exists, script)
        os.killpg(script.pid, signal.SIGINT)  # as a terminal and Jupyter do
        printed, messages = script.communicate(timeout=PATIENCE_S)
    finally:
        script.kill()
    assert script.returncode == 0, messages
    saved, metrics = printed.splitlines()
    assert saved == "saved step_2" and "Stopped after step 2" in messages
    assert losses(json.loads(metrics)) == expected


def test_the_example_notebook_runs_and_shows_a_bar(tiny_model, tmp_path, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(ROOT / "examples/finetune.ipynb", as_version=4)
    parameters = next(cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    parameters.source += f"\nMODEL = {str(tiny_model)!r}\nEPOCHS = 1"
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    NotebookClient(notebook, timeout=PATIENCE_S, resources={"metadata": {"path": tmp_path}}).execute()
    shown = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    steps = len(lines(tmp_path / "runs/notebook/logs/metrics.jsonl"))
    assert f"step {steps}/{steps} |{'█' * 20}| loss" in shown
    assert "\nfinal 0" in shown and "My fridge has stopped working. ->" in shown
