import json
import shutil
import statistics
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import yaml

from tests.run.harness import Job, contents, poison
from tests.support.command import ROOT
from tests.support.scores import write_scores
from tuner.cli.main import main
from tuner.errors import RunError
from tuner.run.publish.eval_scores import record_scores

MARKUP = "<script>alert(1)<img src=x onerror=alert(2)>\"'&amp;{{7*7}}$x^$"


class Page(HTMLParser):
    def __init__(self, path="report.html"):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def trained(tiny_model, chats, tmp_path_factory):
    """Two finished runs, and one that failed. Read-only."""
    folder = tmp_path_factory.mktemp("runs")
    job = Job(tiny_model, chats, folder).plus("dataset_val.fraction=0.2", "max_steps=3", "save_at_end=false")
    job.at(folder / "a").train()
    job.at(folder / "b").train("optimizer.lr=1e-2")
    job.at(folder / "failed").attempt("max_skipped_steps=1", "dataset_val.fraction=0.5", faults=[poison(2)]).ended(
        RunError
    )
    for name, value in (("a", 0.5), ("b", 0.75)):
        write_scores(folder / name, base=0.0, final=value)
        record_scores(folder / name)
    return job


@pytest.fixture
def report(trained, tmp_path, monkeypatch, capsys):
    """Runs the command among copies of those runs, and returns its JSON."""
    monkeypatch.chdir(shutil.copytree(trained.out, tmp_path / "runs"))

    def run(*arguments):
        capsys.readouterr()
        assert main(["report", "--json", *arguments]) == 0
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return run


def test_the_json_compares_what_the_runs_recorded(report, trained):
    found, job = report("a", "b", "./a/"), trained.at(Path("b"))
    assert [run["name"] for run in found["runs"]] == ["a", "b"] and not Path("report.html").exists()
    assert found["differences"] == {"settings": {"optimizer.lr": {"a": 3e-3, "b": 1e-2}}, "inputs": {}}
    assert found["same_rows"] and not found["warnings"]
    run = found["runs"][1]
    assert run["curves"]["loss"] == [[line["step"], line["loss"]] for line in job.lines()]
    assert [step for step, _ in run["curves"]["val_loss"]] == [0, 3]
    assert run["speed"]["tokens_per_second_per_gpu"] == statistics.median(job.column("tokens_per_second_per_gpu"))
    assert run["peak_memory_gib"] == job.summary()["peak_memory_gib"]
    assert run["evaluation"]["models"][1]["scores"]["exact_match"]["value"] == 0.75
    answers = [[each["correct"] for each in row["answers"][1::2]] for row in found["row_sets"][0]["samples"]]
    assert answers == [[False, False], [False, True], [True, True], [True, True]]


def test_no_text_of_an_undeclared_key_is_shown(report):
    settings = yaml.safe_load(Path("b/config.yaml").read_text())
    settings["custom"] = {"login": "typed-password", "gamma": 2}
    settings["dataset"] |= {"_component_": "my.rows", "url": "sql://me:typed-password@host"}
    Path("b/config.yaml").write_text(yaml.safe_dump(settings))
    found = report("a", "b", "--output", "report.html")
    assert "typed-password" not in json.dumps(found) + Path("report.html").read_text()
    assert found["differences"]["settings"]["custom.gamma"] == {"a": None, "b": 2}


def test_runs_scored_on_different_rows_are_flagged(report):
    write_scores(Path("b"), rows_hash="other", final=1.0)
    found = report("a", "b", "failed")
    assert not found["same_rows"] and [each["runs"] for each in found["row_sets"]] == [["a"], ["b"]]
    answers, losses = found["warnings"]
    assert "different rows" in answers and "a versus b" in answers and "a, b versus failed" in losses
    assert "token_hashes.val" in found["differences"]["inputs"]
    assert found["runs"][2]["losses"].keys() & {"initial_val_loss", "val_loss"} == {"initial_val_loss"}


def test_what_tune_eval_scored_is_compared_across_system_prompts(report, trained):
    for name, more in (("a", []), ("b", ["dataset.system_prompt=Be brief."])):
        assert main(["eval", *trained.at(name).overrides("max_new_tokens=2", *more)]) == 0
    found = report("a", "b")
    assert found["same_rows"] and not any(run["problems"] for run in found["runs"])
    assert {len(sample["answers"]) for sample in found["row_sets"][0]["samples"]} == {4}
    assert "| `exact_match` | 0.000 (" in Path("a/final/README.md").read_text()


