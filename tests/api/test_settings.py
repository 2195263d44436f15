"""The arguments of a Python call, and rows in memory. No job is started."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tuner
from tests.support.command import ROOT

ROWS = [{"prompt": "Grüß dich", "completion": "Hallo"}, {"prompt": "2 + 2", "completion": "4"}]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(dataset, **settings):
    return Path(tuner.load_config(model="m", dataset=dataset, output_dir="run", **settings).dataset[0].path)


def test_keywords_say_what_overrides_say():
    typed = ["model.path=m", "optimizer.lr=1e-4", "optimizer.betas=[0.8,0.9]", "lora.rank=8", "clip_grad_norm=null"]
    optimizer = {"lr": np.float64(1e-4), "betas": (0.8, 0.9)}
    given = tuner.load_config(model=Path("m"), optimizer=optimizer, clip_grad_norm=None, **{"lora.rank": 8})
    assert given == tuner.load_config(*typed) == tuner.load_config(None, *typed)
    assert (given.optimizer.lr, given.optimizer.arguments, given.lora.rank) == (1e-4, {"betas": [0.8, 0.9]}, 8)


def test_keywords_come_last_and_merge_into_sections():
    cfg = tuner.load_config("llama1b", "epochs=2", "optimizer.eps=0.5", epochs=3, optimizer={"lr": 0.25})
    assert (cfg.epochs, cfg.optimizer.lr, cfg.optimizer.arguments["eps"]) == (3, 0.25, 0.5)


@pytest.mark.parametrize("text", ["Costs ${price}", "null", "007", "[a, b]", "a: b # c", "\\${x}"])
def test_a_keywords_text_stays_text(text):
    cfg = tuner.load_config(model="m", dataset={"path": "d", "system_prompt": text}, custom={"text": text})
    assert cfg.dataset[0].system_prompt == cfg.custom.text == text
    assert tuner.load_config(cfg, seed=1).custom.text == text


def test_a_config_is_derived_from_another(monkeypatch):
    monkeypatch.setenv("MY_PASSWORD", "a-marked-value")
    cfg = tuner.load_config("model.path=m", "custom.password=${oc.env:MY_PASSWORD}", lora={"rank": 4})
    derived = tuner.load_config(replace(cfg, seed=7), "epochs=2", lora=None)
    assert (derived.seed, derived.epochs, derived.lora, derived.optimizer.lr) == (7, 2, None, 2e-5)
    assert (cfg.seed, cfg.epochs, cfg.lora.rank, cfg.optimizer.lr) == (0, 1, 4, 2e-4)
    assert derived.custom.password == "a-marked-value" and not cfg.custom.unread()
    assert "a-marked-value" not in tuner.config.to_yaml(derived)
    with pytest.raises(tuner.UserError, match="must be at least 1"):
        tuner.load_config(cfg, epochs=0)


@pytest.mark.parametrize(
    ("arguments", "settings", "expected"),
    [
        ([], {"learning_rate": 0.1}, "Did you mean optimizer.lr?"),
        ([], {"epochs": 0}, r"epochs is 0 \(keyword argument\)"),
        ([None, ["epochs=2"]], {}, "An override is a list"),
        ([{"epochs": 2}], {}, "The config is a dict"),
        ([], {"seed": {1, 2}}, "seed is a set"),
        ([], {"dataset": ROWS}, "output_dir is not set"),
        ([], {"dataset": [], "output_dir": "run"}, "dataset has no rows"),
        ([], {"dataset": iter(ROWS), "output_dir": "run"}, "must be a list of rows"),
        ([], {"dataset": [*ROWS, {"prompt": object()}], "output_dir": "a/run"}, r"dataset\[2\] cannot be saved"),
        ([], {"dataset": ROWS, "output_dir": "a/run", "epochs": 0}, "must be at least 1"),
        ([], {"dataset": ROWS, "output_dir": "s3://bucket/run"}, "output_dir is a URL"),
    ],
)
def test_a_refusal_leaves_nothing_behind(arguments, settings, expected):
    with pytest.raises(tuner.UserError, match=expected):
        tuner.load_config(*arguments, model="m", **settings)
    assert not list(Path().iterdir())


def test_an_importable_function_stands_for_its_name():
    assert tuner.load_config(model="m", dataset={"path": "d", "transform": json.loads}).dataset[0].transform == (
        "json.loads"
    )


def test_other_rows_never_replace_saved_ones():
    first, again, other = saved(ROWS), saved({"rows": ROWS, "system_prompt": "Be brief."}), saved(ROWS[:1])
    assert first == again != other and first.parent == Path("run/rows").absolute()
    assert [json.loads(line) for line in first.read_bytes().splitlines()] == ROWS


def test_rows_replace_a_sections_source_and_keep_its_other_keys():
    Path("my.yaml").write_text(
        "dataset: {path: org/rows, split: 'train[:9]', system_prompt: Hi}\ndataset_test: {fraction: 0.1}"
    )
    cfg = tuner.load_config("my.yaml", model="m", dataset=ROWS, dataset_test=ROWS[:1], output_dir="run")
    assert (cfg.dataset[0].split, cfg.dataset[0].system_prompt, cfg.dataset_test.fraction) == (None, "Hi", None)


def test_a_list_of_sections_is_still_a_mix():
    cfg = tuner.load_config(model="m", dataset=[{"path": "a"}, {"_component_": "mine.rows", "weight": 2}])
    assert [(each.path, each.weight) for each in cfg.dataset] == [("a", 1), (None, 2)]


def test_a_dataframe_keeps_its_values_and_empty_cells():
    import pandas as pd

    frame = pd.DataFrame(
        {
            "prompt": ["02134", None],
            "count": pd.array([7, None], dtype="Int64"),
            "day": pd.to_datetime(["2024-03-01", None]),
            "history": [np.array([{"role": "user"}]), float("nan")],
        },
        index=[5, 9],
    )
    assert [json.loads(line) for line in saved(frame).read_bytes().splitlines()] == [
        {"prompt": "02134", "count": 7, "day": "2024-03-01", "history": [{"role": "user"}]},
        dict.fromkeys(frame.columns),
    ]


def test_a_dataset_keeps_its_order_and_class_names():
    import datasets
    from pyarrow import parquet

    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])})
    rows = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [0, 1, 1]}, features=features)
    path = saved(rows.select([2, 0]).with_format("numpy"))
    table = parquet.read_table(path)
    assert table.to_pylist() == [{"text": "c", "label": 1}, {"text": "a", "label": 0}]
    assert datasets.Features.from_arrow_schema(table.schema) == features
    assert saved(rows.select([2, 0]).flatten_indices()) == path
    with pytest.raises(tuner.UserError, match="Give one of its splits: train"):
        saved(datasets.DatasetDict(train=rows))


def test_loading_a_config_imports_no_torch():
    program = (
        f"import sys; sys.path.insert(0, {str(ROOT)!r}); import tuner\n"
        "tuner.load_config('llama1b', epochs=2), tuner.UserError, tuner.Config, tuner.train\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
