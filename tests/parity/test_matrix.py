"""The bundled recipes, whole and unchanged, from a data file to the export: each step's loss and gradients."""

from functools import cache
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.models import zoo
from tests.objectives.helpers import job_of, make_pairs, observed, read_rows
from tests.parity import oracles
from tests.parity.matrix import FAMILIES, METHODS, QUICK_CASES, SLOW_CASES
from tests.support.layouts import settings_of
from tests.support.pairwise import pairs_in, pairwise
from tests.support.parity import assert_same_tensors, on_layout
from tests.support.tiers import slow
from tests.support.tiny import make_chats, make_model
from tests.transforms.oracles import fused

ROWS = 5  # a whole step of 4, then one that leaves ranks without a row


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return zoo.folders_of(FAMILIES, tmp_path_factory)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("rows")
    return {"chats": make_chats(root / "chats.jsonl", ROWS), "pairs": make_pairs(root / "pairs.jsonl", ROWS)}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("teacher"), seed=1, num_hidden_layers=2)


@pytest.fixture(scope="module")
def adapter(folder, tmp_path_factory):
    def make(family, name):
        if (settings := METHODS[name].adapter) is not None:
            return oracles.make_adapter(folder(family), tmp_path_factory.mktemp("adapter"), **settings)

    return cache(make)


@pytest.fixture(scope="module")
def train(folder, files, teacher, adapter, tmp_path_factory):
    def steps(family, layout, name):
        method, loss = METHODS[name], oracles.LOSSES[METHODS[name].loss]
        settings = f"{settings_of(layout)} {method.settings} {loss.settings.format(teacher=teacher)} save_at_end=false"
        if adapter(family, name):
            settings += f" lora.adapter={adapter(family, name)} lora.tokens=[]"
        job = job_of(folder(family), files[loss.rows], tmp_path_factory.mktemp(name) / "run", *settings.split())
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TUNE_CACHE_DIR", f"{job.out}_cache")  # so that DPO scores its reference on this layout
            found = on_layout(layout, observed, job).steps
        for step in found:
            step.gradients = {key: torch.from_numpy(values) for key, values in step.gradients.items()}
        return found

    return steps


@pytest.fixture(scope="module")
def expected(folder, files, teacher, adapter, train):
    def steps(family, name):
        if not METHODS[name].has_oracle:
            return train(family, "one", name)
        loss = oracles.LOSSES[METHODS[name].loss]
        rows = read_rows(files[loss.rows])
        return oracles.plain_steps(loss, [rows[:4], rows[4:]], folder(family), adapter(family, name), teacher)

    return cache(steps)


@pytest.mark.parametrize(("family", "layout", "method"), QUICK_CASES + slow(*SLOW_CASES))
def test_a_recipe_trains_as_a_plain_loop_does(family, layout, method, train, expected, adapter):
    steps = zip(train(family, layout, method), expected(family, method), strict=True)
    for number, (ours, wanted) in enumerate(steps, 1):
        assert [ours.loss, ours.grad_norm] == pytest.approx([wanted.loss, wanted.grad_norm], rel=2e-5, abs=1e-6)
        is_fused = FAMILIES[family][0] == "phi3" and adapter(family, method)
        gradients = fused(ours.gradients) if is_fused else ours.gradients
        assert_same_tensors(gradients, wanted.gradients, 2e-4, f"gradient in step {number}")


@given(st.sets(st.sampled_from(list(product(range(3), repeat=3)))).map(sorted), st.integers(0, 3))
def test_the_chosen_cases_hold_every_pair(cases, given_count):
    chosen = pairwise(cases, given=cases[:given_count])
    assert set(chosen) <= set(cases[given_count:])
    assert set().union(*map(pairs_in, chosen + cases[:given_count])) == set().union(*map(pairs_in, cases))
