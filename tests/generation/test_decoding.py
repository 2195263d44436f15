"""Tokens against transformers' `generate`, for each family and layout."""

import random
from collections import Counter
from functools import cache

import pytest
import torch

from tests.evaluation.answering import END, our_tokens, run_jobs, their_tokens
from tests.models import zoo
from tests.support.ranks import on_shared_ranks
from tests.support.tiers import quick_of
from tuner.core.randomness import key_of, mix, mix_with_range
from tuner.generation.sampling import Sampling

NATIVE = {"llama": ("llama", zoo.SIZES | {"attention_bias": True}), **zoo.NATIVE}
_RANDOM = random.Random(0)
# They open alike, as under a system prompt, and start on both sides of LongRoPE's limit and of the windows.
PROMPTS = [[7, 8, 9, *(_RANDOM.randrange(256) for _ in range(length))] for length in (1, 12, 4, 9, 7, 1)]
MOST = [12, 5, 10, 1, 9, 3]
ENDS = (END, *range(0, 256, 23))  # so that some answers end early
DRAWN = ("temperature=1.5", "top_k=40", "top_p=0.95")


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    @cache
    def case(name):
        folder = zoo.make(tmp_path_factory.mktemp(name), *(NATIVE | zoo.FALLBACK)[name])
        model = zoo.load(folder)
        # Past LongRoPE's limit all keys change, so only a pass over the whole sequence is an oracle.
        options = {"use_cache": False} if name == "phi4-mini" else {}
        return folder, [their_tokens(model, *each, ENDS, **options) for each in zip(PROMPTS, MOST, strict=True)]

    return case


@pytest.mark.parametrize("name", quick_of(NATIVE | zoo.FALLBACK, ["llama", *zoo.KINDS, "gpt2", "lfm2"]))
def test_greedy_answers_are_transformers(case, name):
    folder, expected = case(name)
    assert sum(map(len, expected)) > 12
    assert our_tokens(folder, PROMPTS, MOST, ENDS) == expected
    assert our_tokens(folder, PROMPTS[:1], MOST[:1], ENDS) == expected[:1]
    if name in NATIVE:  # slots are refilled, and prompts take several passes
        assert our_tokens(folder, PROMPTS, MOST, ENDS, "batch_size=2", "micro_batch_tokens=2") == expected


def test_the_cache_grows(case):
    folder, prompts = case("llama")[0], [PROMPTS[0], PROMPTS[1][1:]]
    expected = [their_tokens(zoo.load(folder), prompt, 90, [262]) for prompt in prompts]
    assert max(map(len, expected)) == 90
    assert our_tokens(folder, prompts, [90, 90], [262]) == expected


@pytest.mark.slow
def test_no_layout_changes_an_answer(case):
    llama, drawn = case("llama")[0], our_tokens(case("llama")[0], PROMPTS, MOST, ENDS, *DRAWN)
    jobs = [(case(name)[0], PROMPTS, MOST, ENDS, "tensor_parallel_dim=2") for name in NATIVE]
    jobs += [(llama, PROMPTS, MOST, ENDS, *DRAWN, *layout) for layout in ([], ["tensor_parallel_dim=2"])]
    jobs += [(case("gpt2")[0], PROMPTS, MOST, ENDS), (llama, PROMPTS[:1], MOST[:1], ENDS)]  # a rank has no row
    expected = [*(case(name)[1] for name in NATIVE), drawn, drawn, case("gpt2")[1], case("llama")[1][:1]]
    assert on_shared_ranks(2, run_jobs, jobs) == [expected] * 2


def test_tp_groups_share_the_rows(case):
    folder, expected = case("qwen3")
    assert (
        on_shared_ranks(4, our_tokens, folder, PROMPTS[:5], MOST[:5], ENDS, "tensor_parallel_dim=2")
        == [expected[:5]] * 4
    )


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_draws_follow_the_seed_alone(case, name):
    folder, greedy = case(name)
    drawn = our_tokens(folder, PROMPTS, MOST, ENDS, *DRAWN)
    assert drawn == our_tokens(folder, PROMPTS, MOST, ENDS, *DRAWN, "batch_size=1")
    assert greedy != drawn != our_tokens(folder, PROMPTS, MOST, ENDS, *DRAWN, "seed=1")


@pytest.mark.parametrize(("top_k", "top_p"), [(None, None), (5, None), (None, 0.7), (6, 0.8), (99, 0.01)])
def test_draws_have_transformers_distribution(top_k, top_p):
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    logits = torch.randn(1, 12, generator=torch.Generator().manual_seed(0))
    warped = TopKLogitsWarper(top_k or 12)(None, TemperatureLogitsWarper(0.7)(None, logits))
    expected, sampling = TopPLogitsWarper(top_p or 1.0)(None, warped).softmax(-1), Sampling(0.7, top_k, top_p)
    torch.testing.assert_close(sampling.warp(logits).softmax(-1), expected)
    tokens, log_probs = sampling.choose(logits.expand(3000, -1), [(n // 50, n % 5, n % 50 // 5) for n in range(3000)])
    torch.testing.assert_close(log_probs.exp(), expected[0, tokens])
    counts = Counter(tokens.tolist())
    assert [counts[token] / 3000 for token in range(12)] == pytest.approx(expected[0].tolist(), abs=0.03)
    assert all(expected[0, token] > 0 for token in counts)


def test_equal_logits_are_kept_together_and_nan_is_no_error():
    logits = torch.tensor([[0.4, 0.2, 0.2, 0.15, 0.05], [torch.nan] * 5]).log()
    sampling = Sampling(1.0, top_p=0.5)
    assert sampling.warp(logits)[0].softmax(-1).tolist() == pytest.approx([0.5, 0.25, 0.25, 0, 0])
    assert sampling.choose(logits, [(0, 0, 0), (1, 0, 0)])[1].isnan().tolist() == [False, True]


def test_a_draw_is_the_highest_logit_with_gumbel_noise():
    keys, logits = [(row, 2, 9) for row in range(40)], torch.randn(40, 9000, generator=torch.Generator().manual_seed(0))
    row_keys = torch.tensor([key_of("sample", 5, 3, *key) for key in keys])
    bits = mix(row_keys[:, None], torch.arange(9000))
    assert torch.equal(mix_with_range(row_keys, 9000).long(), bits)
    noise = -(-(1 - (bits.double() + 0.5) / 2**32).log()).log()
    assert torch.equal(Sampling(0.8, seed=5, step=3).choose(logits, keys)[0], (logits / 0.8 + noise).argmax(-1))
