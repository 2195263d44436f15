"""Which runs are ranked, and by what."""

import json

import pytest
import yaml

from tests.support.scores import write_scores
from tuner.evaluation.report.ranking import rank_sweep
from tuner.run.output.sweep_folder import SweepFolder, SweepRun

INPUTS = {"recipe": {"bundled": "dpo"}, "model": {"sha256": "m"}, "token_hashes": {"val": "v"}}
OTHER_TOKENS, OTHER_MODEL = {"token_hashes": {"val": "w"}}, {"model": {"sha256": "n"}}


@pytest.fixture
def ranking(tmp_path):
    """Of finished runs a, b, ..., each given as its scores, its settings and its inputs."""

    def ranking(*runs):
        names = "abcd"[: len(runs)]
        for name, (scores, settings, inputs) in zip(names, runs, strict=True):
            (tmp_path / name).mkdir(exist_ok=True)
            summary = {"status": "finished", "steps": 1, "total_steps": 1, "scores": scores, "inputs": INPUTS | inputs}
            (tmp_path / name / "summary.json").write_text(json.dumps(summary))
            (tmp_path / name / "run.json").write_text('{"tune_run": "x"}')
            (tmp_path / name / "config.yaml").write_text(yaml.safe_dump(settings))
        SweepFolder(tmp_path).write_runs(SweepRun(name, {"seed": name}) for name in names)
        found = rank_sweep(SweepFolder(tmp_path))
        return [(run["name"], run["rank"]) for run in found["runs"]], found["note"]

    return ranking


def test_by_validation_and_never_by_the_test_rows(ranking, tmp_path):
    write_scores(tmp_path / "a", final=1.0)
    order, note = ranking(
        ({"val_loss": 2.0, "test_loss": 0.1}, {"seed": 1}, {}),
        ({"val_loss": 1.0, "test_loss": 9.0}, {"seed": 2}, OTHER_MODEL),
        ({"val_loss": 3.0, "best_val_loss": 0.5}, {"seed": 3}, {}),
        ({"val_loss": 1.0}, {"seed": 4, "epochs": 3}, {}),
    )
    assert order == [("c", 1), ("b", 2), ("d", 2), ("a", 4)]
    assert note == "Ranked by val_loss, lowest first. Besides the varied keys, the runs differ in epochs."


@pytest.mark.parametrize(
    ("settings", "inputs", "cause"),
    [
        ({"dpo": {"beta": 0.5}}, {}, "dpo.beta"),
        ({"dpo": {"beta": 0.1, "loss": "ipo"}}, {}, "dpo.loss"),
        ({"kd_ratio": 0.9}, {}, "kd_ratio"),
        ({"grpo": {"beta": 0.1}}, {}, "grpo.beta"),
        ({}, OTHER_TOKENS, "the validation tokens"),
        ({}, OTHER_MODEL, "the reference model"),
        ({}, {"teacher": {"sha256": "t"}}, "the teacher"),
        ({"custom": {"smoothing": 0.1}}, {"recipe": {"code": "c"}}, "custom.smoothing"),
    ],
)
def test_losses_that_do_not_compare_are_not_ranked(ranking, settings, inputs, cause):
    usual = {"dpo": {"beta": 0.1}}
    order, note = ranking(({"val_loss": 2.0}, usual, {}), ({"val_loss": 1.0}, usual | settings, inputs))
    assert order == [("a", None), ("b", None)] and "not ranked" in note and cause in note


def test_runs_are_ranked_within_the_groups_that_compare(ranking):
    order, note = ranking(*(({"val_loss": 9.0 - n}, {}, OTHER_TOKENS if n % 2 else {}) for n in range(4)))
    assert order == [("c", 1), ("a", 2), ("d", 1), ("b", 2)] and "only within each group" in note


@pytest.mark.parametrize(
    ("measure", "values", "settings"),
    [
        ("val_reward_accuracy", [0.6, 0.9], [{"dpo": {"beta": 0.1}}, {"dpo": {"beta": 0.5}}]),
        ("val_ce_loss", [0.9, 0.6], [{"kd_ratio": 0.1}, {"kd_ratio": 0.9}]),
    ],
)
def test_another_measure_ranks_them_where_it_compares(ranking, measure, values, settings):
    order, note = ranking(*(({"val_loss": n, measure: values[n]}, settings[n], {}) for n in range(2)))
    assert order == [("b", 1), ("a", 2)] and note.startswith(f"Ranked by {measure}") and "do not compare" in note


def test_rewards_compare_across_tokenizers_but_not_across_reward_functions(ranking):
    def run(reward, inputs, **grpo):
        return {"val_reward": reward, "val_loss": -reward}, {"grpo": {"rewards": ["f"]} | grpo}, inputs

    assert ranking(run(0.2, {}), run(0.7, OTHER_TOKENS, beta=0.1))[0] == [("b", 1), ("a", 2)]
    order, note = ranking(run(0.2, {}), run(0.7, {}, reward_weights=[5]))
    assert order == [("a", None), ("b", None)] and "rewards do not compare" in note


@pytest.mark.parametrize(("split", "order"), [("val", [("b", 1), ("a", 2)]), ("test", [("a", None), ("b", None)])])
def test_scored_answers_rank_them_only_on_the_validation_rows(ranking, tmp_path, split, order):
    for name, value in (("a", 0.25), ("b", 0.75)):
        write_scores(tmp_path / name, final=value)
        scores = tmp_path / name / "eval/scores.json"
        scores.write_text(json.dumps(json.loads(scores.read_text()) | {"split": split}))
    assert ranking(({"val_loss": 1.0}, {}, {}), ({"val_loss": 2.0}, {}, OTHER_TOKENS))[0] == order
