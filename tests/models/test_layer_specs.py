"""A layer's spec tells the truth about its module, and code outside tuner/models relies on nothing else."""

import ast
import json
from dataclasses import dataclass, fields, replace
from pathlib import Path

import pytest
import torch

import tuner
from tests.models import zoo
from tests.support.parity import config_for
from tuner.assembly.build import check_tp_plan
from tuner.config.layout import check_layout
from tuner.config.schema.transforms import LoraConfig
from tuner.core.decode_cache import Tier, TokenRange
from tuner.core.layer_spec import Feature, LayerSpec
from tuner.errors import UserError
from tuner.models.attention import AttentionSpec
from tuner.models.builder import build_stage
from tuner.models.families import architecture_of
from tuner.models.mlp import MLPSpec
from tuner.transforms import linears_of
from tuner.transforms.lora_targets import adapter_parameters

PACKAGE = Path(tuner.__file__).parent
# Fields of the concrete specs and architectures, and names of their projections.
PRIVATE_ATTRIBUTES = {"num_heads", "num_kv_heads", "head_dim", "intermediate_size", "rope", "fused_weights", "lack"}
PRIVATE_STRINGS = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "sliding_window"}


def architecture(name):
    model_type, settings = zoo.NATIVE[name]
    return architecture_of(json.loads(json.dumps(settings)) | {"model_type": model_type}, name)


@pytest.mark.parametrize("name", ["mistral", "qwen3", "gemma3", "phi4-mini"])
def test_the_specs_count_what_the_model_holds(name):
    described = architecture(name)
    model = build_stage(described)
    assert described.parameter_count == sum(p.numel() for p in model.parameters() if p.ndim == 2)
    factors = sum(3 * sum(linear.weight.shape) for linear in linears_of(model).values())
    assert adapter_parameters(LoraConfig(rank=3), described) == factors


def test_cache_bytes_are_what_the_cache_holds():
    described, tokens = architecture("qwen3"), 7
    model = build_stage(described)
    cache = model.new_cache([Tier(slots=1, tokens=tokens)], torch.device("cpu"))
    cache.begin([TokenRange(0, 0, tokens)])
    q, k = torch.zeros(tokens, 6, 16), torch.zeros(tokens, 3, 16)
    for block in model.blocks():
        cache.attend(block.self_attn, q, k, k)
    held = sum(each.whole.nbytes for each in cache._layers.values())
    assert described.cache_bytes(tokens, tp=1, itemsize=4) == held


@dataclass(frozen=True, kw_only=True)
class Recurrence(AttentionSpec):
    kind = "recurrent"
    module_name = "linear_attn"
    features = frozenset(Feature) - {Feature.CONTEXT_PARALLEL}


def test_a_new_kind_of_layer_needs_only_its_spec():
    described = architecture("mistral")
    first = described.layers[0]
    mixer = Recurrence(**{field.name: getattr(first.mixer, field.name) for field in fields(first.mixer)})
    narrow = MLPSpec(hidden_size=described.hidden_size, intermediate_size=16)
    hybrid = replace(described, layers=(first, LayerSpec(mixer, narrow)))

    assert build_stage(hybrid).get_parameter("model.layers.1.mlp.up_proj.weight").shape == (16, 48)
    cfg = config_for("m", "tensor_parallel_dim=2")
    assert check_tp_plan(cfg, hybrid, check_layout(cfg, 2))["model.layers.*.linear_attn.o_proj"] == "rowwise"
    cfg = config_for("m", "context_parallel_dim=2")
    with pytest.raises(UserError, match=r"(?s)m has recurrent layers, which do not.*Set context_parallel_dim=1"):
        check_tp_plan(cfg, hybrid, check_layout(cfg, 2))


def test_only_the_models_know_what_a_block_contains():
    """The import rules keep out the classes. compat/ reads torchtune's names for the same things."""
    found = []
    for path in PACKAGE.rglob("*.py"):
        if path.relative_to(PACKAGE).parts[0] in ("models", "compat"):
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            is_attribute = isinstance(node, ast.Attribute) and node.attr in PRIVATE_ATTRIBUTES
            if is_attribute or (isinstance(node, ast.Constant) and node.value in PRIVATE_STRINGS):
                found.append(f"{path.relative_to(PACKAGE)}:{node.lineno}")
    assert not found
