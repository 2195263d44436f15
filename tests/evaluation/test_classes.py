"""Scores by class and by field, their intervals, and the tests of a difference."""

import json
from itertools import product
from math import comb

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from tests.support.tiers import slow
from tuner.evaluation.classification import are_classes, class_scores, macro_f1_difference
from tuner.evaluation.confidence import share
from tuner.evaluation.extraction import field_scores
from tuner.evaluation.set_scores import score_set
from tuner.evaluation.significance import paired_difference

CLASSES = st.sampled_from(["a", "b", "c", "no class"])
ANSWERS = CLASSES | st.sampled_from(["A", "", "a, I think"])


def their_macro_f1(expected, answers):
    return metrics.f1_score(expected, answers, labels=sorted(set(expected)), average="macro", zero_division=0)


@given(st.lists(st.tuples(CLASSES, ANSWERS), min_size=1, max_size=30))
def test_the_scores_are_scikit_learns(rows):
    expected, answers = map(list, zip(*rows, strict=True))
    found = class_scores(expected, answers)
    names = [each["name"] for each in found["classes"]]
    assert sorted(names) == sorted(set(expected))
    *theirs, support = metrics.precision_recall_fscore_support(expected, answers, labels=names, zero_division=0)
    for score, values in zip(["precision", "recall", "f1"], theirs, strict=True):
        assert [each[score]["value"] for each in found["classes"]] == pytest.approx(values)
        assert all(0 <= (s := each[score])["low"] <= s["value"] <= s["high"] <= 1 for each in found["classes"])
        assert all(each[score]["low"] < each[score]["high"] for each in found["classes"])
    assert [each["rows"] for each in found["classes"]] == support.tolist()
    assert found["macro_f1"]["value"] == pytest.approx(their_macro_f1(expected, answers))
    known = [answer if answer in names else "?" for answer in answers]
    assert found["confusion"] == metrics.confusion_matrix(expected, known, labels=[*names, "?"])[:-1].tolist()
    majority = found["majority"]
    assert majority["accuracy"]["value"] == max(support) / len(rows)
    assert majority["macro_f1"]["value"] == pytest.approx(their_macro_f1(expected, [majority["name"]] * len(rows)))


@pytest.mark.parametrize(("hits", "rows"), [(0, 1), (0, 20), (7, 9), (45, 45)])
def test_a_shares_interval_is_scipys(hits, rows):
    found = share(hits, rows)
    assert (found["low"], found["high"]) == pytest.approx(stats.binomtest(hits, rows).proportion_ci(method="wilson"))


@pytest.mark.parametrize(
    ("shares", "recalls", "rows"),
    [
        ([0.8, 0.15, 0.05], [0.98, 0.8, 0.5], 60),
        *slow(([0.5, 0.5], [0.97, 0.97], 20)),
        *slow(([0.5, 0.5], [0.6, 0.6], 200)),
        *slow(([0.9, 0.1], [0.99, 0.3], 100)),
        *slow(([0.9, 0.1], [0.99, 0.3], 1000)),
        *slow(([0.95, 0.05], [0.9, 0.9], 1000)),
        *slow(([0.1] * 10, [0.8] * 10, 100)),
        *slow(([0.7, 0.1, 0.1, 0.1], [0.99, 0.05, 0.05, 0.05], 80)),
    ],
)
def test_the_intervals_of_f1_hold_the_true_values(shares, recalls, rows):
    """In held-out sets drawn from a known population, in which a mistake names any other class."""
    count, rng = len(shares), np.random.default_rng(0)
    answered = np.where(np.eye(count), np.array(recalls)[:, None], (1 - np.array(recalls))[:, None] / (count - 1))
    cells = np.array(shares)[:, None] * answered
    true = 2 * cells.diagonal() / (cells.sum(0) + cells.sum(1))
    held = []
    for _ in range(500):
        wanted, answers = divmod(rng.choice(count**2, rows, p=cells.ravel()), count)
        if len(set(wanted)) == count:
            found = class_scores(list(map(str, wanted)), list(map(str, answers)))
            rarest = found["classes"][-1]
            pairs = [(found["macro_f1"], true.mean()), (rarest["f1"], true[int(rarest["name"])])]
            held.append([score["low"] <= value <= score["high"] for score, value in pairs])
    assert np.mean(held, axis=0).min() >= 0.9


@pytest.mark.parametrize(("gained", "lost", "chance"), [(0, 0, True), (5, 0, True), (6, 0, False), (9, 21, False)])
def test_right_and_wrong_answers_get_mcnemars_exact_test(gained, lost, chance):
    first, second = [0] * gained + [1] * lost + [1, 0] * 5, [1] * gained + [0] * lost + [1, 0] * 5
    tail = sum(comb(gained + lost, k) for k in range(min(gained, lost) + 1)) / 2 ** (gained + lost)
    assert paired_difference(first, second) == {
        "difference": pytest.approx((gained - lost) / len(first)),
        "p_value": pytest.approx(min(1, 2 * tail)),
        "could_be_chance": chance,
        "gained": gained,
        "lost": lost,
    }


