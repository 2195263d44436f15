"""The bucketed decoding step that a GPU replays as a graph, on CPU, against transformers' `generate`."""

import pytest
import torch

from tests.evaluation.answering import our_tokens, their_tokens
from tests.generation.traces import trace_in_place_of_graphs
from tests.models import zoo
from tests.support.ranks import run_ranks
from tests.support.tiers import slow
from tuner.generation import static_step

PROMPTS = [[7, 8, *range(10 * n, 10 * n + length)] for n, length in enumerate([1, 12, 4, 9, 7, 2], 1)]
MOST = [12, 5, 10, 1, 9, 3]
ENDS = [262]


@pytest.fixture
def captures(monkeypatch):
    return trace_in_place_of_graphs(monkeypatch)


def answers_of(folder, prompts=PROMPTS, most=MOST, **options):
    model = zoo.load(folder)
    return [their_tokens(model, *each, ENDS, **options) for each in zip(prompts, most, strict=True)]


@pytest.mark.parametrize("name", ["gemma2", *slow("mistral")])
def test_replayed_steps_give_transformers_answers(name, captures, tmp_path, caplog):
    folder = zoo.make(tmp_path, *zoo.NATIVE[name])
    assert our_tokens(folder, PROMPTS, MOST, ENDS, "batch_size=3") == answers_of(folder)  # slots are refilled
    assert 1 <= len(captures) <= 3
    assert "CUDA graph" not in caplog.text


def test_a_cache_that_grows_gets_a_new_graph(captures, tiny_model, caplog):
    expected = answers_of(tiny_model, PROMPTS[:1], [80])
    assert len(expected[0]) == 80
    assert our_tokens(tiny_model, PROMPTS[:1], [80], ENDS) == expected
    assert len(captures) == 2
    assert "CUDA graph" not in caplog.text


def test_longrope_is_never_replayed(captures, tmp_path):
    folder = zoo.make(tmp_path, *zoo.NATIVE["phi4-mini"])
    assert our_tokens(folder, PROMPTS, MOST, ENDS) == answers_of(folder, use_cache=False)
    assert not captures


def stale(function, device):
    result = function()
    return lambda: result


def refused(function, device):
    raise RuntimeError("called a synchronizing CUDA operation")


@pytest.mark.parametrize(("capture", "reason"), [(stale, "logits differed"), (refused, "synchronizing")])
def test_a_faulty_graph_is_dropped_and_changes_no_answer(capture, reason, tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(static_step, "_DEVICES", {"cpu"})
    monkeypatch.setattr(static_step, "capture", capture)
    assert our_tokens(tiny_model, PROMPTS, MOST, ENDS) == answers_of(tiny_model)
    assert caplog.text.count(reason) == 1


def test_cudnn_is_off_only_while_generating(tiny_model):
    seen = set()
    hook = torch.nn.modules.module.register_module_forward_hook(
        lambda *_: seen.add(torch.backends.cuda.cudnn_sdp_enabled())
    )
    with hook:
        our_tokens(tiny_model, PROMPTS[:1], [2], ENDS)
    assert seen == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def _with_static_steps(folder, *settings):
    static_step._DEVICES = {"cpu"}  # in a process of its own
    return our_tokens(folder, PROMPTS[:3], MOST[:3], ENDS, *settings)


def test_ranks_that_share_out_experts_still_meet_in_every_pass(tmp_path):
    folder = zoo.make(tmp_path, *zoo.NATIVE["qwen3-moe"])
    expected = answers_of(folder, PROMPTS[:3], MOST[:3])
    for settings in ([], ["expert_parallel_dim=2"]):
        assert run_ranks(2, _with_static_steps, folder, *settings, timeout=120) == [expected] * 2
