"""A tiny random model of each family, made and saved by transformers, and the plumbing that their tests share."""

import json
import re
import shutil
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.parity import with_engine
from tests.support.tiny import write_tokenizer

_TEXT_PART = re.compile(r"(language|text)_model\.")
WINDOW = 5  # rows have up to 23 tokens
SIZES = {
    "vocab_size": 263,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,  # which TP 2 must pad
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 258,
}
ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
GEMMA3 = SIZES | ALTERNATING | {"head_dim": 16, "query_pre_attn_scalar": 11}
GEMMA3["rope_parameters"] = {
    "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.1, 3.0, 9.0]}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
# No two of the hidden size, an expert's width and twice that are equal, so that a missed transpose shows.
EXPERTS = SIZES | {"num_hidden_layers": 2, "num_experts_per_tok": 2, "head_dim": 8}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2, "logits_scaling": 4.0}
QWEN35 = SIZES | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 10,
    "linear_num_key_heads": 3,  # which neither TP 2 nor CP 2 divides
    "linear_num_value_heads": 6,
    "rms_norm_eps": 3e-3,  # at 1e-6, the norm of a small head whose output is near zero magnifies both sides' rounding
}
QWEN35_MOE = {key: value for key, value in QWEN35.items() if key != "intermediate_size"} | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 20,
}
QWEN35_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
QWEN35_TOWER |= {"patch_size": 2, "num_position_embeddings": 4}
YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 8, "rope_theta": 300.0}
OLMO3_ROPE = {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 500000.0}}
MINISTRAL3 = SIZES | {"head_dim": 8, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}}
GEMMA4 = SIZES | {
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": WINDOW,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": 263,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 1.5,
    "pad_token_id": 262,
}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
GEMMA4_EXPERTS = GEMMA4 | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 16}
GEMMA4_EXPERTS |= {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "num_hidden_layers": 2}
GEMMA4_EXPERTS |= {"layer_types": None, "attention_k_eq_v": True, "num_global_key_value_heads": 2}
GLM = SIZES | {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_hidden_layers": 2}
LATENT = GLM | {"num_attention_heads": 3, "kv_lora_rank": 14, "qk_rope_head_dim": 8, "qk_nope_head_dim": 6}
DEEPSEEK = LATENT | {"q_lora_rank": 20, "v_head_dim": 10, "first_k_dense_replace": 1, "n_shared_experts": 2}
DEEPSEEK |= {"n_group": 3, "topk_group": 2, "rope_parameters": YARN | {"mscale": 0.8, "mscale_all_dim": 1.2}}
SMOLVLM = {
    "text_config": SIZES | {"model_type": "llama", "num_hidden_layers": 2},
    "vision_config": TOWER | {"image_size": 8, "patch_size": 2},
    "image_token_id": 262,
    "pad_token_id": None,
}
NATIVE = {
    "mistral": ("mistral", SIZES | {"sliding_window": WINDOW}),
    "qwen2": ("qwen2", SIZES | {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}),
    "qwen3": ("qwen3", SIZES | ALTERNATING | {"head_dim": 16, "use_sliding_window": True, "tie_word_embeddings": True}),
    "gemma": ("gemma", SIZES | {"head_dim": 16}),
    "gemma2": (
        "gemma2",
        SIZES
        | {"head_dim": 16, "sliding_window": WINDOW, "query_pre_attn_scalar": 11}
        | {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 1.5},  # low enough to bend every value
    ),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma3-vision": (
        "gemma3",
        {"text_config": GEMMA3, "vision_config": TOWER | {"image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4},
    ),
    "qwen3-moe": (  # expert 10 sorts before 2
        "qwen3_moe",
        EXPERTS | {"num_experts": 11, "moe_intermediate_size": 16, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    ),
    "granite": ("granite", SIZES | GRANITE | {"num_hidden_layers": 2}),
    "granitemoe": ("granitemoe", EXPERTS | GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 3}),
    "mixtral": ("mixtral", EXPERTS | {"num_local_experts": 4, "sliding_window": WINDOW}),
    "qwen3.5": ("qwen3_5_text", QWEN35 | {"tie_word_embeddings": True}),
    "qwen3.5-vision": (
        "qwen3_5",
        {
            "text_config": QWEN35 | {"linear_num_key_heads": 4, "linear_num_value_heads": 4},
            "vision_config": QWEN35_TOWER,
        },
    ),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN35_MOE),
    "qwen3.5-moe-vision": ("qwen3_5_moe", {"text_config": QWEN35_MOE, "vision_config": QWEN35_TOWER}),
    "olmo3": ("olmo3", SIZES | ALTERNATING | {"rope_parameters": OLMO3_ROPE}),
    "smollm3": ("smollm3", SIZES | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": WINDOW}),
    "ministral3-vision": (
        "mistral3",
        {"text_config": MINISTRAL3 | {"model_type": "ministral3"}, "vision_config": TOWER | {"patch_size": 4}},
    ),
    "gemma4-vision": (
        "gemma4",
        {"text_config": GEMMA4 | {"use_double_wide_mlp": True}, "vision_config": GEMMA4_TOWER},
    ),
    "gemma4-moe": ("gemma4_text", GEMMA4_EXPERTS),
    "gpt-oss": ("gpt_oss", EXPERTS | {"num_local_experts": 5, "sliding_window": WINDOW, "swiglu_limit": 0.8}),
    "glm4-moe": ("glm4_moe", GLM | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True}),
    "glm4-moe-lite": (  # its values are wider than its keys
        "glm4_moe_lite",
        LATENT | {"q_lora_rank": None, "v_head_dim": 18, "rope_interleave": False, "attention_bias": True},
    ),
    "deepseek-v3": ("deepseek_v3", DEEPSEEK),
    "phi3": ("phi3", SIZES | {"sliding_window": WINDOW}),
    "phi4-mini": (
        "phi3",
        SIZES
        | {"original_max_position_embeddings": 12, "tie_word_embeddings": True}  # some rows are longer
        | {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.75}},
    ),
}
# Between them, these have each kind of layer. For most others, `make test` checks only logits and gradients.
KINDS = [
    "gemma2",  # windows, soft caps, tied embeddings
    "olmo3",  # norms across all heads
    "phi4-mini",  # fused matrices, LongRoPE
    "qwen3.5-moe",  # recurrent layers, routed and shared experts
    "gemma4-vision",  # keys of other layers, per-layer embeddings, a tower that does not train
    "gpt-oss",  # sinks, transposed experts with biases
    "deepseek-v3",  # latent attention, grouped routing
]

NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
GPT2 = {"vocab_size": 263, "n_embd": 24, "n_layer": 2, "n_head": 2, "bos_token_id": 258, "eos_token_id": 258}
FALLBACK = {
    "lfm2": ("lfm2", SIZES | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}),  # it would leak
    "gemma4-mish": (  # an activation that the decoder lacks
        "gemma4",
        {"text_config": GEMMA4 | {"hidden_activation": "mish"}, "vision_config": GEMMA4_TOWER},
    ),
    "idefics3": ("idefics3", SMOLVLM | {"text_config": SIZES | {"model_type": "qwen2", "num_hidden_layers": 1}}),
    "olmoe": (
        "olmoe",
        SIZES | {"num_hidden_layers": 1, "num_experts": 11, "num_experts_per_tok": 2},
    ),  # 10 sorts before 2
    "gpt2": ("gpt2", GPT2 | NO_DROPOUT),
    "phi2": ("phi", SIZES | {"num_hidden_layers": 1}),  # its head has a bias
    "cohere": ("cohere", SIZES | {"num_hidden_layers": 1, "logit_scale": 0.25}),
    "bloom": ("bloom", GPT2),  # its blocks return tuples
}


def auto_class(config):
    import transformers

    sees = getattr(config, "vision_config", None) is not None
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def make(folder, model_type, settings, **changes):
    """Norms, biases and stored buffers are random too, so that losing one shows."""
    from transformers import AutoConfig

    config = AutoConfig.for_model(model_type, **json.loads(json.dumps(settings | changes)))
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # at transformers' rates, a state is forgotten within a token or two
            tensor.copy_(torch.linspace(-4, 0, len(tensor)))
        elif name.endswith("linear_attn.conv1d.weight"):
            tensor.normal_(std=0.5)
        if model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
            tensor.fill_(
                0.3
            )  # it scales no scores, so weights of 1 would make attention sharp enough to magnify rounding
        if tensor.ndim == 1 or name.endswith("_proj_bias"):
            tensor.add_(0.1 * torch.randn_like(tensor))
    model.save_pretrained(folder)
    write_tokenizer(Path(folder))
    return Path(folder)


