import pickle
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.config import bundled, load_config, to_dict, to_yaml
from tuner.config.checks import check_training
from tuner.config.components import resolve
from tuner.config.custom import Custom
from tuner.config.interpolation import escape
from tuner.config.reference_page import with_reference
from tuner.errors import UserError

BASE = "model: {path: m}\ndataset: {path: d.jsonl}\noutput_dir: out\n"
LEAST = ["model.path=m", "dataset.path=d.jsonl", "output_dir=out"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(text, *overrides, world_size=None):
    Path("my.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config("my.yaml", overrides, world_size)


def refusal(text, *overrides, **options):
    with pytest.raises(UserError) as caught:
        load(text, *overrides, **options)
    return str(caught.value)


def test_overrides_alone_make_the_same_config_as_a_file():
    cfg = load_config(None, LEAST)
    assert cfg == load(BASE)
    assert (cfg.optimizer.lr, cfg.clip_grad_norm, cfg.epochs, cfg.dataset[0].path) == (2e-5, 1.0, 1, "d.jsonl")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("bacth_size: 2", "bacth_size (my.yaml, line 4) is not a setting. Did you mean batch_size?"),
        ("shuffle: flase", "shuffle is flase (my.yaml, line 4), but must be true or false. Did you mean false?"),
        ("lr_scheduler:\n  nmae: linear", "(my.yaml, line 5) is not a setting. Did you mean lr_scheduler.name?"),
        ("lr: 1e-4", "Did you mean optimizer.lr?"),
        ("learning_rate: 1e-4", "Did you mean optimizer.lr?"),
        ("optimizer.lr: 1e-4", "write `optimizer: {lr: ...}`"),
        ("dtype: bfloat16", "Did you mean bf16?"),
        ("epochs: 1.5", "epochs is 1.5 (my.yaml, line 4), but must be a whole number."),
        ("epochs: true", "must be a whole number"),
        ("epochs: 0", "must be at least 1"),
        ("epochs:", "epochs is empty"),
        ("clip_grad_norm: 0", "must be more than 0, or null"),
        ("clip_grad_norm: none", "Did you mean null?"),
        ("optimizer: {lr: nan}", "must be a number"),
        ("optimizer:\n  lr: 0,001", "optimizer.lr is 0,001 (my.yaml, line 5)"),
        ("seed: 1\nseed: 2", "seed is set twice (my.yaml, line 4, and my.yaml, line 5)"),
        ("optimizer:\n\tlr: 1", "my.yaml, line 5 has a tab"),
        ("```", "my.yaml, line 4 has a backtick"),
        ("optimizer:\n  lr:\xa01", "no-break space"),
        ("optimizer:\n\xa0\xa0lr: 1", "no-break space"),
        ("seed:\xa01\nepochs: 2", "no-break space"),
        ("seed:1\nepochs: 2", "my.yaml, line 4 is not valid YAML"),
        ("tokenizer: {path: 'open\nseed: 1\n", "my.yaml, line 4 is not valid YAML"),
        ("tokenizer: {path: [a]}", "If it is text, put it in quotes."),
        ("tokenizer: some/folder", "Did you mean tokenizer.path=some/folder?"),
        ("dataset_val: {path: v, spilt: test}", "Did you mean dataset_val.split?"),
        ("seed: ???", "Add seed=... to the command."),
        ("seed: !include other.yaml", "The YAML tag !include (my.yaml, line 4)"),
        ("seed: ${epocs}", "(my.yaml, line 4), which cannot be resolved: there is no key epocs. Did you mean epochs?"),
        ("seed: ${oc.env:NO_SUCH_VARIABLE}", "the environment variable NO_SUCH_VARIABLE is not set"),
        ("seed: ${seed}", "seed is ${seed} (my.yaml, line 4), which cannot be resolved"),
        ("custom: {a: 'costs ${'}", "write \\${"),
        (
            "extends: smolm2_135m",
            "(my.yaml, line 4) is neither a file nor a bundled config. Did you mean smollm2_135m?",
        ),
        ("extends: my.yaml", "ends up extending itself"),
        ("tensor_parallel_dim: 2\ntensor_parallel_plan: null", "but tensor_parallel_plan is null (my.yaml, line 5)"),
        ("data_parallel_shard_dim: 0", "Set it to -1"),
    ],
)
def test_a_mistake_in_a_file_is_named(line, expected):
    assert expected in refusal(BASE + line)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("bacth_size=2", "bacth_size (command-line override) is not a setting. Did you mean batch_size?"),
        ("epochs", "'epochs' is not an override"),
        ("max_steps=", "has no value"),
        ("a..b=1", "is not an override"),
        ("~output_dri", "Did you mean output_dir?"),
        ("model=some/folder", "Did you mean model.path=some/folder?"),
        ("dataset.2.path=x", "as in dataset.0.path"),
        ("optimizer.no_decay=[bias,", "must be a list"),
        ("dataset.pth=x", "Did you mean dataset.path?"),
    ],
)
def test_a_mistake_in_an_override_is_named(override, expected):
    assert expected in refusal(BASE, override)


