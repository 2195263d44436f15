"""A recipe's text never decides which settings apply, and the copies that users took of release 0.1 run unchanged."""

import json
from pathlib import Path

import pytest

from tests.support.command import tune
from tests.support.tiny import EVEN, make_model
from tuner.cli.main import main
from tuner.config import bundled, load_config

COPIES = Path(__file__).parents[1] / "fixtures/format_1/recipes"


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def losses(folder):
    return [line["loss"] for line in lines(folder / "logs/metrics.jsonl")]


def run(*words):
    return main(["run", *map(str, words)])


@pytest.fixture
def pairs(tmp_path):
    rows = [{"prompt": f"Count to {n}", "chosen": "1 2 3"[:n], "rejected": "No."} for n in range(1, 6)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "pairs.jsonl"


@pytest.mark.parametrize("name", ["full_finetune_distributed", "dpo", "distill"])
def test_a_copied_training_recipe_trains_as_the_bundled_one(name, tiny_model, chats, pairs, tmp_path):
    settings = [f"model.path={tiny_model}", f"dataset.path={pairs if name == 'dpo' else chats}", "device=cpu"]
    settings += ["global_batch_size=2", "max_steps=2", *([f"teacher.path={tiny_model}"] if name == "distill" else [])]
    assert run(COPIES / f"{name}.py", *settings, f"output_dir={tmp_path / 'copy'}") == 0
    assert run(name, *settings, f"output_dir={tmp_path / 'ours'}") == 0
    assert losses(tmp_path / "copy") == losses(tmp_path / "ours") and len(losses(tmp_path / "copy")) == 2
    saved = [load_config(tmp_path / each / "config.yaml", ["~output_dir"]) for each in ("copy", "ours")]
    assert saved[0] == saved[1]


def test_a_copy_of_generate_needs_no_rows_or_folder_and_takes_any_training_layout(tiny_model, tmp_path, capsys):
    (tmp_path / "big.yaml").write_text(
        "tensor_parallel_dim: 4\nsequence_parallel: true\npipeline_parallel_dim: 2\ndata_parallel_shard_dim: 2\n"
        "global_batch_size: 7\ngradient_accumulation_steps: 3"
    )
    settings = [f"model.path={tiny_model}", "prompt=Hello", "max_new_tokens=4", "device=cpu"]
    assert run("generate", *settings) == 0
    expected = capsys.readouterr().out
    assert run(COPIES / "generate.py", "--config", tmp_path / "big.yaml", *settings) == 0
    assert capsys.readouterr().out == expected != ""


def test_a_copy_of_quantize_needs_no_rows(tmp_path):
    model = make_model(tmp_path / "model", **EVEN, hidden_size=48, num_hidden_layers=1)
    assert run(COPIES / "quantize.py", f"model.path={model}", "qat.group_size=16", f"output_dir={tmp_path}/out") == 0
    assert "quantization_config" in json.loads((tmp_path / "out/quantized/config.json").read_text())


def test_a_copy_of_eleuther_eval_writes_nothing_without_a_folder(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text(json.dumps({"question": "1+1", "choices": ["2", "3"], "answer": 0}))
    Path("sums.yaml").write_text(
        "task: sums\ndataset_path: json\ndataset_kwargs: {data_files: {test: rows.jsonl}}\ntest_split: test\n"
        "output_type: multiple_choice\ndoc_to_text: question\ndoc_to_choice: choices\ndoc_to_target: answer\n"
        "metric_list: [{metric: acc}]"
    )
    assert run(COPIES / "eleuther_eval.py", f"model.path={tiny_model}", "tasks=sums.yaml", "device=cpu") == 0
    assert "sums" in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rows.jsonl", "sums.yaml"]


def test_a_training_recipe_that_also_generates_keeps_its_layout_and_batch(tiny_model, chats, tmp_path):
    (tmp_path / "both.py").write_text(
        bundled.recipes()["full_finetune_distributed"].read_text()
        + "    with tuner.open_generator(tuner.find_generator(cfg)) as generator:\n"
        + "        print(generator.answer([tuner.Prompt([{'role': 'user', 'content': 'Hi'}])], 3)[0].tokens)\n"
    )
    (tmp_path / "my.yaml").write_text("pipeline_parallel_dim: 2\nbatch_size: 2\ngradient_accumulation_steps: 3")
    settings = [f"model.path={tiny_model}", f"dataset.path={chats}", "device=cpu", f"output_dir={tmp_path / 'run'}"]
    done = tune("run", "--nproc_per_node", 2, tmp_path / "both.py", "--config", tmp_path / "my.yaml", *settings)
    assert "Layout: pipeline 2" in done.stderr
    assert len(losses(tmp_path / "run")) == 24 // 6
    assert done.stdout.count("[") == 2


@pytest.mark.parametrize("recipe", ["full_finetune_distributed", COPIES / "full_finetune_distributed.py"])
@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("~output_dir", "output_dir is not set"),
        ("~dataset", "dataset.path is not set"),
        ("sequence_parallel=true", "but tensor_parallel_dim is 1 (the default)"),
        ("gradient_accumulation_steps=3", "makes a step of 3 rows.\nKeep one"),
        ("optimizer.epps=1", "is not an argument of AdamW"),
    ],
)
def test_what_only_a_training_needs_is_refused_before_it_writes(
    recipe, override, expected, tiny_model, chats, tmp_path, capsys
):
    settings = [f"model.path={tiny_model}", f"dataset.path={chats}", f"output_dir={tmp_path / 'run'}"]
    assert run(recipe, *settings, "global_batch_size=4", override) == 2
    assert expected in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("dataset.path=d output_dir=o limit=100", "limit is 100 (command-line override), which has no effect on"),
        ("dataset.path=d output_dir=o pipeline_parallel_dim=3", "does not divide the 2 processes"),
        ("dataset.path=d", "output_dir is not set"),
        ("generate num_fewshot=2", "num_fewshot is 2 (command-line override), which has no effect on generate"),
        ("generate tensor_parallel_dim=3", "does not divide the 2 processes"),
    ],
)
def test_a_bundled_recipe_is_refused_before_torchrun_starts(words, expected, capsys, monkeypatch):
    monkeypatch.setattr("tuner.launch.torchrun.Agent.start", lambda _: pytest.fail("torchrun was started"))
    assert run("--nproc_per_node", 2, *words.split(), "model.path=m") == 2
    assert expected in capsys.readouterr().err


def test_the_commands_that_rehearse_a_copy_of_dpo_give_it_pairs(tiny_model, pairs, capsys):
    copy, settings = str(COPIES / "dpo.py"), [f"model.path={tiny_model}", f"dataset.path={pairs}", "device=cpu"]

    def printed(*words):
        assert main([*words, *settings]) == 0
        return capsys.readouterr().out

    assert printed("data", "--json", "--recipe", copy) == printed("data", "--json", "--recipe", "dpo") != ""
    plans = [json.loads(printed("plan", "--json", "--no-search", "--recipe", each)) for each in (copy, "dpo")]
    assert plans[0] == plans[1]
    assert "Passed: dpo" in printed("verify", "--nproc_per_node", "2", copy)
