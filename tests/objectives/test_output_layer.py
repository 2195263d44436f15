"""The output layer with a GPU's alignment, and sums whose gradients are taken while the logits are at hand."""

import pytest
import torch

from tuner.core.ops import output_layer


@pytest.fixture
def case(monkeypatch):
    """An odd vocabulary, and chunks of an odd number of targets."""
    monkeypatch.setitem(output_layer._ALIGNMENT, "cpu", 8)
    monkeypatch.setitem(output_layer._CHUNK_LOGITS, "cpu", 4 * 5 * 37)
    torch.manual_seed(0)
    layer = output_layer.OutputLayer(6, 37, bias=True)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    hidden = torch.randn(23, 6, requires_grad=True)
    return layer, hidden, torch.randint(37, (23,)), hidden @ layer.weight.T + layer.bias


def assert_same(ours, expected, layer, hidden):
    found, wanted = ([y, *torch.autograd.grad(y / 7, [hidden, *layer.parameters()])] for y in (ours, expected))
    torch.testing.assert_close(found, wanted)


def test_aligned_rows_change_no_loss(case):
    layer, hidden, targets, logits = case
    expected = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    assert_same(layer.nll_sum(hidden, targets, torch.ones(23), 0.5), expected, layer, hidden)


def test_a_mapped_sum_calls_its_function_once_for_each_target(case):
    layer, hidden, targets, logits = case
    seen, weights = [], torch.tensor([0.3, 0.7])

    def terms(logits, chunk):
        seen.append(len(logits))
        return torch.stack([logits.logsumexp(-1), logits.gather(1, targets[chunk, None])[:, 0]], dim=1)

    expected = terms(logits, slice(None)).sum(0)
    seen.clear()
    total, sums = layer.mapped_sum(hidden, terms, weights, 0.5)
    torch.testing.assert_close(sums, expected)
    assert_same(total, expected @ weights, layer, hidden)
    assert sum(seen) == 23 and max(seen) == 5
