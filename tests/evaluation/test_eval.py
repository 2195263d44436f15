"""`tune eval` on runs that have learnt something."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from tests.evaluation.answering import asked, read_lines, their_answers, write_lines
from tests.support.command import tune
from tests.support.tiny import make_model, write_tokenizer
from tuner.cli.main import main
from tuner.config import load_config
from tuner.data.notes import describe_places
from tuner.data.preparation import read_data
from tuner.evaluation.questions import read_questions
from tuner.models.hub import find_model


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run that has learnt to say `ok`, which is right for three rows in four."""
    folder = tmp_path_factory.mktemp("trained")
    make_model(folder / "model", num_hidden_layers=1)
    with (folder / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [(f"{n}, é", "ok" if n % 4 else "\x1b[1m<b>"[n % 8 :][:1] + str(n), n % 4) for n in range(60)]
        csv.writer(file).writerows([("Question", "Answer", "Kind"), *rows])
    settings = [f"model.path={folder}/model", f"dataset.path={folder}/rows.csv", f"output_dir={folder}/run"]
    settings += ["dataset.system_prompt=S", "dataset_test.fraction=0.3", "dataset_val.fraction=0.1"]
    assert main(["run", *settings, "global_batch_size=8", "epochs=3", "optimizer.lr=2e-2", "max_new_tokens=6"]) == 0
    return folder


@pytest.fixture
def evaluate(command, trained):
    return lambda *words, **options: command("eval", "--config", trained / "run/config.yaml", *words, **options)


def predictions(output_dir, name):
    return read_lines((Path(output_dir) / "eval" / f"{name}.jsonl").read_text())


def test_base_against_final(evaluate, trained):
    base, final = json.loads(evaluate("--json").out)
    scores = json.loads((trained / "run/eval/scores.json").read_text())
    assert (scores["split"], scores["metric"]) == ("test", "exact_match")
    for printed, stored, folder in zip([base, final], scores["models"], ["model", "run/final"], strict=True):
        rows = read_lines((trained / "run/eval" / stored["predictions"]).read_text())
        assert all(row["prompt"][0] == {"role": "system", "content": "S"} for row in rows)
        assert [row["answer"] for row in rows] == their_answers(trained / folder, [row["prompt"] for row in rows], 6)
        right = [row["answer"] == row["expected"] for row in rows]
        assert [row["correct"] for row in rows] == right == sorted(right)
        assert (printed["model"], printed["rows"]) == (str(trained / folder), len(rows))
        assert printed["exact_match"] == stored["scores"]["exact_match"]["value"] == sum(right) / len(rows)
    assert base["exact_match"] == 0 and 0.5 < final["exact_match"] < 1
    assert json.loads((trained / "run/summary.json").read_text())["scores"]["eval_exact_match"] == final["exact_match"]


@pytest.mark.parametrize(
    ("split", "settings"), [("test", []), ("val", ["dataset_test=null", "dataset.group_by=Answer"])]
)
def test_the_rows_are_those_that_the_run_held_out(trained, split, settings):
    cfg = load_config(trained / "run/config.yaml", [*settings, "dataset_val.fraction=0.4"])
    (held,) = read_data(cfg, find_model(cfg.model)).splits[split].selections
    places = [describe_places([place], held.corpus.files) for place in held.corpus.places(held.examples)]
    assert [question.prompt.row for question in read_questions(cfg)] == places


def test_the_gate_judges_the_finetuned_model(evaluate):
    out = evaluate("--fail-below", "50%").out
    assert "exact_match" in out and "final is wrong on" in out and "\x1b" not in out
    failed = evaluate("--fail-below", "0.99", "--json", status=1)
    assert "--fail-below is 0.99" in failed.err and len(json.loads(failed.out)) == 2
    assert "has exact_match 0," in evaluate("--model", "base", "--fail-below", "0.1", status=1).err


def test_a_row_that_is_not_answered_counts_as_wrong(command, trained):
    write_lines(Path("held.jsonl"), [{"prompt": text, "completion": "ok"} for text in ["101, é", *["x" * 600] * 3]])
    words = [f"model.path={trained}/run/final", "dataset_test.path=held.jsonl", "output_dir=out", "--model", "base"]
    (scored,) = json.loads(command("eval", *words, "--fail-below", "0.9", "--json", status=1).out)
    assert (scored["rows"], scored["unanswered"], scored["exact_match"]) == (4, 3, 0.25)


@pytest.mark.parametrize("words", [["limit=2"], ["--model", "base"]])
def test_a_partial_evaluation_replaces_and_publishes_nothing(evaluate, trained, words):
    def files():
        return {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.parent.name != "partial"}

    run = trained / "run"
    evaluate()
    before = files()
    printed = json.loads(evaluate(*words, "--json").out)
    assert files() == before
    assert len(read_lines((run / "eval/partial/base.jsonl").read_text())) == printed[0]["rows"]


def test_an_adapter_whose_base_has_changed_is_refused(command, trained):
    shutil.copytree(trained / "model", "model")
    settings = ["model.path=model", f"dataset.path={trained}/rows.csv", "output_dir=run", "dataset_test.fraction=0.1"]
    command("run", *settings, "lora.rank=2", "save_adapter_weights_only=true", "max_steps=1", "max_new_tokens=2")
    command("eval", "run")
    shutil.copy(trained / "run/final/model.safetensors", "model")
    ask = ["prompt=Hi", "max_new_tokens=2"]
    for words in (["eval", "run"], ["run", "generate", "model.path=run/final", *ask]):
        assert "trained on other weights than" in command(*words, status=2).err
    command("run", "generate", "model.path=model", "lora.adapter=run/final/adapter", *ask)


def test_a_changed_model_is_not_scored_as_the_base(evaluate, trained):
    shutil.copytree(trained / "run/final", "other")
    assert "not that run's base" in evaluate("model.path=other", status=2).err


@pytest.mark.slow
def test_two_processes_with_tp(evaluate, trained):
    alone, expected = json.loads(evaluate("--json").out), predictions(trained / "run", "base")
    words = ["--config", trained / "run/config.yaml", "tensor_parallel_dim=2", "--json", "--fail-below", "0.99"]
    ended = tune("eval", "--standalone", "--nproc_per_node", 2, *words, status=1)
    assert json.loads(ended.stdout) == alone and predictions(trained / "run", "base") == expected
    assert ended.stderr.count("error:") == 1 and "TP 2" in ended.stderr


def test_a_config_for_many_processes_scores_on_one(command, trained):
    Path("big.yaml").write_text(
        f"extends: {trained}/run/config.yaml\ntensor_parallel_dim: 2\npipeline_parallel_dim: 4\n"
    )
    ended = command("eval", "--config", "big.yaml", "--json", "limit=2")
    assert [model["rows"] for model in json.loads(ended.out)] == [2, 2] and "--nproc_per_node 2" in ended.err


def test_the_users_scorer(evaluate, trained):
    Path("mine.py").write_text(
        "def judge(answer, expected, row):\n"
        "    print(answer)\n"
        "    return {'kind': row['Kind'] != '0', 'length': len(answer), 'never': None}\n"
        "def brittle(answer, expected): return 1 / (answer == expected)\n"
        "def wordy(answer, expected): return 'good'\n"
        "def silent(answer, expected): answer == expected\n"
    )
    (final,) = json.loads(evaluate("eval.scorer=mine.judge", "--model", "final", "--json").out)
    assert (final["metric"], final["kind"], final["length"]) == (
        "kind",
        final["exact_match"],
        2,
    ) and "never" not in final
    assert "ZeroDivisionError" in evaluate("eval.scorer=mine.brittle", status=2).err
    assert "returned 'good'" in evaluate("eval.scorer=mine.wordy", status=2).err
    assert "returned no score" in evaluate("eval.scorer=mine.silent", status=2).err


def test_a_runs_folder_stands_for_its_config(command, trained):
    shutil.copytree(trained / "run", "moved, run")
    (final,) = json.loads(command("eval", "moved, run", "--model", "final", "--json", "limit=1").out)
    assert (final["model"], final["rows"]) == ("moved, run/final", 1)
    both = json.loads(command("eval", "moved, run", trained / "run", "--model", "final", "--json", "limit=1").out)
    assert [each["model"] for each in both] == ["moved, run/final", f"{trained}/run/final"]
    assert "--model final --model" in command("eval", "moved, run", "--config", "a.yaml", status=2).err
    assert "not a run's folder" in command("eval", trained / "model", status=2).err
    assert "tune export" in command("eval", "moved, run", "--model", *Path().glob("*/checkpoints/step_*"), status=2).err


def test_settings_that_are_not_the_runs_are_named(evaluate, trained):
    shutil.copytree(trained / "model", "other")
    shutil.copy(trained / "rows.csv", "other.csv")
    messages = evaluate("model.path=other", "dataset.path=other.csv", "limit=1").err
    assert f"started from {trained}/model" in messages and f"was trained on {trained}/rows.csv" in messages
    whole = ["dataset_test.fraction=null", f"dataset_test.path={trained}/rows.csv", "limit=1"]
    assert "scored apart" in evaluate(*whole).err
    assert "warning" not in evaluate("limit=1").err


def test_a_file_of_held_out_rows_and_the_models_own_prompt(command, trained):
    turns = [
        *asked("21, é"),
        {"role": "assistant", "content": "ok"},
        *asked("2"),
        {"role": "assistant", "content": "no"},
    ]
    write_lines(Path("held.jsonl"), [{"messages": turns}, {"prompt": "x" * 600, "completion": "ok"}, {"text": "Prose"}])
    Path("out/eval").mkdir(parents=True)
    Path("out/eval/base.jsonl").write_text("mine")
    words = [
        "eval",
        f"model.path={trained}/run/final",
        "dataset_test.path=held.jsonl",
        "output_dir=out",
        "eval.turns=all",
    ]
    messages = command(*words).err
    assert "held.jsonl, line 2: The prompt has" in messages and "no answer to compare with" in messages
    rows = predictions("out", "base-2") + predictions("out", "trained/base")  # the first answer was trained
    assert [(row["row"], row["correct"]) for row in rows] == [
        ("held.jsonl, line 1, answer 2", False),
        ("held.jsonl, line 2", False),
        ("held.jsonl, line 1, answer 1", True),
    ]
    assert rows[2]["prompt"] == asked("21, é", "S") and Path("out/eval/base.jsonl").read_text() == "mine"
    command(*words, "dataset.system_prompt=T")
    assert predictions("out", "trained/base")[-1]["prompt"][0]["content"] == "T"


@pytest.mark.parametrize("template", [None, "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"])
def test_an_adapter_whose_base_lacks_the_runs_tokens(command, trained, template):
    model = Path(shutil.copytree(trained / "model", "model"))
    write_tokenizer(model, chat_template=template)
    settings = ["model.path=model", f"dataset.path={trained}/rows.csv", "output_dir=run", "dataset_test.fraction=0.1"]
    settings += ["tokenizer.chat_template=llama3", "tokenizer.add_tokens=[<a>,<b>,<c>]", "max_new_tokens=5"]
    settings += ["lora.rank=4", "optimizer.lr=2e-2", "max_steps=2", "lora.quantize_base=true"]
    assert "only the base model" in command("eval", *settings).err
    command("run", *settings)
    messages = command("eval", *settings, "--model", "base", "--model", "final", "--model", "run/final/adapter").err
    assert ("in its own chat template" in messages) == bool(template)
    base, final, adapter = (predictions("run", name) for name in ("base", "final", "adapter"))
    llama3 = Path("run/final/chat_template.jinja").read_text()
    expected = [their_answers("run/final", [row["prompt"]], 5, template=llama3)[0] for row in final]
    assert adapter == final and [row["answer"] for row in final] == [
        text.split("<|eot_id|>")[0].strip() for text in expected
    ]
    if template:
        texts = their_answers(model, [row["prompt"] for row in base], 5, template=template)
        assert [row["answer"] for row in base] == [text.split("<|endoftext|>")[0].strip() for text in texts]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["dataset_test=null", "dataset_val=null"], "holds no rows out"),
        (["eval.metric=" + "x" * 300], "these rows do not have"),
        (["eval.metric=exact_mach"], "Did you mean exact_match?"),
        (["--fail-below", "80"], "Write 0.8, or 80%"),
        (["--fail-below", "nan"], "is not a score"),
        (["--model", "./nowhere"], "--model is ./nowhere, but there is no such folder"),
        (["--model", "best"], "there is no"),
        (["--model", "final", "--model", "final"], "twice"),
        (["output_dir=new", "--fail-below", "0.5"], "no final/"),
        (["tokenizer.max_seq_len=4"], "No held-out row can be asked"),
    ],
)
def test_refusals(evaluate, words, message):
    assert message in evaluate(*words, status=2).err
    assert not list(Path().iterdir())
