"""A training leaves the caller's process as it found it."""

import os
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
import transformers

from tests.models import zoo
from tests.support.parity import make_steps, micro_batches, with_engine
from tuner.parallel.host import cpu_training_settings


@pytest.mark.parametrize("interrupted", [False, True])
def test_generators_groups_and_logging_are_put_back(tmp_path, interrupted):
    """transformers runs GPT-2 and reseeds torch for its dropout, and offloading opens a process group."""

    def train(engine):
        engine.begin_step(1, 1)
        engine.forward_backward(micro_batches(make_steps(sizes=(1,))[0], engine.mesh))
        assert dist.is_initialized()
        if interrupted:
            raise KeyboardInterrupt

    def state():
        return torch.get_rng_state().tolist(), dist.is_initialized(), transformers.logging.get_verbosity()

    model = zoo.make(tmp_path, "gpt2", zoo.GPT2)
    before = state()
    with suppress(KeyboardInterrupt):
        with_engine(model, "fsdp_cpu_offload=true", train)
    assert state() == before


@pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="only Linux has this scheduling policy")
def test_the_scheduling_policy_is_put_back():
    before = os.sched_getscheduler(0)
    with cpu_training_settings(save_memory=False, several_ranks=True):
        pass
    assert os.sched_getscheduler(0) == before