def test_values_take_the_type_of_their_key():
    cfg = load(
        "model: {path: 007, revision: 1234e56}\ndataset: {path: 2024-01-01, system_prompt: no}\noutput_dir: 1.10\n"
        "optimizer: {lr: 2e-5, eps: 1e-8, betas: [0.9, .95], no_decay: bias}\nmax_steps: 1e3\nseed: 010\n"
        "clip_grad_norm: None\nbatch_size: auto\nshuffle: no\nmicro_batch_tokens: '4_096'\nmax_time: 3:50:00"
    )
    assert (cfg.model.path, cfg.model.revision, cfg.output_dir) == ("007", "1234e56", "1.10")
    assert (cfg.dataset[0].path, cfg.dataset[0].system_prompt, cfg.max_time) == ("2024-01-01", "no", "3:50:00")
    assert (cfg.optimizer.lr, cfg.optimizer.no_decay) == (2e-5, ["bias"])
    assert cfg.optimizer.arguments == {"eps": 1e-8, "betas": [0.9, 0.95]}
    assert (cfg.max_steps, cfg.seed, cfg.micro_batch_tokens) == (1000, 10, 4096)
    assert (cfg.clip_grad_norm, cfg.batch_size, cfg.shuffle) == (None, None, False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(encoding):
    text = f"---\n{BASE}custom:\n  word: café  \n\n".replace("\n", "\r\n")
    assert load(text.encode(encoding)).custom.word == "café"


def test_a_code_page_is_not_guessed():
    assert "my.yaml, line 4 is not UTF-8" in refusal(f"{BASE}custom: {{word: café}}".encode("cp1252"))


def test_overrides_beat_the_config_which_beats_its_bases():
    Path("shared").mkdir()
    Path("shared/root.yaml").write_text(BASE + "seed: 1\nepochs: 2\noptimizer: {lr: 1, eps: 3}\ntokenizer: {path: t}")
    Path("shared/base.yaml").write_text("extends: root.yaml\nepochs: 3\noutput_dir: runs/${seed}_${shuffle}")
    cfg = load("extends: shared/base.yaml\noptimizer: {lr: 2}\ntokenizer:\n  # path: u", "seed=5", "~optimizer.eps")
    assert (cfg.seed, cfg.epochs, cfg.optimizer.lr, cfg.optimizer.arguments) == (5, 3, 2.0, {})
    assert (cfg.output_dir, cfg.tokenizer.path) == ("runs/5_True", "t")
    assert cfg.describe("epochs") == "epochs is 3 (shared/base.yaml, line 2)"
    assert cfg.describe("seed") == "seed is 5 (command-line override)"
    assert cfg.describe("shuffle") == "shuffle is true (the default)"


def test_anchors_and_interpolated_sections():
    cfg = load(
        "model: {path: m}\noutput_dir: out\ndataset: &rows {path: d, format: text}\n"
        "dataset_val: {<<: *rows, path: v}\ndataset_test: ${dataset_val}"
    )
    assert (cfg.dataset_val.path, cfg.dataset_val.format) == ("v", "text")
    assert cfg.dataset_test == cfg.dataset_val


@pytest.mark.parametrize("written", ["{path: a}", "[{path: a}]"])
@pytest.mark.parametrize("key", ["dataset.path", "dataset.0.path"])
def test_a_lone_data_set_is_a_list_of_one(written, key):
    cfg = load(f"model: {{path: m}}\noutput_dir: out\ndataset: {written}", f"{key}=b")
    assert [section.path for section in cfg.dataset] == ["b"]
    assert cfg.describe("dataset.0.path") == cfg.describe("dataset.path") == "dataset.path is b (command-line override)"


def test_overrides_add_and_remove_data_sets():
    cfg = load(BASE, "dataset.1.path=b", "dataset.2.path=c", "~dataset.0")
    assert [section.path for section in cfg.dataset] == ["b", "c"]
    assert cfg.describe("dataset.1.path") == "dataset.1.path is c (command-line override)"
    assert "which is a list of 2" in refusal(BASE, "dataset.1.path=b", "dataset.path=c")


def test_other_keys_are_arguments_only_beside_a_component():
    cfg = load(BASE, "dataset._component_=mine.rows", "dataset.count=3")
    assert cfg.dataset[0].arguments == {"count": 3}
    assert cfg.describe("dataset.0.count") == "dataset.count is 3 (command-line override)"
    assert "dataset.count (command-line override) is not a setting" in refusal(BASE, "dataset.count=3")


def test_a_plan_is_edited_by_module_name_and_replaced_whole():
    key = "model.layers.*.mlp.up_proj"
    plan = load_config("llama70b_tp2", [f"tensor_parallel_plan.{key}=replicate", "~tensor_parallel_plan.lm_head"])
    assert plan.tensor_parallel_plan[key] == "replicate"
    assert len(plan.tensor_parallel_plan) == 8
    assert load("extends: llama70b_tp2\ntensor_parallel_plan: {a: vocab}").tensor_parallel_plan == {"a": "vocab"}
    own = load_config("llama70b_tp2", ["tensor_parallel_plan._component_=mine.plan"])
    assert own.tensor_parallel_plan == {"_component_": "mine.plan"}


def test_settings_without_effect_get_a_notice(caplog):
    load_config("llama70b_tp2", ["tensor_parallel_dim=1", "pipeline_schedule=gpipe"])
    assert [message.split()[0] for message in caplog.messages] == ["pipeline_schedule", "tensor_parallel_plan"]


def test_the_later_batch_key_decides(caplog):
    def sizes(*arguments, world_size):
        cfg = load(*arguments, world_size=world_size)
        return cfg.global_batch_size, cfg.gradient_accumulation_steps

    both = BASE + "global_batch_size: 8\ngradient_accumulation_steps: 2\nbatch_size: 2"
    assert sizes(both, world_size=2) == (8, None)
    assert sizes(both, "tensor_parallel_dim=2", world_size=4) == (8, None)
    assert not caplog.messages
    with pytest.raises(UserError, match=r"makes a step of 16 rows.\nKeep one"):
        check_training(load(both, world_size=4), 4)
    assert sizes(both, "global_batch_size=6", world_size=4) == (6, None)
    assert sizes(both, "gradient_accumulation_steps=3", world_size=4) == (None, 3)
    assert sizes("extends: llama8b\ngradient_accumulation_steps: 3", world_size=1) == (None, 3)
    assert len(caplog.messages) == 3


def test_custom_knows_what_was_read():
    cfg = pickle.loads(pickle.dumps(load(BASE + "custom: {a: 1, b: 2, c: {d: 3, e: 4}, smothing: 5}")))
    assert (cfg.custom.a, cfg.custom["b"], cfg.custom.get("c").d, cfg.custom.get("z", 9)) == (1, 2, 3, 9)
    assert not hasattr(cfg.custom, "z")
    assert to_dict(cfg)["custom"]["smothing"] == 5
    assert cfg.custom.unread() == ["custom.c.e", "custom.smothing"]
    with pytest.raises(UserError, match=r"custom\.smoothing, which is not set. Is it misspelt as smothing"):
        _ = cfg.custom.smoothing


@pytest.mark.parametrize("name", bundled.configs())
def test_bundled_configs(name, caplog):
    text = bundled.configs()[name].read_text()
    processes, nodes = (int((re.search(rf"--{f} (\d+)", text) or [0, 1])[1]) for f in ("nproc_per_node", "nnodes"))
    cfg = load_config(name, world_size=processes * nodes)
    assert re.search(rf"^#   tune run .*--config {name}$", text, re.MULTILINE)
    assert cfg.global_batch_size
    assert load(to_yaml(cfg)) == cfg
    if not cfg.grpo:  # a reward suits only its own rows
        assert load_config(name, ["dataset.path=d.jsonl"]).dataset == load(BASE).dataset
    assert not caplog.messages


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0") | st.sampled_from("${}\\:#[], \n"), min_size=1)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT.filter(lambda text: text != "???"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "on", "1", "x.y"]), inner),
    max_leaves=6,
)