def folders_of(table, tmp_path_factory):
    return cache(lambda name: make(tmp_path_factory.mktemp(name), *table[name]))


def load(folder):
    """With transformers, which must find every weight and no other."""
    from transformers import AutoConfig

    auto = auto_class(AutoConfig.from_pretrained(folder))
    model, report = auto.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def text_only(model):
    """For the plain loop: freeze the vision tower."""
    if any(_TEXT_PART.search(name) for name, _ in model.named_parameters()):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(bool(_TEXT_PART.search(name)) or name.startswith("lm_head"))


def in_our_names(training, folder):
    """The plain loop's result, with Phi's matrices apart, GPT-2's turned, and nothing of a vision tower."""
    config = json.loads((folder / "config.json").read_text())

    def renamed(tensors):
        found = {}
        for name, tensor in tensors.items():
            if any(map(_TEXT_PART.search, tensors)) and not (_TEXT_PART.search(name) or "lm_" in name):
                continue
            name = _TEXT_PART.sub("", name)
            if config["model_type"] == "phi3" and "qkv_proj" in name:
                found |= {name.replace("qkv", n): t for n, t in zip("qkv", tensor.split([48, 24, 24]), strict=True)}
            elif config["model_type"] == "phi3" and "gate_up" in name:
                found |= {name.replace("gate_up", n): t for n, t in zip(["gate", "up"], tensor.chunk(2), strict=True)}
            else:
                found[name] = (
                    tensor.T if config["model_type"] == "gpt2" and ".c_" in name and tensor.ndim == 2 else tensor
                )
        return found

    training.weights = renamed(training.weights)
    for step in training.steps:
        step.gradients = renamed(step.gradients)
    return training


def our_logits(folder, tokens, settings="", **options):
    """For all but the last token, [tokens - 1, vocabulary]."""
    from tuner.core.batch import Batch, Row, TokenSequence
    from tuner.parallel.context_parallel import make_inputs

    def forward(engine):
        sequence = TokenSequence(0, tokens.numpy(), torch.ones_like(tokens).bool().numpy())
        inputs = make_inputs(Batch.from_rows([Row(0, [sequence])]), engine.mesh)
        with torch.no_grad():
            return engine.stages[0](None, inputs, score=lambda head: head.map_logits(lambda logits, _: logits))

    return with_engine(folder, settings, forward, **options)


def their_logits(folder, tokens):
    with torch.no_grad():
        return load(folder)(tokens[None]).logits[0, :-1]


def train_and_export(folder, settings, steps, destination):
    """Call on every rank."""
    from tests.support.parity import micro_batches
    from tuner.checkpoint.export import Export, export_model
    from tuner.checkpoint.model_files import model_files
    from tuner.core.model_source import TokenizerFiles

    def run(engine):
        for number, rows in enumerate(steps, 1):
            engine.begin_step(number, len(steps))
            engine.forward_backward(micro_batches(rows, engine.mesh))
            engine.update_weights()
        stages = engine.stages
        files = model_files(stages.config, {}, TokenizerFiles(files={}, vocab_size=259, end_token_ids=()))
        export = Export(files=files, names=stages.exported_names, dtype="fp32", shard_gib=1)
        export_model(stages, destination, export, lambda: None)

    return with_engine(folder, settings, run)


def stored_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_export_is(export, source, expected):
    """It has the source's form, transformers finds the plain loop's weights in it, and the rest is untouched."""
    from tests.support.parity import Training, assert_same_tensors, weights_of

    before, after = stored_tensors(source), stored_tensors(export)
    assert {name: t.shape for name, t in after.items()} == {name: t.shape for name, t in before.items()}
    for name in before:
        if "vision" in name or "visual" in name or "layer_scalar" in name:
            assert torch.equal(after[name], before[name]), name
    loaded = Training(weights={name: p.detach() for name, p in weights_of(load(export)).items()})
    assert_same_tensors(in_our_names(loaded, export).weights, expected.weights, 1e-4, "exported weight")


def edit_config(folder, *, without=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in without}))
    return folder


def with_tensors(source, folder, changes):
    """A copy of a model with these tensors replaced or added; None removes one."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = {name: tensor for name, tensor in (stored_tensors(source) | changes).items() if tensor is not None}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
