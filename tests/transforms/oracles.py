"""What the transforms must compute, from peft and torchao alone."""

import re

import torch
from torch import nn

from tests.support.parity import plain_training

# TP 2 pads the heads and the MLP, and NF4's blocks are 16 wide but for down_proj's 8.
SIZES = {"hidden_size": 48, "intermediate_size": 72, "num_attention_heads": 6, "num_key_value_heads": 3}
MODELS = {
    "tied": SIZES | {"num_hidden_layers": 2},
    "untied": SIZES | {"num_hidden_layers": 2, "tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True},
}


def load(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def make_adapter(model_folder, folder, **settings):
    """By peft, with every value moved from its start, so that each gradient depends on all of them."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **settings})
    model = get_peft_model(load(model_folder), config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


def with_adapter(model, folder, **options):
    """Changes `model` in place."""
    from peft import PeftModel

    return PeftModel.from_pretrained(model, folder, **options)


def linears(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear) and name != "lm_head"}


def nf4(weight, block):
    """torchao's levels and its search for the nearest, without its second quantisation of the scales."""
    from torchao.quantization import to_nf4

    sample = to_nf4(torch.randn(256, 64))
    blocks = weight.bfloat16().float().reshape(-1, block)
    scales = blocks.abs().amax(1, keepdim=True)
    codes = sample.quantize_tensor_nearest((blocks / scales).flatten(), sample.nf4)
    return (sample.nf4[codes].view_as(blocks) * scales).view_as(weight)


def dequantise_base(model):
    for name, linear in linears(model).items():
        linear.weight.data = nf4(linear.weight.data, 8 if name.endswith("down_proj") else 16)
    return model


def rounded(weight, bits, group):
    from torchao.quantization import IntxWeightOnlyConfig, MappingType, PerGroup, quantize_

    linear = nn.Linear(1, 1, bias=False)
    linear.weight = nn.Parameter(weight.detach().clone(), requires_grad=False)
    mapping = MappingType.SYMMETRIC_NO_CLIPPING_ERR
    quantize_(linear, IntxWeightOnlyConfig(getattr(torch, f"int{bits}"), PerGroup(group), mapping_type=mapping))
    return linear.weight.dequantize()


def fake_quantise(model, bits, group, activations):
    """Each layer multiplies by what torchao makes of its merged weight, and gradients go straight through."""
    from torchao.quantization.qat import IntxFakeQuantizeConfig, IntxFakeQuantizer

    per_token = IntxFakeQuantizer(IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False))

    def forward_of(layer):
        def forward(x):
            weight = layer.weight
            if hasattr(layer, "lora_A"):
                weight = weight + layer.scaling["default"] * layer.lora_B.default.weight @ layer.lora_A.default.weight
            if activations:
                x = per_token(x.detach()) + (x - x.detach())
            return nn.functional.linear(x, rounded(weight, bits, group) + (weight - weight.detach()), layer.bias)

        return forward

    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            layer.forward = forward_of(layer)


_OURS = {
    r"\.lora_A\.default\.weight": ".adapter.a",
    r"\.lora_B\.default\.weight": ".adapter.b",
    r"\.lora_magnitude_vector\.default\.weight": ".adapter.magnitude",
    r"\.token_adapter\.trainable_tokens_delta\.default": ".adapter.rows",
    r"language_model\.": "",
}


def in_our_names(tensors):
    renamed = {}
    for name, tensor in tensors.items():
        for theirs, ours in _OURS.items():
            name = re.sub(theirs, ours, name)
        renamed[name] = tensor
    return renamed


def fused(gradients):
    """Ours, as Phi has them. The first part of a matrix has the one `a`."""
    gradients = dict(gradients)
    for whole, parts in {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}.items():
        for name in [name for name in gradients if f".{parts[0]}." in name]:
            names = [other for part in parts if (other := name.replace(parts[0], part)) in gradients]
            gradients[name.replace(parts[0], whole)] = torch.cat([gradients.pop(other) for other in names])
    return gradients


def trained_only(training):
    training.weights = {name: training.weights[name] for name in training.steps[0].gradients}
    return training


def their_training(folder, steps, adapter=None, before=None, after=None, **options):
    """`before` and `after` change the model before and after peft does."""

    def change(model):
        for call in (before, adapter and (lambda m: with_adapter(m, adapter, is_trainable=True)), after):
            if call:
                call(model)

    training = plain_training(folder, steps, change=change, **options)
    training.weights = in_our_names(training.weights)
    for step in training.steps:
        step.gradients = in_our_names(step.gradients)
    return trained_only(training)


def logits(model, vocab_size=259):
    tokens = torch.randperm(vocab_size, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return model.eval()(input_ids=tokens[None]).logits[0]


def assert_same_logits(ours, theirs, vocab_size=259):
    torch.testing.assert_close(logits(ours, vocab_size), logits(theirs, vocab_size), rtol=0, atol=1e-4)
