"""The transforms on a GPU, in bf16 and compiled, against the CPU in fp32, which the other tests hold to peft."""

import pytest
import torch

from tests.support.parity import assert_same_tensors, make_steps, our_training
from tests.support.tiny import make_model
from tuner.transforms.nf4 import NF4, pack

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

STEPS = make_steps(sizes=(7, 5))
SIZES = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = SIZES | {"head_dim": 32, "num_hidden_layers": 2, "initializer_range": 0.05}
    folder = make_model(tmp_path_factory.mktemp("model"), **sizes)
    from safetensors.torch import load_file, save_file

    # As published weights are, so that both precisions round them to the same codes.
    path = folder / "model.safetensors"
    save_file({name: tensor.bfloat16() for name, tensor in load_file(path).items()}, path)
    return folder


@pytest.mark.parametrize(
    ("method", "on_gpu"),
    [
        ("lora.tokens=[3,200]", "dtype=fp32"),
        ("lora.tokens=[3,200]", "compile=true enable_activation_checkpointing=true"),
        ("lora.use_dora=true lora.dropout=0.1", "compile=true"),
        ("lora.quantize_base=true", "compile=true"),
        ("lora.quantize_base=true lora.use_dora=true", "dtype=bf16"),
        ("lora.quantize_base=true", "fsdp_cpu_offload=true"),  # FSDP copies the packed words
        ("qat.weight_bits=8", "dtype=mixed"),
        ("qat.weight_bits=8 qat.int8_activations=true lora.rank=8", "compile=true"),
    ],
)
def test_a_method_trains_as_on_the_cpu(method, on_gpu, model):
    wanted = our_training(model, method, STEPS)
    found = our_training(model, f"{method} device=cuda compile=false {on_gpu}", STEPS)
    scalars, tensors = (1e-4, 1e-3) if "fp32" in on_gpu else (1e-2, 0.2)
    for ours, theirs in zip(found.steps, wanted.steps, strict=True):
        assert ours.loss == pytest.approx(theirs.loss, rel=scalars)
        assert_same_tensors(ours.gradients, theirs.gradients, tensors, "gradient")


@pytest.mark.parametrize("compiled", [False, True])
def test_nf4_has_the_bits_that_it_has_on_the_cpu(compiled):
    weight, nf4 = torch.randn(256, 512, generator=torch.Generator().manual_seed(0)), NF4(64)
    packed, wanted = pack(weight.cuda(), 64, torch.bfloat16), pack(weight, 64, torch.bfloat16)
    copy = torch.empty_like(packed)
    torch._foreach_copy_([copy], [packed])  # as FSDP does
    assert torch.equal(copy.cpu().view(torch.int16), wanted.view(torch.int16))
    nf4.decode.compiled = compiled
    assert torch.equal(nf4.matrix(copy).cpu(), NF4(64).matrix(wanted))
