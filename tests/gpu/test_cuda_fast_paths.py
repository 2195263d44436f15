"""The paths that check themselves on first use. A test fails if one was dropped, though its answers are then right."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch

from tests.evaluation.answering import our_tokens, their_tokens
from tests.models import zoo
from tests.support.parity import make_steps, our_training, plain_training
from tests.support.prefixes import alike
from tests.support.tiny import make_model
from tuner.generation import static_step
from tuner.models import attention, attention_kernels, flex_kernel
from tuner.models.kernel_check import Heads, find_fault

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PROMPTS = [[7, 8, *range(10 * n, 10 * n + length)] for n, length in enumerate([1, 12, 4, 9, 7, 2], 1)]
MOST = [90, 5, 30, 1, 9, 20]
ENDS = [262]


@pytest.fixture
def graphs(monkeypatch):
    made, capture = [], static_step.capture
    monkeypatch.setattr(static_step, "capture", lambda *args: made.append(capture(*args)) or made[-1])
    return made


@pytest.mark.parametrize("name", ["mistral", "qwen3", "gemma2", "gpt2"])
def test_greedy_answers_are_transformers(name, graphs, tmp_path, caplog):
    folder = zoo.make(tmp_path, *(zoo.NATIVE | zoo.FALLBACK)[name])
    model, most = zoo.load(folder), [min(each, 30) for each in MOST]
    expected = [their_tokens(model, *each, ENDS) for each in zip(PROMPTS, most, strict=True)]
    assert our_tokens(folder, PROMPTS, most, ENDS, "device=cuda", "dtype=fp32", "batch_size=3") == expected
    assert bool(graphs) == (name in zoo.NATIVE)
    assert "CUDA graph" not in caplog.text


@pytest.mark.parametrize("compiled", ["false", "true"])
def test_graphs_change_no_answer_in_bf16(compiled, graphs, tiny_model, monkeypatch, caplog):
    answer = partial(our_tokens, tiny_model, PROMPTS, MOST, ENDS, "device=cuda", "dtype=bf16", f"compile={compiled}")
    replayed = answer()
    assert len(graphs) > 1
    assert "CUDA graph" not in caplog.text
    monkeypatch.setattr(static_step, "capture", lambda function, device: function)
    assert replayed == answer()


def test_flex_attention_serves_gemma2s_heads():
    assert flex_kernel._passes_check(Heads(8, 4, 256, torch.bfloat16, torch.device("cuda")), 1 / 16, 100, 1.0, False)


@pytest.mark.parametrize("window", [None, 128])
def test_flex_attention_serves_gpt_osss_sinks(window):
    assert flex_kernel._passes_check(Heads(64, 8, 64, torch.bfloat16, torch.device("cuda")), 1 / 8, window, None, True)


def test_heads_too_wide_for_flash_attention_go_to_another_kernel():
    settings, heads = {"scale": 0.05, "window": None}, Heads(8, 2, 512, torch.bfloat16, torch.device("cuda"))
    reference = partial(attention_kernels.eager_attention, **settings, cap=None, attention_dropout=None)
    assert find_fault(partial(attention_kernels.attend, **settings), reference, heads) is None


def test_soft_caps_train_through_flex_attention(tmp_path, monkeypatch):
    torch.compiler.reset()
    family, config = zoo.NATIVE["gemma2"]
    folder = zoo.make(tmp_path, family, config | {"head_dim": 32, "max_position_embeddings": 512})
    calls, kernel = [], attention.flex
    monkeypatch.setattr(attention, "flex", lambda *args: calls.append(1) or kernel(*args))
    steps = make_steps(sizes=(4, 3), longest=300)
    ours = our_training(folder, "device=cuda compile=true enable_activation_checkpointing=true", steps)
    assert calls
    for step, wanted in zip(ours.steps, plain_training(folder, steps).steps, strict=True):
        assert step.loss == pytest.approx(wanted.loss, rel=0.01)
        assert step.grad_norm == pytest.approx(wanted.grad_norm, rel=0.05)


@pytest.mark.parametrize("window", [None, 100])
def test_flash_attention_passes_the_check_and_is_version_3_where_installed(window):
    settings, heads = {"scale": 0.1, "window": window}, Heads(8, 2, 128, torch.bfloat16, torch.device("cuda"))
    reference = partial(attention_kernels.eager_attention, **settings, cap=None, attention_dropout=None)
    assert find_fault(partial(attention_kernels.attend, **settings), reference, heads) is None
    if find_spec("flash_attn_interface") and torch.cuda.get_device_capability()[0] == 9:
        assert torch.nn.attention.current_flash_attention_impl() == "FA3"


def test_a_shared_prefix_takes_no_more_memory_than_as_many_tokens_apart(tmp_path):
    shape = {"hidden_size": 256, "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 64}
    model, peaks = make_model(tmp_path, **shape), []
    for rows in (alike(5, common=0, own=480, trained_from=400), alike(100, common=400, own=20, trained_from=400)):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        our_training(model, "device=cuda compile=false dtype=bf16", [rows], size=100)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] <= 1.2 * peaks[0]
