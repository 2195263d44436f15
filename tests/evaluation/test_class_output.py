"""Scores by class and by field, in the terminal, the JSON, the card and the report."""

import json
from pathlib import Path

import pytest

from tests.support.cards import PARSER, card
from tuner.config.environment import Environment
from tuner.evaluation.results import Scored, as_json, write_results
from tuner.evaluation.score_tables import print_results
from tuner.run.output.run_folder import RunFolder

RARE = "<i>rare\x1b|secret"
EXPECTED = ["common"] * 32 + [RARE] * 8


@pytest.fixture
def scored(command, tiny_model, chats):
    """Writes into a run's folder what `tune eval` would, for models that gave these answers."""

    def scored(run, expected=EXPECTED, **answers):
        command("run", f"model.path={tiny_model}", f"dataset.path={chats}", f"output_dir={run}", "max_steps=1")
        results = []
        for label, texts in answers.items():
            predictions = [
                {
                    "row": f"line {n}",
                    "prompt": [{"role": "user", "content": f"{n}?"}],
                    "expected": wanted,
                    "answer": text,
                }
                | {"correct": text == wanted, "cut_off": False}
                | {"scores": dict.fromkeys(["exact_match", *["json_match"] * ("{" in wanted)], float(text == wanted))}
                for n, (wanted, text) in enumerate(zip(expected, texts, strict=True))
            ]
            results.append(Scored(label, label, predictions))
        return write_results(RunFolder(Path(run)), "test", "rows", "exact_match", results, Environment()), results

    return scored


def test_accuracy_that_is_only_the_majority_class_shows_everywhere(scored, command, capsys):
    evaluation, results = scored("lazy", base=["Well,"] * 40, final=["common"] * 40)
    print_results(evaluation, results)
    out = capsys.readouterr().out
    lines = [line.split() for line in out.splitlines()]
    assert "Against base, final gains 32 rows and loses 0. The difference is unlikely to be chance (p < 0.001)" in out
    assert "Against always answering common, final gains 0 rows and loses 0. The difference could be chance" in out
    assert ["common", "32", "0", "0"] in lines and "44.4%" in out and "\x1b" not in out
    print_results(evaluation | {"metric": "final_number"}, results)
    assert "always answering common (by exact_match), final" in capsys.readouterr().out

    base, final = json.loads(as_json(evaluation))
    assert (final["exact_match"], final["macro_f1"]) == (0.8, pytest.approx(4 / 9)) and "macro_f1" in final["intervals"]
    assert base["by_class"]["confusion"] == [[0, 0, 32], [0, 0, 8]] and "versus" not in base

    text = card(Path("lazy/final"))
    assert "| `macro_f1` | 0.444 (" in text and "| 2 | 8 | 0 | 0 |" in text and "could be chance (p = 1)" in text
    assert "secret" not in text and "common" not in text and PARSER.render(text).count("<h2>Scores</h2>") == 1

    # The files have the wrong answers first, so the two runs' rows are in different orders.
    scored("good", final=["?", *EXPECTED[1:]])
    report = json.loads(command("report", "lazy", "good", "--json", "-o", "report.html").out)
    _, between = report["row_sets"][0]["comparisons"]
    assert (between["run"], between["against"]["run"]) == ("good", "lazy")
    assert between["scores"]["exact_match"].items() >= {"gained": 8, "lost": 1, "could_be_chance": False}.items()
    page = Path("report.html").read_text()
    assert "majority class" in page and "&lt;i&gt;rare" in page and "<i>rare" not in page and "+17.5 points" in page

    scores = json.loads(Path("good/eval/scores.json").read_text())
    scores["models"][0]["by_class"]["confusion"].pop()
    Path("good/eval/scores.json").write_text(json.dumps(scores))
    assert "scores.json is damaged" in command("report", "good").err


def test_fields_and_many_classes(scored, command, capsys):
    expected = [json.dumps({"secret": f"kind {n % 20}", "n": n}) for n in range(60)]
    print_results(*scored("run", expected, final=[expected[1], *expected[1:]]))
    out = capsys.readouterr().out
    assert "final, by field" in out and "98.3%" in out and "secret" not in card(Path("run/final"))
    command("report", "run")
    assert "Most often confused" in Path("report.html").read_text()
    names = [f"kind {n % 20}" for n in range(60)]
    print_results(*scored("run", names, final=[names[1], *names[1:]]))
    assert ["kind", "0", "kind", "1", "1"] in [line.split() for line in capsys.readouterr().out.splitlines()]
    assert "The first 12 of 20 classes" in card(Path("run/final"))