def test_markup_is_shown_as_text_and_the_page_loads_nothing(report):
    run = Path("a").rename(MARKUP)
    write_scores(run, rows_hash="other", answer=f"answer {MARKUP}", final=0.5)
    predictions = run / "eval" / "final.jsonl"
    predictions.write_text(predictions.read_text().replace("ticket", json.dumps(f"</div>row {MARKUP}")[1:-1]))
    with (run / "config.yaml").open("a") as file:
        print(json.dumps(f"key {MARKUP}") + ": " + json.dumps(f"value {MARKUP}"), file=file)
    with (run / "logs" / "metrics.jsonl").open("a") as file:
        print(json.dumps({"step": 4, "mfu": 0.4321, f"metric {MARKUP}": 1.0}), file=file)
    assert main(["report", MARKUP, "b", "failed"]) == 0
    page = Page()
    for role in ("answer", "</div>row", "key", "value", "metric"):
        assert f"{role} {MARKUP}" in page.text
    assert f"{MARKUP} versus b" in page.text and "43.2%" in page.text and "non-finite loss" in page.text
    assert not {"script", "link", "iframe", "a"} & {tag for tag, _ in page.tags}
    images = [attributes for tag, attributes in page.tags if tag == "img"]
    assert images and all(each.keys() == {"src", "alt"} and each["src"].startswith("data:") for each in images)


def test_damage_is_named_and_the_rest_is_kept(report):
    with Path("a/logs/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "loss": NaN}\n[]\n{"step": 5, "lo')
    Path("a/summary.json").write_text("")
    Path("a/eval/base.jsonl").unlink()
    Path("b/config.yaml").write_text("a: [")
    Path("b/eval/scores.json").write_text('{"models": 3}')
    Path("failed/logs/metrics.jsonl").unlink()
    a, b, failed = report("a", "b", "failed")["runs"]
    assert [problem.split()[0] for problem in a["problems"]] == ["summary.json", "metrics.jsonl", "base.jsonl"]
    assert (a["status"], a["steps"], len(a["curves"]["loss"])) == ("unknown", 4, 3) and "line 5 and 1" in a["problems"][
        1
    ]
    assert b["problems"] == ["config.yaml is damaged.", "scores.json is damaged."]
    assert b["evaluation"]["rows_hash"] == "a1b2"  # the summary's copy
    assert failed["status"] == "failed" and not failed["curves"]
    assert main(["report", "failed"]) == 0 and "metrics.jsonl cannot be read" in Page().text


def test_an_unfinished_run_does_not_show_an_earlier_models_scores(report, trained):
    trained.at(Path("a")).stop_after(1, "max_steps=4")
    write_scores(Path("early"), base=0.25)
    for run, status in zip(report("a", "early")["runs"], ["stopped", "not started"], strict=True):
        assert run["status"] == status and [model["label"] for model in run["evaluation"]["models"]] == ["base"]


def test_what_is_not_a_run_is_refused_and_a_users_file_is_kept(report, capsys):
    Path("report.html").write_text("<p>mine")
    before = contents(Path())
    for arguments, phrase in [
        (["a", "typo"], "typo does not exist"),
        (["a/final"], "Runs near it: a."),
        (["."], "Runs near it: a, b, failed."),
        (["a"], "not a page that tune wrote"),
        (["a", "--output", "b"], "not a page that tune wrote"),
    ]:
        assert main(["report", *arguments]) == 2 and phrase in capsys.readouterr().err
    assert contents(Path()) == before


def test_a_page_replaces_an_earlier_one_and_needs_no_torch(report):
    write_scores(Path("early"), base=0.25)
    report("early", "-o", "pages/r.html")
    code = "from tuner.cli.main import main, sys; main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    arguments = ["report", Path("a").absolute(), "-o", Path("pages/r.html").absolute()]
    subprocess.run([sys.executable, "-c", code, *arguments], cwd=ROOT, check=True)
    assert "Training loss" in Page("pages/r.html").text
