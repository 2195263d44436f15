"""A short training that samples from its live model."""

import pytest
import torch

from tests.evaluation.answering import END
from tests.support.parity import make_steps, micro_batches, with_engine
from tuner.checkpoint.gather import gather_tensors
from tuner.generation.completions import generate
from tuner.generation.request import Request
from tuner.generation.sampling import Sampling

ENDS = (END, *range(0, 256, 17))
PROMPTS = [[7, 8, 9, 40], [7, 8, 9, 40], [7, 8, *range(50, 61)], [7, 8, 3], [7, 8, 99, 98, 97, 96]]
REQUESTS = [Request(0 if n == 1 else n, prompt, 3 + n, ENDS, sample=n % 2) for n, prompt in enumerate(PROMPTS)]


def sample(engine, requests, sampling):
    return generate(engine.stages, requests, sampling, max_batch_tokens=7, max_batch_size=2)


def train(folder, settings, samples=True):
    """The completions before and in each step, and the last weights."""

    def steps(engine):
        completions = [sample(engine, REQUESTS, Sampling())] if samples else []
        for step, rows in enumerate(make_steps((4, 3)), 1):
            engine.begin_step(step, 2)
            if samples:  # one request leaves most ranks with none
                state = torch.get_rng_state()
                completions.append(sample(engine, REQUESTS[:1], Sampling(1.5, step=step)))
                assert torch.equal(state, torch.get_rng_state())
            engine.forward_backward(micro_batches(rows, engine.mesh))
            engine.update_weights()
            if samples:
                completions.append(sample(engine, REQUESTS, Sampling(1.5, 50, 0.95, step=step)))
        return completions, dict(gather_tensors(engine.stages))

    return with_engine(folder, settings, steps)


def assert_same_completions(ours, expected, settings):
    for call, wanted in zip(ours, expected, strict=True):
        assert [(c.tokens, c.finish_reason) for c in call] == [(c.tokens, c.finish_reason) for c in wanted], settings
        for each, other in zip(call, wanted, strict=True):
            assert each.log_probs == pytest.approx(other.log_probs, abs=2e-3), settings
