"""Groups of completions and later turns, which share a cache, against passes of transformers over whole sequences."""

import random
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.generation.traces import trace_in_place_of_graphs
from tests.models import zoo
from tests.support.layouts import settings_of
from tests.support.live_generation import assert_same_completions
from tests.support.parity import on_layout, with_engine
from tests.support.tiers import slow
from tuner.generation.completions import generate, sampling_session
from tuner.generation.replicas import deal_rows
from tuner.generation.request import Request
from tuner.generation.sampling import Sampling

_RANDOM = random.Random(0)
SYSTEM = _RANDOM.choices(range(256), k=17)
PROMPTS = [SYSTEM + _RANDOM.choices(range(256), k=length) for length in (21, 18, 20, 3, 19)]
SIZES = (3, 4, 3, 1, 3)  # one prompt is alone, so its own tokens follow the system prompt
ENDS = range(0, 256, 11)
REQUESTS = [
    Request(row, prompt, 3 + (row + 3 * sample) % 8, ENDS, sample=sample)
    for row, (prompt, size) in enumerate(zip(PROMPTS, SIZES, strict=True))
    for sample in range(size)
]
SAMPLING = Sampling(1.2, seed=3)
# Windows and soft caps, and a recurrence; then sinks, keys of other layers, latent attention and LongRoPE.
FAMILIES = ["gemma2", "qwen3.5", *slow("gpt-oss", "gemma4-vision", "deepseek-v3", "phi4-mini")]


def assert_drawn_from(model, requests, completions):
    for request, completion in zip(requests, completions, strict=True):
        start = len(request.prompt)
        with torch.no_grad():
            logits = model(torch.tensor([request.prompt + completion.tokens])).logits[0, start - 1 : -1]
        keys = [(request.row, request.sample, start + n) for n in range(len(logits))]
        assert completion.tokens == SAMPLING.choose(logits, keys)[0].tolist()
        expected = (logits / SAMPLING.temperature).log_softmax(-1)[range(len(logits)), completion.tokens]
        assert completion.log_probs == pytest.approx(expected.tolist(), abs=2e-4)


@contextmanager
def counting_tokens(stages):
    """Gives the sizes of the passes inside, once they are made."""
    sizes = []
    with stages[0].register_forward_pre_hook(lambda _, arguments: sizes.append(len(arguments[1].tokens))):
        yield sizes


def next_turn(requests, completions):
    """Every third conversation is over. The others get a tool's result, and may grow longer than any could before."""
    return [
        replace(request, prompt=[*request.prompt, *completion.tokens, *range(40, 40 + n % 4)], max_new_tokens=9)
        for n, (request, completion) in enumerate(zip(requests, completions, strict=True))
        if n % 3
    ]


def three_turns(stages, requests=REQUESTS, **limits):
    """Each turn's requests, its completions and the tokens that this rank computed for it."""
    turns = []
    with sampling_session(stages):
        for _ in range(3):
            with counting_tokens(stages) as sizes:
                completions = generate(stages, requests, SAMPLING, **{"max_batch_tokens": 25} | limits)
            turns.append((requests, completions, sum(sizes)))
            requests = next_turn(requests, completions)
    return turns


def drawn(completions):
    return sum(len(each.tokens) for each in completions)


@pytest.mark.parametrize("name", FAMILIES)
def test_no_token_of_a_group_or_an_earlier_turn_is_computed_twice(name, tmp_path):
    folder = zoo.make(tmp_path, *zoo.NATIVE[name])
    turns, model = with_engine(folder, "", lambda engine: three_turns(engine.stages)), zoo.load(folder)
    for requests, completions, _ in turns:
        assert_drawn_from(model, requests, completions)
    prompts = len(SYSTEM) + sum(len(prompt) - len(SYSTEM) - 1 for prompt in PROMPTS)
    assert turns[0][2] == prompts + drawn(turns[0][1])
    for (before, *_), (_, completions, computed) in pairwise(turns):
        results = sum(n % 4 for n in range(len(before)) if n % 3)
        assert computed == results + drawn(completions) or name == "phi4-mini"


@pytest.mark.parametrize("slots", [4, *slow(1, 2, 7)])
@pytest.mark.parametrize("name", ["qwen3.5", *slow("gemma2")])
def test_groups_wait_for_slots_and_are_still_computed_once(name, slots, tmp_path):
    folder = zoo.make(tmp_path, *zoo.NATIVE[name])
    turns = with_engine(folder, "", lambda engine: three_turns(engine.stages, max_batch_size=slots))
    for requests, completions, _ in turns:
        assert_drawn_from(zoo.load(folder), requests, completions)
    assert turns[0][2] == len(SYSTEM) + sum(len(prompt) - len(SYSTEM) - 1 for prompt in PROMPTS) + drawn(turns[0][1])


def test_a_turn_that_rewrites_the_earlier_ones_starts_anew(tiny_model):
    def two_turns(engine):
        with sampling_session(engine.stages):
            later = next_turn(REQUESTS, generate(engine.stages, REQUESTS, SAMPLING, max_batch_tokens=99))
            later[1].prompt[len(PROMPTS[0]) - 1] ^= 1
            return later, generate(engine.stages, later, SAMPLING, max_batch_tokens=99)

    assert_drawn_from(zoo.load(tiny_model), *with_engine(tiny_model, "", two_turns))


@pytest.mark.parametrize(("name", "slots"), [("qwen3.5", None), *slow(("gemma2", None), ("qwen3.5", 4), ("gemma2", 4))])
def test_replayed_steps_serve_groups_and_later_turns(name, slots, tmp_path, monkeypatch, caplog):
    captures, folder = trace_in_place_of_graphs(monkeypatch), zoo.make(tmp_path, *zoo.NATIVE[name])
    turns = with_engine(folder, "", lambda engine: three_turns(engine.stages, REQUESTS[:11], max_batch_size=slots))
    for requests, completions, _ in turns:
        assert_drawn_from(zoo.load(folder), requests, completions)
    assert captures and "CUDA graph" not in caplog.text


def completions_of_turns(folder, settings):
    return [each for _, each, _ in with_engine(folder, settings, lambda engine: three_turns(engine.stages))]


@pytest.mark.parametrize("layout", ["fsdp2", *slow("tp2 sp fsdp2", "pp2 cp2")])
def test_no_layout_changes_a_group_or_a_later_turn(layout, tmp_path):
    folder = zoo.make(tmp_path, *zoo.NATIVE["qwen3.5"])
    ours = on_layout(layout, completions_of_turns, folder, settings_of(layout))
    assert_same_completions(ours, completions_of_turns(folder, ""), layout)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 9))
def test_replicas_get_even_shares_and_whole_groups_where_they_can(groups, size, replicas):
    rows = [row for row in range(groups) for _ in range(size)]
    owners = deal_rows(rows, replicas)
    shares = [Counter(owners)[replica] for replica in range(replicas)]
    assert sum(shares) == len(rows) and max(shares) - min(shares) <= 1
    assert len(set(zip(rows, owners, strict=True))) <= groups + (replicas - 1 if groups % replicas else 0)