def share_of_swaps(first, second, difference):
    """Of all the ways to swap the two models' results in some rows."""
    swaps = product(*([(a, b), (b, a)] if a != b else [(a, b)] for a, b in zip(first, second, strict=True)))
    sizes = [abs(difference(*zip(*rows, strict=True))) for rows in swaps]
    return np.mean([size >= sizes[0] - 1e-12 for size in sizes])


@pytest.mark.parametrize("second", ["aaabbbccc", "aaabb?ca?", "aaab?ac?b", "aaaaaaaa?", "aaaaaaaaa"])
def test_a_difference_in_macro_f1_is_tested_against_every_swap(second):
    expected, first = list("aaabbbccc"), list("aaaaaaaaa")

    def difference(one, other):
        return their_macro_f1(expected, other) - their_macro_f1(expected, one)

    found = macro_f1_difference(expected, first, list(second))
    assert found["difference"] == pytest.approx(difference(first, list(second)))
    assert found["p_value"] == pytest.approx(share_of_swaps(first, second, difference))


def test_other_scores_are_tested_against_every_swap():
    first, second = [0.1, 0.5, 0.2, 3, 0.7, 0.3, 1, 1], [0.3, 0.4, 0.6, 3.5, 0.9, 0.6, 1, 1.1]
    theirs = share_of_swaps(first, second, lambda one, other: sum(other) - sum(one))
    assert paired_difference(first, second)["p_value"] == pytest.approx(theirs)
    many = np.random.default_rng(0).random(60)
    assert not paired_difference(many, many + 0.01)["could_be_chance"]  # small beside their spread, but in every row


@pytest.mark.parametrize(
    ("expected", "classes"),
    [
        (["yes", "no", "no", "yes"], True),
        ([str(n % 5) for n in range(50)], True),
        ([f"intent {n % 77}" for n in range(300)], True),
        (["ok"] * 9, False),
        (["a", "b", "c", "a"], False),
        ([str(n % 40) for n in range(200)], False),
        (["x" * 101, "y"] * 5, False),
        ([], False),
    ],
)
def test_which_answers_are_classes(expected, classes):
    assert are_classes(expected) == classes


def test_macro_f1_can_be_asked_for_and_json_is_scored_by_field():
    def predictions(texts, **scores):
        return [{"expected": text, "answer": text, "scores": {"exact_match": 1.0, **scores}} for text in texts]

    assert "by_class" not in score_set(predictions("abc"), "exact_match")
    assert score_set(predictions("abc"), "macro_f1")["scores"]["macro_f1"]["value"] == 1
    assert score_set(predictions("abab", macro_f1=0.5), "macro_f1")["scores"]["macro_f1"]["value"] == 0.5  # the user's
    found = score_set(predictions(['{"a": 1}', '{"a": 2}'] * 2, json_match=1.0), "exact_match")
    assert "by_class" not in found and list(found["by_field"]) == ["a"]


def test_fields():
    rows = [
        ({"team": "a", "to": {"zip": 1}}, 'Sure: {"team": "a", "to": {"zip": 1.0}}'),
        ({"team": "a", "to": {"zip": 2}}, '{"team": "b", "to": {"zip": "2"}}'),  # a wrong value
        ({"team": "b", "to": {"zip": 3}}, "no JSON"),  # one left out
        ({"team": "b", "to": {"zip": None}}, '{"team": "b", "to": {"zip": 4}}'),  # two made up
        ({"team": "a"}, '{"team": ["a"], "to": {"zip": 5}}'),
        ({"team": "a"}, '{"team": "a", "other": 1}'),
    ]
    found = field_scores([json.dumps(wanted) for wanted, _ in rows], [answer for _, answer in rows])
    assert list(found) == ["team", "to.zip"] and "by_class" not in found["to.zip"]
    assert [found["to.zip"][name]["value"] for name in ("precision", "recall", "f1")] == [1 / 4, 1 / 3, 2 / 7]
    by_class = found["team"]["by_class"]
    assert by_class["confusion"] == [[2, 1, 1], [0, 1, 1]]
    assert by_class["macro_f1"]["value"] == pytest.approx(their_macro_f1(list("aabbaa"), list("ab?b?a")))


def test_a_field_that_is_rightly_never_filled_does_not_score_zero():
    expected = ['{"to": null, "note": null}', '{"to": {"zip": 1}, "note": null}']
    assert list(field_scores(expected, expected)) == ["to.zip"]
    made_up = field_scores(expected, ['{"note": "x"}', expected[1]])["note"]["precision"]
    assert (made_up["value"], made_up["rows"]) == (0, 1)
