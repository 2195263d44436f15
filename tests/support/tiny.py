"""Tiny models and data sets, made by transformers and tokenizers so that they owe nothing to the code under test."""

import json
import os
import random
from pathlib import Path

import pytest

from tests.support.tiers import missing

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
EVEN = {"vocab_size": 288, "intermediate_size": 48, "num_attention_heads": 12, "num_key_value_heads": 6}
UNEVEN = {"vocab_size": 263, "intermediate_size": 41, "num_attention_heads": 10, "num_key_value_heads": 5}


def write_tokenizer(folder, chat_template=CHATML):
    """A token a byte, and three special tokens: ids 0 to 258."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: i for i, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": chat_template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def make_model(folder, *, seed=0, shard_size="1GB", **config):
    """A random Llama in a Hugging Face folder. Norms and biases are random too, so that losing one shows."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    defaults = {
        **UNEVEN,
        "hidden_size": 30,
        "head_dim": 8,
        "num_hidden_layers": 3,
        "max_position_embeddings": 512,
        "tie_word_embeddings": True,
        "initializer_range": 0.1,
        "bos_token_id": None,
        "eos_token_id": 258,
    }
    settings = defaults | config
    if "hidden_size" not in config:
        settings["hidden_size"] = 3 * settings["num_attention_heads"]
    torch.manual_seed(seed)
    model = LlamaForCausalLM(LlamaConfig(**settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder, max_shard_size=shard_size)
    write_tokenizer(Path(folder))
    return Path(folder)


def make_chats(path, rows=24, seed=0):
    """Conversations of varying length, some with two exchanges."""
    rng = random.Random(seed)

    def text():
        return " ".join(str(rng.randrange(1000)) for _ in range(rng.randint(1, 6)))

    with Path(path).open("w") as file:
        for _ in range(rows):
            roles = ["user", "assistant"] * rng.choice([1, 1, 2])
            print(json.dumps({"messages": [{"role": role, "content": text()} for role in roles]}), file=file)
    return Path(path)


def public_data(name):
    """A path in the public data kept beside the checkout."""
    path = Path(__file__).parents[3] / "shared" / "data" / name
    if not path.exists():
        give_up = pytest.skip if os.environ.get("GITHUB_ACTIONS") else missing  # GitHub's runners have no copy
        give_up(f"the public data set {name} is not beside this checkout")
    return path
