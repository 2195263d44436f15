"""A setting of TRL's or axolotl's is refused with our spelling of it."""

import re

import pytest

from tuner.cli.main import main
from tuner.config import load_config
from tuner.config.keys import all_keys
from tuner.config.other_trainers import NO_KEY, OUR_KEYS
from tuner.errors import UserError

ADAMW_ARGUMENTS = {"optimizer.weight_decay", "optimizer.betas", "optimizer.eps"}


def refusal(config, *overrides):
    with pytest.raises(UserError) as refused:
        load_config(config, overrides)
    return str(refused.value)


def test_every_suggested_key_exists_and_none_of_theirs_is_ours():
    suggested = {key.partition("=")[0] for spelling in OUR_KEYS.values() for key in spelling.split(" or ")}
    assert suggested - all_keys().keys() == ADAMW_ARGUMENTS
    assert not all_keys().keys() & {*OUR_KEYS, *NO_KEY}


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("per_device_train_batch_size=4", "Did you mean batch_size?"),
        ("lora_r=8", "Did you mean lora.rank?"),
        ("lora.r=8", "Did you mean lora.rank?"),
        ("lora.lora_alpha=8", "Did you mean lora.alpha?"),
        ("grpo.num_generations=4", "Did you mean grpo.group_size?"),
        ("optimizer=adamw_bnb_8bit", "Did you mean optimizer._component_=torchao.optim.AdamW8bit?"),
        ("use_vllm=true", "Remove it: GRPO samples from the model in training"),
    ],
)
def test_one_key_of_theirs_gets_ours(override, advice):
    assert advice in refusal(None, "model.path=m", override)


@pytest.mark.parametrize(
    ("override", "ours"),
    [("optimizer.learning_rate=1e-4", "optimizer.lr"), ("optimizer._component_=adamw_torch", "torch.optim.AdamW")],
)
def test_their_words_under_optimizer_get_ours(override, ours, command):
    assert f"Did you mean {ours}?" in command("validate", "small_data", override, status=2).err


def test_a_whole_config_of_theirs_is_answered_at_once(tmp_path):
    (path := tmp_path / "axolotl.yaml").write_text(
        "base_model: m\ndatasets:\n  - path: a.jsonl\nsequence_len: 512\nflash_attention: true\n"
    )
    message = refusal(path)
    assert "base_model" in message and "line 1" in message and "Did you mean model.path?" in message
    assert re.search(
        r"datasets +dataset.path\n +sequence_len +tokenizer.max_seq_len\n +flash_attention +\(rem", message
    )


def test_a_flag_of_theirs_gets_our_key(capsys):
    assert main(["run", "--learning_rate", "1e-4"]) == 2
    assert "Did you mean optimizer.lr? Settings take no dashes" in capsys.readouterr().err
