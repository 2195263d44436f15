"""Runs with the settings that save memory resume exactly, and resuming takes little memory itself."""

import gc
import math
import signal
from functools import cache, partial
from itertools import accumulate, product

import pytest
from torch.profiler import ProfilerActivity, profile

from tests.run.harness import Job, _launch, assert_same_weights, at_step
from tests.support.layouts import ranks_of, settings_of
from tests.support.ranks import run_ranks
from tests.support.tiers import slow
from tests.support.tiny import make_model
from tuner.checkpoint.dcp_chunks import ChunkReader
from tuner.checkpoint.export import DTYPES
from tuner.core.params import local
from tuner.errors import Stopped
from tuner.run.checkpointer import Checkpointer

LEAN = {
    "8bit": "dtype=bf16 optimizer._component_=torchao.optim.AdamW8bit",
    "4bit": "dtype=mixed optimizer._component_=torchao.optim.AdamW4bit enable_fp8_training=true",
    "offloaded": "optimizer_in_bwd=true clip_grad_norm=null fsdp_cpu_offload=true "
    "enable_activation_offloading=true enable_activation_checkpointing=selective",
}


def _count_restores(counts, patch):
    """Note the most bytes that each resume allocates, beside the rank's weights and the largest whole tensor."""
    restore = Checkpointer.restore

    def counting(saving):
        if not saving.latest:
            return
        gc.collect()  # or freeing an earlier launch's tensors could count against this one's
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            restore(saving)
        events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
        peak = max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
        shards = saving._stages.shards
        share = sum(local(shard.parameter).nbytes for shard in shards)
        counts.append((peak, share, max(math.prod(s.spec.shape) * s.parameter.element_size() for s in shards)))

    patch.setattr(Checkpointer, "restore", counting)


def _launch_all(launches):
    counts = []
    outcomes = [_launch(overrides, None, [*faults, partial(_count_restores, counts)]) for overrides, faults in launches]
    return outcomes, counts


@pytest.fixture(scope="module")
def launched(chats, tmp_path_factory):
    """For a setting: an unbroken run, one that was stopped after step 2 and run again, and each rank's count."""
    shape = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 16}
    wide = make_model(tmp_path_factory.mktemp("wide"), intermediate_size=144, num_hidden_layers=2, **shape)
    stop = at_step(2, partial(signal.raise_signal, signal.SIGTERM))

    def launch(name, layout):
        root = tmp_path_factory.mktemp(name)
        whole = Job(wide, chats, root / "whole").plus("max_steps=4", *LEAN[name].split())
        broken, settings = whole.at(root / "broken"), settings_of(layout).split()
        launches = [(job.overrides(*settings), faults) for job, faults in [(whole, ()), (broken, [stop]), (broken, ())]]
        (outcomes, *_), counts = zip(*run_ranks(ranks_of(layout), _launch_all, launches), strict=True)
        outcomes[0].ended(type(None))
        outcomes[1].ended(Stopped)
        assert "Resuming" in outcomes[2].ended(type(None)).log
        return whole, broken, counts

    return cache(launch)


def cases(*names):
    return [*product([name for name in names if name != "4bit"], ["fsdp2"]), *slow(*product(names, ["tp2 fsdp2"]))]


@pytest.mark.parametrize(("name", "layout"), cases(*LEAN))
def test_a_stopped_and_resumed_run_is_the_unbroken_one(name, layout, launched):
    whole, broken, _ = launched(name, layout)
    for key in ("loss", "grad_norm"):
        assert broken.column(key) == whole.column(key)
    assert_same_weights(broken.out / "final", whole.out / "final")


@pytest.mark.parametrize(("name", "layout"), cases("8bit", "4bit"))
def test_the_saved_state_is_quantised(name, layout, launched):
    assert any("exp_avg_codes" in key for key in ChunkReader(launched(name, layout)[1].checkpoint(2)).tensors)


@pytest.mark.parametrize(("name", "layout"), cases("8bit"))
def test_quantised_state_resumes_on_one_process(name, layout, launched, tmp_path):
    whole, broken, _ = launched(name, layout)
    alone = whole.at(tmp_path / "alone")
    alone.train(f"resume_from_checkpoint={broken.checkpoint(2)}")
    assert alone.column("loss") == pytest.approx(whole.column("loss"), rel=0.01)


@pytest.mark.parametrize(("name", "layout"), cases("offloaded"))
def test_loading_takes_no_more_than_a_ranks_share_and_two_tensors(name, layout, launched):
    """With fp32 AdamW, weights are filled in place, beside two moments."""
    for [(peak, weights, largest)] in launched(name, layout)[2]:
        assert 2 * weights <= peak <= 2 * weights + 2 * largest


@pytest.mark.parametrize(("before", "after"), [("bf16", "fp32"), *slow(("fp32", "bf16"))])
def test_the_optimizers_state_follows_a_change_of_dtype(before, after, job, unbroken):
    job.stop_after(2, f"dtype={before}")
    job.train(f"dtype={after}", f"resume_from_checkpoint={job.checkpoint(2)}")
    assert job.column("loss") == pytest.approx(unbroken.column("loss"), rel=0.01)
    assert {tensor.properties.dtype for tensor in ChunkReader(job.checkpoint(6)).tensors.values()} == {DTYPES[after]}
