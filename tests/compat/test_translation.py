"""What each of torchtune's keys becomes, and what is said about it."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.compat.helpers import translated, tune
from tuner.config import to_dict
from tuner.errors import UserError

LOGGING = "metric_logger._component_=torchtune.training.metric_logging"
COSINE = "lr_scheduler._component_=torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup"
SIMPO = "dataset=torchtune.datasets.preference_dataset loss=torchtune.rlhf.loss.SimPOLoss"
META = "checkpointer=torchtune.training.FullModelMetaCheckpointer"


def value_at(cfg, key):
    value = to_dict(cfg)
    for part in key.split("."):
        value = value[part]
    return value


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", {"optimizer.weight_decay": 0.01, "lr_scheduler.name": "constant", "clip_grad_norm": None}),
        ("", {"lora.targets": ["q_proj", "o_proj"], "lora.alpha": 16, "lora.tokens": [], "drop_last": True}),
        ("model=torchtune.models.llama3_1.qlora_llama3_1_8b", {"lora.quantize_base": True, "lora.rank": 2}),
        ("~model.lora_rank model.use_dora=True", {"lora.rank": 8, "lora.use_dora": True}),
        ("optimizer=bitsandbytes.optim.PagedAdamW8bit", {"optimizer._component_": "torchao.optim.AdamW8bit"}),
        ("optimizer=bitsandbytes.optim.PagedAdamW32bit", {"optimizer._component_": "torch.optim.AdamW"}),
        (f"{COSINE} lr_scheduler.num_warmup_steps=3 lr_scheduler.num_cycles=0.4", {"lr_scheduler.cycles": 0.4}),
        ("parallelize_plan._component_=torchtune.models.llama3.base_llama_tp_plan", {"tensor_parallel_plan": "auto"}),
        ("ac_mode=selective ac_option=2", {"enable_activation_checkpointing": "selective"}),
        ("clip_grad_norm=inf device=cuda:0", {"clip_grad_norm": None, "device": "cuda"}),
        ("checkpointer.output_dir=weights", {"output_dir": "weights"}),
        ("base=data dataset.data_files=${base}/a.json", {"dataset.path": "data/a.json"}),
        ("dataset.new_system_prompt=Pay\\${x}", {"dataset.system_prompt": "Pay\\${x}"}),
        ("dataset.data_files={train:\ta.json,test:\tb.json} dataset.split=test[:5]", {"dataset.path": "b.json"}),
        ("dataset.field=rows", {"dataset._component_": "datasets.load_dataset", "dataset.field": "rows"}),
        (
            f"{LOGGING}.WandBLogger metric_logger.entity=team metric_logger.name=one",
            {"metric_logger.wandb_options": {"entity": "team"}, "metric_logger.project": "torchtune"},
        ),
        ("profiler.enabled=true profiler.warmup_steps=1", {"profiler.wait_steps": 6, "profiler.record_shapes": True}),
        (SIMPO, {"dpo.loss": "simpo", "dpo.beta": 2.0, "dpo.simpo_gamma": 0.5}),
        (f"{SIMPO} loss.gamma=1 loss.beta=2.5", {"dpo.beta": 2.5, "dpo.simpo_gamma": 1}),
        ("optimizer=torch.optim.Muon", {"optimizer.adjust_lr_fn": "original", "optimizer.weight_decay": 0.1}),
        # Our own keys work beside theirs.
        ("lora.rank=4 dataset.on_error=skip max_steps=3", {"lora.rank": 4, "dataset.on_error": "skip", "max_steps": 3}),
        ("tokenizer.chat_template=chatml dataset_val.fraction=0.1", {"tokenizer.format": None}),
        ("model.path=org/name", {"model.path": "org/name"}),
        ("global_batch_size=6", {"global_batch_size": 6, "gradient_accumulation_steps": None}),
    ],
)
def test_keys_become_native_ones(config, overrides, expected):
    cfg, _ = translated(config, *(each.replace("\t", " ") for each in overrides.split(" ") if each))
    assert {key: value_at(cfg, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=torchtune.models.qwen2.lora_qwen2_7b", "describes a llama model"),
        ("model=torchtune.models.llama3_2.lora_llama3_2_1bb", "not one of torchtune's builders"),
        ("model=torchtune.models.llama3_2_vision.llama3_2_vision_11b", "It trains on images with SmolVLM"),
        ("model=torchtune.models.llama4.llama4_scout_17b_16e", "mixtures of experts"),
        ("model=torchtune.models.qwen3.qwen3_moe_30b_a3b_base", "mixtures of experts"),
        ("loss=torchtune.rlhf.loss.PPOLoss", "does not have PPO"),
        ("loss=torchtune.dev.grpo.loss.GRPOSimpleLoss", "does not have torchtune's experimental GRPO"),
        ("loss=torchtune.rlhf.loss.IPOLoss", "where IPO's authors average them"),
        ("loss=torchtune.rlhf.loss.RSOLoss", "which tune does not have"),
        ("model.lora_rnak=4", "Did you mean model.lora_rank?"),
        ("model.lora_rank=0", "lora.rank is 0 (from model.lora_rank, command-line override)"),
        ("model.apply_lora_to_mlp=flase", "model.apply_lora_to_mlp is flase"),
        ("dataset.train_on_inptu=true", "Did you mean dataset.train_on_input?"),
        ("bacth_size=4", "Did you mean batch_size?"),
        ("dataset.column_map.image=picture", "vision models"),
        ("tokenizer.truncation_type=left", "tokenizer.truncation_type is left"),
        ("optimizer=bitsandbytes.optim.Lion8bit", "bitsandbytes is not installed"),
        ("checkpointer.checkpoint_files=[tokenizer.json]", "names tokenizer.json, but only model.safetensors"),
        ("dataset=mine.rows", "mine.py imports torchtune"),
        ("~dataset.data_files", "dataset.source is json (old.yaml, line 17), but no file is named"),
        ("save_adapter_weights_only=true qat=true model.lora_dropout=0.1", "(from model.lora_dropout, command-line"),
    ],
)
def test_refusals_name_the_users_key(config, overrides, message):
    Path("mine.py").write_text("from torchtune.datasets import SFTDataset\n")
    with pytest.raises(UserError) as refusal:
        translated(config, *overrides.split())
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("epochs=1", "model._component_ is torchtune.models.llama3_2.lora_llama3_2_1b (old.yaml, line 3): "),
        ("model.apply_lora_to_output=True", "model.apply_lora_to_output (command-line override): the output layer"),
        ("optimizer=bitsandbytes.optim.PagedAdamW", "so torch.optim.AdamW is used"),
        ("dataset.packed=True", "best fit"),
        ("tokenizer.max_seq_len=64", "the last <|im_end|> is still trained"),
        ("tokenizer.path=/elsewhere/vocab.json", "no tokenizer.json is beside it"),
    ],
)
def test_what_differs_is_said_once(config, override, message):
    assert translated(config, override)[1].count(message) == 1


def test_a_key_that_nothing_reads_is_reported_unless_it_is_a_slip(config):
    text = Path(config).read_text()
    Path(config).write_text(f"{text}experiment_owner: me\n")
    assert "experiment_owner (old.yaml, line 31): no recipe reads it" in translated(config)[1]
    Path(config).write_text(f"{text}epoch: 3\n")
    with pytest.raises(UserError, match=r"epoch \(old.yaml, line 31\) is not a setting. Did you mean epochs"):
        translated(config)


def test_a_builder_of_the_right_size_gets_no_notice(config):
    Path("model").mkdir()
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True, "model_type": "llama"}
    Path("model/config.json").write_text(json.dumps(sizes))
    here = "checkpointer.checkpoint_dir=model"
    assert "another size" not in translated(config, here)[1]
    assert "another size, 1,235.7M" in translated(config, here, "model=torchtune.models.llama3_1.lora_llama3_1_8b")[1]
    with pytest.raises(UserError, match="describes a Llama 3 model"):
        translated(config, here, "model=torchtune.models.code_llama2.lora_code_llama2_7b")


def test_listed_weights_that_are_passed_over_are_reported(config):
    Path("both").mkdir()
    Path("both/pytorch_model.bin").touch()
    listed = ["checkpointer.checkpoint_dir=both", "checkpointer.checkpoint_files=[pytorch_model.bin]"]
    assert "checkpoint_files" not in translated(config, *listed)[1]
    Path("both/model.safetensors").touch()
    assert "the safetensors files beside them are read" in translated(config, *listed)[1]


def test_metas_checkpointer_reads_the_folder_above_or_says_how_to_get_it(config, tiny_model, capsys):
    Path("llama/original").mkdir(parents=True)
    Path("llama/original/consolidated.00.pth").touch()
    meta = [META, "checkpointer.checkpoint_dir=llama/original/", "checkpointer.checkpoint_files=[consolidated.00.pth]"]
    status, _, err = tune(capsys, "run", "--config", config, *meta)
    assert status == 2 and "Meta's format alone" in err and "tune download HUB_ID --output-dir llama" in err
    assert tune(capsys, "validate", config, META, "checkpointer.checkpoint_dir=/nowhere/original").status == 0
    shutil.copytree(tiny_model, "llama", dirs_exist_ok=True)
    assert tune(capsys, "data", "--config", config, *meta).status == 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run ppo_full_finetune_single_device --config mistral/7B_full_ppo_low_memory", "is for PPO"),
        ("run dev/grpo_full_finetune_distributed --config old.yaml", "`tune run grpo` takes"),
        ("run theirs.py --config old.yaml", "imports torchtune"),
        ("run qat_distributed --config old.yaml", "QAT is off"),
        ("run full_finetune_single_device --config old.yaml", "only adapters would train"),
        ("run lora_dpo_single_device --config old.yaml", "DPOLoss"),
        ("run --config old.yaml checkpointer.checkpoint_dir=/no/where", "checkpointer.checkpoint_dir is /no/where"),
        ("cat llama3_2_vision/11B_lora", "vision models"),
        ("cat llama3_2/2B_lora", "Did you mean llama3_2/3B_lora?"),
        ("download a/b --source kaggle", "Kaggle"),
    ],
)
def test_commands_name_what_they_lack(config, capsys, command, message):
    Path("theirs.py").write_text("import torchtune\n")
    status, _, err = tune(capsys, *command.split())
    assert status == 2 and message in err, err


def test_cp_and_cat_take_torchtunes_names_and_flags(config, capsys):
    assert tune(capsys, "cp", "qwen2_5/1.5B_lora_single_device", "a/b/1.5B_lora", "--make-parents").status == 0
    copy = Path("a/b/1.5B_lora.yaml")
    printed = yaml.safe_load(tune(capsys, "cat", copy, "model.lora_rank=64", "--sort").out)
    assert list(printed) == sorted(printed)
    assert printed["lora"]["rank"] == 64 and printed["model"]["path"].endswith("/Qwen2.5-1.5B-Instruct")
    copy.write_text("mine")
    assert tune(capsys, "cp", "-n", "llama2/7B_full", copy).status == 0
    assert tune(capsys, "cp", "llama2/7B_full", copy).status == 2
    assert copy.read_text() == "mine"
    assert tune(capsys, "cp", "lora_dpo_distributed", "mine").status == 0
    assert "prepare_pairs" in Path("mine.py").read_text()


def test_a_config_name_takes_overrides_of_its_components(config):
    cfg, _ = translated("llama3_2/1B_lora", "metric_logger=torchtune.training.metric_logging.WandBLogger")
    assert cfg.metric_logger.name == "wandb"


def test_only_a_known_default_rate_is_supplied(config):
    assert translated(config, "~optimizer.lr")[0].optimizer.lr == 1e-3
    with pytest.raises(UserError, match=r"optimizer\.lr is not set"):
        translated(config, "~optimizer.lr", "optimizer=torch.optim.NAdam")


@pytest.mark.parametrize(
    ("name", "recipe"),
    [("generation", "generate"), ("eleuther_evaluation", "eleuther_eval"), ("quantization", "quantize")],
)
def test_configs_that_train_nothing_migrate_to_ones_that_validate(config, capsys, name, recipe):
    migrated = tune(capsys, "migrate", name).out
    assert not yaml.safe_load(migrated).keys() & {"dataset", "optimizer"}
    Path("new.yaml").write_text(migrated)
    assert f"valid for {recipe}" in tune(capsys, "validate", "new.yaml", "--recipe", recipe).out


def test_generating_takes_torchtunes_plan(config):
    plan = "tensor_parallel_plan._component_=torchtune.models.llama3.base_llama_tp_plan"
    cfg, said = translated("generation", plan)
    assert cfg.tensor_parallel_plan == "auto" and "unless tensor_parallel_dim" in said


def test_a_translation_keeps_references_to_the_environment(config, capsys, monkeypatch):
    for name, value in {"LOGIN": "an-access-token", "SCRATCH": "/scratch/me", "RATE": "3e-4"}.items():
        monkeypatch.setenv(name, value)
    settings = ["dataset.token=${oc.env:LOGIN}", "checkpointer.output_dir=${oc.env:SCRATCH}/run"]
    status, out, _ = tune(capsys, "migrate", config, *settings, "optimizer.lr=${oc.env:RATE}")
    assert status == 0 and "_component_: datasets.load_dataset" in out
    assert "token: ${oc.env:LOGIN}" in out and "${oc.env:SCRATCH}/run" in out and "${oc.env:RATE}" in out
    assert "an-access-token" not in out and "/scratch/me" not in out
    cfg, _ = translated(config, *settings, "optimizer.lr=${oc.env:RATE}")
    assert (cfg.output_dir, cfg.optimizer.lr) == ("/scratch/me/run", 3e-4)


KEYS = "model tokenizer checkpointer dataset dataset_val optimizer loss lr_scheduler profiler metric_logger quantizer"
SUFFIXES = ["", "", "._component_", ".path", ".data_files", ".checkpoint_files", ".prompt_template", ".output_dir"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=100)
@given(
    key=st.sampled_from([*KEYS.split(), "compile", "output_dir", "parallelize_plan", "clip_grad_norm"]),
    suffix=st.sampled_from(SUFFIXES),
    value=st.sampled_from(["null", "3", "true", "x", "a.b", "[]", "[1]", "[{}]", "{}", "{a: [1]}", "''", "???"]),
)
def test_a_value_of_any_shape_is_read_or_refused(config, key, suffix, value):
    try:
        cfg, _ = translated(config, f"{key}{suffix}={value}")
    except UserError as error:
        assert str(error)
    else:
        assert cfg.model.path
