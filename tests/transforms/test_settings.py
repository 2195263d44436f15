"""The keys' defaults, and the refusals of bad ones."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.parity import config_for, with_engine
from tests.support.tiny import make_model
from tests.transforms.oracles import make_adapter
from tuner.config import load_config, to_yaml
from tuner.errors import UserError

BASE = ["model.path=m", "dataset.path=d.jsonl", "output_dir=o"]


@pytest.fixture(scope="module")
def adapter(models, tmp_path_factory):
    settings = {"target_modules": ["q_proj", "up_proj", "absent"], "lora_dropout": 0.25, "use_dora": True}
    return make_adapter(models("tied"), tmp_path_factory.mktemp("adapter"), **settings)


def trained_names(folder, settings):
    def names(engine):
        return {name for name, parameter in engine.stages.named_parameters() if parameter.requires_grad}

    return with_engine(folder, settings, names)


def test_any_key_turns_a_method_on():
    assert (load_config(None, BASE).lora, load_config(None, BASE).optimizer.lr) == (None, 2e-5)
    cfg = load_config(None, [*BASE, "lora.dropout=0.1"])
    assert (cfg.lora.rank, cfg.lora.scale, cfg.optimizer.lr) == (16, 2, 2e-4)
    assert load_config(None, [*BASE, "lora.rank=8", "optimizer.lr=2e-5"]).optimizer.lr == 2e-5
    assert load_config(None, [*BASE, "qat=true"]) == load_config(None, [*BASE, "qat.weight_bits=4"])
    assert load_config("smollm2_135m_qat", ["qat=false"]).qat is None


def test_targets_are_ends_of_names(models):
    assert trained_names(models("tied"), "lora.targets=[layers.1.mlp.*,0.self_attn.v_proj]") == {
        f"model.layers.{module}_proj.adapter.{factor}"
        for module in ("1.mlp.gate", "1.mlp.up", "1.mlp.down", "0.self_attn.v")
        for factor in "ab"
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("lora.targets=[q_proj,v_porj]", "v_porj matches no linear layer.*Did you mean v_proj"),
        ("lora.targets=[proj]", "proj matches no linear layer"),
        ("lora.targets=[lm_head]", "lm_head matches no linear layer"),
        ("lora.targets=[]", "nothing would train"),
        ("lora.tokens=[263]", "lora.tokens .* has token 263, but the model has 263"),
        ("lora.rank=0", "must be at least 1"),
        ("save_adapter_weights_only=true", "LoRA is off"),
        ("qat=true lora.quantize_base=true", "Keep one"),
        ("enable_fp8_training=true lora.quantize_base=true", "Keep one"),
        ("qat=true lora.dropout=0.1", "Set lora.dropout=0"),
        ("qat=true lora.use_dora=true", "Set lora.use_dora=false"),
        ("qat.weight_bits=3", "must be 4 or 8"),
        ("lora.adapter=nowhere", "no folder with adapter_config.json"),
    ],
)
def test_refusals(settings, message, models):
    with pytest.raises(UserError, match=message):
        trained_names(models("tied"), settings)


@pytest.mark.parametrize("settings", ["lora.rank=4", "qat=true"])
def test_a_recipe_without_the_call_is_refused(settings, models):
    with pytest.raises(UserError, match=r"never calls tuner\.apply_transforms"):
        with_engine(models("tied"), settings, print, skip=["apply_transforms"])


def test_an_adapters_settings_become_the_defaults(adapter, models, tmp_path):
    cfg = config_for(models("tied"), f"lora.adapter={adapter}")
    assert (cfg.lora.rank, cfg.lora.alpha, cfg.lora.dropout, cfg.lora.use_dora) == (4, 6, 0.25, True)
    assert cfg.lora.targets == ["q_proj", "up_proj"]
    (tmp_path / "config.yaml").write_text(to_yaml(cfg))
    assert load_config(tmp_path / "config.yaml") == cfg
    wider = trained_names(models("tied"), f"lora.adapter={adapter} lora.targets=all-linear lora.dropout=0")
    assert len(wider) == 2 * 7 * 3


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ("lora.rank=8", {}, "has rank 4, but lora.rank is 8"),
        ("lora.targets=q_proj", {}, "up_proj.*for which this run has no place"),
        ("", {"modules_to_save": ["lm_head"]}, "has modules_to_save"),
        ("", {"rank_pattern": {"q_proj": 2}}, "has rank_pattern"),
        ("", {"init_lora_weights": "pissa"}, "has init_lora_weights"),
        ("", {"peft_type": "IA3"}, "has peft_type"),
        ("", {"r": "four"}, "no positive number"),
        ("", {"r": 2}, r"of shape \[4, 48\], where this model needs \[2, 48\]"),
        ("", {"trainable_token_indices": [900]}, "has token 900"),
        ("", {"trainable_token_indices": [9]}, "lacks .*trainable_tokens_delta"),
    ],
)
def test_an_adapter_that_would_be_another_model_is_refused(settings, changes, message, adapter, models, tmp_path):
    path = shutil.copytree(adapter, tmp_path / "adapter") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(UserError, match=message):
        trained_names(models("tied"), f"lora.adapter={path.parent} {settings}")


def test_a_damaged_adapter_or_another_models_is_refused(adapter, models, tmp_path):
    with pytest.raises(UserError, match=r"Set model\.path to its base model"):
        trained_names(make_model(tmp_path / "other"), f"lora.adapter={adapter}")
    path = shutil.copytree(adapter, tmp_path / "adapter") / "adapter_model.safetensors"
    save_file({name: tensor / 0 for name, tensor in load_file(path).items()}, path)
    with pytest.raises(UserError, match="not finite"):
        trained_names(models("tied"), f"lora.adapter={path.parent}")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="can't be read"):
        trained_names(models("tied"), f"lora.adapter={path.parent}")
