"""Windows, soft caps and the fallback on a GPU, against transformers in fp32."""

from functools import cache

import pytest
import torch

from tests.models import vision_zoo, zoo
from tests.support.parity import assert_close, assert_same_training, make_steps, our_training, plain_training
from tuner.core.model_inputs import Spans
from tuner.models.attention_kernels import attend, eager_attention

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
STEPS = make_steps(sizes=(4, 3), longest=60)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return zoo.folders_of(zoo.NATIVE | zoo.FALLBACK, tmp_path_factory)


@pytest.fixture(scope="module")
def oracle(folder):
    return cache(lambda name: zoo.in_our_names(plain_training(folder(name), STEPS, change=zoo.text_only), folder(name)))


@pytest.mark.parametrize("window", [None, 1, 7, 40])
def test_the_flash_kernel_with_more_keys_than_queries(window):
    """As under context parallelism."""
    lengths = [20, 9, 33], [70, 9, 150]
    bounds = (torch.tensor([0, *part], device="cuda").cumsum(0).int() for part in lengths)
    spans = Spans(*lengths, *bounds, None)
    torch.manual_seed(0)
    shapes = [(62, 4, 32), (229, 2, 32), (229, 2, 32)]
    inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    grad = torch.randn_like(inputs[0])
    fused = attend(*inputs, spans, 0.2, window)
    spelt = eager_attention(*(x.float() for x in inputs), spans, 0.2, window, None, None).bfloat16()
    ours, expected = ([output, *torch.autograd.grad(output, inputs, grad)] for output in (fused, spelt))
    torch.testing.assert_close(ours, expected, atol=0.06, rtol=0.03)


@pytest.mark.parametrize(
    "name", ["mistral", "gemma2", "phi4-mini", "qwen3.5", "olmo3", "gpt2", "gemma4-vision", "gpt-oss", "deepseek-v3"]
)
def test_fp32(name, folder, oracle):
    assert_same_training(our_training(folder(name), "device=cuda dtype=fp32", STEPS), oracle(name), 1e-4, 2e-3)


@pytest.mark.parametrize("name", ["mistral", "qwen3", "gemma2", "gemma3", "phi4-mini", "qwen3.5", "gemma4-vision"])
def test_mixed_and_compiled(name, folder, oracle):
    torch.compiler.reset()  # each family would count against torch's limit on recompiling a function
    assert_close(our_training(folder(name), "device=cuda compile=true", STEPS), oracle(name), similarity=0.98)


@pytest.mark.parametrize("name", ["lfm2", "gemma4-mish", "olmoe"])
def test_the_fallback_in_mixed_precision(name, folder, oracle):
    """Rounding sends some tokens to other experts, so only the losses are close."""
    ours = our_training(folder(name), "device=cuda enable_activation_checkpointing=true", STEPS)
    assert [step.loss for step in ours.steps] == pytest.approx([step.loss for step in oracle(name).steps], rel=0.01)


@pytest.mark.parametrize(
    ("name", "part", "settings"),
    [
        ("idefics3", "none", "fsdp_cpu_offload=true"),
        ("qwen3-vl", "projector", "compile=true"),
        ("qwen3.5", "all", "enable_activation_checkpointing=true"),
        ("gemma3", "all", ""),
        ("gemma4", "none", ""),
    ],
)
def test_pictures_in_mixed_precision(name, part, settings, tmp_path):
    model = vision_zoo.make(tmp_path / "model", name)
    steps = vision_zoo.steps_for(vision_zoo.store_of(model))
    ours = our_training(model, f"device=cuda vision.train={part} {settings}", steps, vision_zoo.WITH_TOWER)
    for step, wanted in zip(ours.steps, vision_zoo.their_training(model, part).steps, strict=True):
        assert step.loss == pytest.approx(wanted.loss, rel=0.01)
        assert step.grad_norm == pytest.approx(wanted.grad_norm, rel=0.1)
