import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.config.tree import read_override_value
from tuner.errors import UserError
from tuner.sweep.combinations import combinations, read_variations, split_values


@pytest.mark.parametrize(
    "values",
    [
        ["1e-4", "3e-4"],
        ["[q_proj,v_proj]", "[all-linear]"],
        ["null", "{rank: 8, targets: ['a]', b]}"],
        ["'Yes, please'", '"Say \\"a,b\\""', "'it''s, so'"],
        ["Don't guess", "It's fine: it isn't :)"],
        ["train[:100]", "${oc.env:SPLIT,train}"],
    ],
)
def test_values_are_split_only_at_commas_between_them(values):
    assert split_values(",".join(values), "") == split_values(", ".join(values), "") == values


@given(
    st.lists(st.recursive(st.text("a,'\"[]{}(\\ :é") | st.integers(), st.lists, max_leaves=3), min_size=1, max_size=3)
)
def test_any_values_can_be_given(values):
    texts = split_values(",".join(json.dumps(value) for value in values), "")
    assert [read_override_value(text, 0).plain() for text in texts] == values


@given(st.lists(st.text("aA./\\_- =,é\0") | st.just("x" * 300), min_size=1, max_size=6, unique=True), st.booleans())
def test_any_values_get_safe_and_distinct_folders(texts, quoted):
    values = [json.dumps(text) if quoted else f"v{text}" for text in texts]
    runs = combinations({"dataset.system_prompt": values, "custom./../..": values}, [])
    assert len({run.name.casefold() for run in runs}) == len(values) ** 2
    assert all(re.fullmatch(r"\w[\w.+-]{0,120}", run.name, re.ASCII) and run.name[-1] != "." for run in runs)


def test_a_combination_keeps_its_folder_however_it_is_spelt():
    earlier = combinations({"optimizer.lr": ["1e-4", "3e-4"], "lora.alpha": ["8"]}, [])
    assert [run.name for run in earlier] == ["lr-1e-4_alpha-8", "lr-3e-4_alpha-8"]
    later = combinations({"lora.alpha": ["8.0"], "optimizer.lr": ["0.0003", "1e-3"]}, earlier)
    assert [run.name for run in later] == ["lr-3e-4_alpha-8", "alpha-8.0_lr-1e-3"]
    (run,) = combinations({"model.path": ["org/Small-1.7B"]}, [])
    assert run.name.startswith("model-Small-1.7B-")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["seed"], "must be a key and its values"),
        (["seed=1,"], "has an empty value"),
        (["seed=1,2", "seed=3"], "names seed twice"),
        (["optimizer.lr=1e-4,0.0001"], "the value 1e-4 twice"),
        (["epochs=1,2"], "the override of it would have no effect"),
        (["lora.targets=[a,b"], "lacks a ]"),
        (["dataset.system_prompt='a,b"], "never closed"),
        (["output_dir=a,b"], "each run gets a subfolder"),
        (["dataset.path=a.csv,s3://me:password@bucket/b.csv"], "a URL with credentials"),
        (["dataset.token=a,b"], "it is a secret"),
        (["dataset={_component_: a.b, token: hunter2},{path: b.csv}"], "token cannot be varied"),
        ([f"custom.k{n}=1,2,3,4" for n in range(40)], "passes the limit of 256"),
    ],
)
def test_refusals(flags, message):
    with pytest.raises(UserError, match=message):
        read_variations(flags, ["epochs=3"])
