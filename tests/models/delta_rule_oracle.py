"""The delta rule as a loop over tokens, and random inputs for it."""

import torch
from torch.nn.functional import logsigmoid

from tuner.models.delta_net.delta_rule import DeltaInputs

KEY_SIZE, VALUE_SIZE = 6, 5


def random_inputs(tree, key_heads=2, value_heads=4, strongest_decay=1.0, key_size=KEY_SIZE, value_size=VALUE_SIZE):
    torch.manual_seed(0)
    tokens = tree.starts[-1]
    q, k = torch.randn(2, tokens, key_heads, key_size)
    log_decay = -strongest_decay * torch.rand(tokens, value_heads) ** 8  # weak ones follow strong ones
    parts = q, k, torch.randn(tokens, value_heads, value_size), log_decay, logsigmoid(torch.randn(tokens, value_heads))
    return DeltaInputs(*(part.requires_grad_() for part in parts))


def recurrence(x, state):
    """Token by token, in fp64. Returns the outputs and the last state."""
    q, k, v, log_decay, log_beta = (each.double() for each in x)
    q, k = ((each / (each.square().sum(2, keepdim=True) + 1e-6).sqrt()) for each in (q, k))
    q, k = (each.repeat_interleave(v.shape[1] // k.shape[1], 1) for each in (q, k))
    outputs = []
    for t in range(len(v)):
        state = state * log_decay[t].exp()[:, None, None]
        update = log_beta[t].exp()[:, None] * (v[t] - torch.einsum("hk,hkv->hv", k[t], state))
        state = state + k[t, :, :, None] * update[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", q[t], state) / k.shape[2] ** 0.5)
    return torch.stack(outputs), state


def recurrence_over(x, tree):
    results = []
    for start, stop, parent in zip(tree.starts, tree.starts[1:], tree.parents, strict=False):
        empty = torch.zeros(x.v.shape[1], x.k.shape[2], x.v.shape[2], device=x.v.device)
        results.append(recurrence([each[start:stop] for each in x], results[parent][1] if parent >= 0 else empty))
    return torch.cat([output for output, _ in results])


def assert_same_function(ours, expected, inputs, tolerance=1e-5):
    grad = torch.randn_like(ours)
    found, wanted = ([y, *torch.autograd.grad(y, inputs, grad.to(y.dtype))] for y in (ours, expected))
    for each, other in zip(found, wanted, strict=True):
        torch.testing.assert_close(
            each.float(), other.float(), rtol=0, atol=tolerance * max(1, other.abs().max().item())
        )
