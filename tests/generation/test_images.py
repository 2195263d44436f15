"""Prompts with pictures, for each family and layout, against transformers' `generate`."""

import random
from dataclasses import replace
from functools import cache

import pytest
import torch

from tests.evaluation.answering import their_tokens
from tests.generation.traces import trace_in_place_of_graphs
from tests.models import vision_zoo, zoo
from tests.models.vision_zoo import WITH_TOWER, image_inputs, sequence_of, store_of
from tests.support.layouts import settings_of
from tests.support.parity import on_layout, with_engine
from tests.support.tiers import quick_of, slow
from tuner.generation import prompt_tree
from tuner.generation.completions import generate, sampling_session
from tuner.generation.request import Request
from tuner.generation.sampling import Sampling

OPENING, QUESTION, OTHER, THIRD = (random.Random(n).choices(range(256), k=k) for n, k in enumerate((3, 4, 6, 2)))
PROMPTS = [
    (OPENING, 0, QUESTION),
    (OPENING, 2, QUESTION),  # the same tokens, and another picture
    (OPENING, 0, OTHER),  # the same picture, and another question
    (OPENING, 1, THIRD, 0, QUESTION),
    (OPENING, OTHER),
    (OPENING, 0, THIRD),
]
ENDS, MOST = [vision_zoo.IMAGE], 6  # transformers would take a placeholder that it draws for a picture's
QUICK = ("qwen3.5", "gemma3")  # positions by row and column, with a recurrence; and attention within a picture


def requests_for(store):
    sequences = [sequence_of(store, row, *parts) for row, parts in enumerate(PROMPTS)]
    return [Request(each.id, each.tokens.tolist(), MOST, ENDS, images=each.images) for each in sequences]


def scored(tokens, log_probs):
    """A tiny model may say the same about any picture, so its log-probabilities are compared too."""
    return [*tokens, *log_probs[: len(tokens)]]


def answers(folder, settings="", **limits):
    """Both turns' answers, and how often a picture was encoded. The second turn begins with the first's tokens."""
    store = store_of(folder)

    def two_turns(engine):
        def turn(requests):
            return generate(engine.stages, requests, Sampling(), **{"max_batch_tokens": 99} | limits)

        with pytest.MonkeyPatch.context() as patch, sampling_session(engine.stages):
            patch.setattr(prompt_tree, "FEWEST_SPARED_TOKENS", 1)  # these pictures are that small
            first = turn(requests := requests_for(store))
            later = zip(requests, first, strict=True)
            second = turn([replace(each, prompt=each.prompt + done.text_tokens + THIRD) for each, done in later])
        return [scored(each.text_tokens, each.log_probs) for each in first + second]

    return with_engine(folder, settings, two_turns, **WITH_TOWER), store.encoded


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    @cache
    def case(name):
        folder = vision_zoo.make(tmp_path_factory.mktemp(name), name)
        model, store = zoo.load(folder), store_of(folder)

        @torch.no_grad()
        def answer(*parts):
            prompt = sequence_of(store, 0, *parts)
            said = their_tokens(model, prompt.tokens.tolist(), MOST, ENDS, **image_inputs(prompt))
            whole = sequence_of(store, 0, *parts, said)
            logits = model(torch.tensor(whole.tokens)[None], **image_inputs(whole)).logits[0, len(prompt.tokens) - 1 :]
            return said, logits.log_softmax(-1)[range(len(said)), said].tolist()

        first = [answer(*parts) for parts in PROMPTS]
        second = [answer(*parts, said + THIRD) for parts, (said, _) in zip(PROMPTS, first, strict=True)]
        expected = [pytest.approx(scored(*each), abs=5e-5, rel=0) for each in first + second]
        assert scored(*first[1]) != expected[0]
        return folder, expected

    return case


@pytest.mark.parametrize("name", quick_of(vision_zoo.MODELS, QUICK))
def test_greedy_answers_are_transformers(name, case):
    folder, expected = case(name)
    assert answers(folder)[0] == expected
    # Slots are refilled, and a pass would end inside each picture.
    assert answers(folder, max_batch_tokens=2, max_batch_size=2)[0] == expected


def test_questions_about_a_picture_share_it(case):
    """With a pass for each token and no cache of features, only sharing spares the tower."""
    folder, expected = case("gemma3")
    assert answers(folder, max_batch_tokens=1) == (expected, 4)  # of the 6 that the prompts hold


@pytest.mark.parametrize("name", ["qwen3.5", *slow("qwen3-vl", "gemma4")])
def test_replayed_steps_keep_the_positions_after_a_picture(name, case, monkeypatch, caplog):
    captures, (folder, expected) = trace_in_place_of_graphs(monkeypatch), case(name)
    assert answers(folder, max_batch_size=4)[0] == expected
    assert captures and "CUDA graph" not in caplog.text


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("gemma3", "tp2 sp"),
        *slow(
            ("qwen3-vl", "tp2 sp pp2"), ("qwen3.5", "cp2 fsdp2"), ("gemma4", "tp2 pp2"), ("qwen3-vl-moe", "fsdp2 ep2")
        ),
    ],
)
def test_no_layout_changes_an_answer(name, layout, case):
    folder, expected = case(name)
    assert on_layout(layout, answers, folder, settings_of(layout))[0] == expected