@given(TEXT)
def test_text_arrives_as_typed(text):
    text = f"Say {text}"
    assert load_config(None, [*LEAST, f"dataset.system_prompt={escape(text)}"]).dataset[0].system_prompt == text


@given(st.floats(0, 10), st.sampled_from(["{!r}", "{:e}", "{:E}", "{:f}", "{:.0e}"]))
def test_numbers_are_numbers(number, style):
    text = style.format(number)
    cfg = load_config(None, [*LEAST, f"optimizer.lr={text}", f"custom.x={text}"])
    assert cfg.optimizer.lr == cfg.custom.x == float(text)


@given(
    st.sampled_from(["", "~"]),
    st.lists(st.sampled_from(["dataset", "optimizer", "custom", "model", "seed", "path", "0", "1", ""]), max_size=3),
    st.sampled_from(["", "=null", "=[]", "={}", "=[{}]", "=[1,", "={[1]: 2}", "=${", "=${seed}", "='"])
    | TEXT.map("=".__add__),
)
def test_any_override_loads_or_is_refused(prefix, parts, value):
    try:
        cfg = load_config(None, [*LEAST, prefix + ".".join(parts) + value])
    except UserError as error:
        assert str(error).count("\n") <= 1 + value.count("\n")
    else:
        assert isinstance(cfg.seed, int) and isinstance(cfg.model.path, str)


@given(VALUES)
def test_a_written_config_loads_to_the_same(value):
    cfg = replace(load_config(None, LEAST), custom=Custom({"value": value}))
    assert load(to_yaml(cfg)).custom == cfg.custom


def test_components_come_from_the_working_folder(monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("my_rows.py").write_text("def rows(): return 7")
    Path("needy_rows.py").write_text("import not_installed_anywhere")
    assert resolve("my_rows.rows", "key")() == 7
    for name, expected in {
        "my_rows.row": "has no row. Did you mean rows?",
        "my_row.rows": "there is no module my_row, .* Did you mean my_rows?",
        "my_rows.py": "not a dotted name",
        "needy_rows.rows": "imports not_installed_anywhere",
    }.items():
        with pytest.raises(UserError, match=expected):
            resolve(name, "key")


def test_the_reference_is_current():
    page = (Path(__file__).parents[2] / "docs" / "config.md").read_text(encoding="utf-8")
    assert page == with_reference(page), "run `make docs`"
