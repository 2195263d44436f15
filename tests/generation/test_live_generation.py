"""Generating from the stages of a training in progress."""

import json

import pytest
import torch

from tests.evaluation.answering import asked, their_answers, their_tokens, write_lines
from tests.models import zoo
from tests.run.harness import Job, assert_same_weights, edited_recipe
from tests.support.live_generation import ENDS, PROMPTS, REQUESTS, assert_same_completions, sample, train
from tests.support.parity import with_engine
from tests.support.ranks import on_shared_ranks
from tests.support.tiers import slow
from tuner.core import ranks
from tuner.errors import RunError, UserError
from tuner.generation.request import Request
from tuner.generation.sampling import Sampling

LORA = "lora.rank=2 lora.dropout=0.2"
# By the settings that they share with one process.
LAYOUTS = [
    ("", "pipeline_parallel_dim=2 tensor_parallel_dim=2 sequence_parallel=true"),
    ("", "context_parallel_dim=2 enable_activation_checkpointing=true"),
    ("", "pipeline_parallel_dim=2 pipeline_schedule=interleaved_1f1b"),
    (LORA, "data_parallel_replicate_dim=2 fsdp_reshard_after_forward=false"),
    (f"{LORA} lora.quantize_base=true", "tensor_parallel_dim=2"),
]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return zoo.make(tmp_path_factory.mktemp("llama"), "llama", zoo.SIZES | {"num_hidden_layers": 4})


def with_and_without_sampling(jobs):
    results = []
    for folder, settings in jobs:
        (completions, trained), (_, undisturbed) = train(folder, settings), train(folder, settings, samples=False)
        assert trained.keys() == undisturbed.keys() and (trained or ranks.rank() > 0)
        assert all(torch.equal(trained[name], undisturbed[name]) for name in trained), settings
        results.append(completions)
    return results


@pytest.mark.parametrize(
    ("processes", "layouts"), [(2, [("", "pipeline_parallel_dim=2")]), *slow((4, LAYOUTS))], ids=["pp2", "four ranks"]
)
def test_no_layout_changes_a_sample_and_no_sample_changes_the_training(processes, layouts, llama, tmp_path):
    gpt2 = zoo.make(tmp_path, *zoo.FALLBACK["gpt2"])
    cases = [*((llama, *each) for each in layouts), (gpt2, "", "")]
    by_rank = on_shared_ranks(processes, with_and_without_sampling, [(folder, f"{a} {b}") for folder, a, b in cases])
    assert all(each == by_rank[0] for each in by_rank)
    alone = {(folder, shared): None for folder, shared, _ in cases}
    alone = dict(zip(alone, with_and_without_sampling(alone), strict=True))
    for (folder, shared, layout), completions in zip(cases, by_rank[0], strict=True):
        assert_same_completions(completions, alone[folder, shared], layout)
    for folder in (llama, gpt2):
        model = zoo.load(folder)
        greedy = [their_tokens(model, each.prompt, each.max_new_tokens, ENDS) for each in REQUESTS]
        assert [each.text_tokens for each in alone[folder, ""][0]] == greedy


def test_mixed_precision_samples_without_changing_the_training(llama):
    (completions,) = with_and_without_sampling([(llama, "dtype=mixed enable_activation_checkpointing=true")])
    assert completions[0] != completions[-1]


def test_completions_keep_their_end_token_and_have_transformers_log_probabilities(llama):
    requests = [Request(0, PROMPTS[0], 9, ENDS, sample=n) for n in range(12)]
    completions = with_engine(llama, "", lambda engine: sample(engine, requests, Sampling(1.3)))
    assert {each.finish_reason for each in completions} == {"eos", "length"}
    model = zoo.load(llama)
    for each in completions:
        assert (each.tokens[-1] in ENDS) == (each.finish_reason == "eos")
        logits = model(torch.tensor([PROMPTS[0] + each.tokens])).logits[0, len(PROMPTS[0]) - 1 : -1]
        expected = (logits / 1.3).log_softmax(-1)[range(len(each.tokens)), each.tokens]
        assert each.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_draw_depends_on_its_key_alone(llama):
    def draws(engine):
        def tokens(row=0, number=0, others=(), **keys):
            request = Request(row, PROMPTS[0], 8, (), sample=number)
            return tuple(sample(engine, [*others, request], Sampling(2.0, **keys))[-1].tokens)

        assert tokens() == tokens(others=REQUESTS) == tokens()
        assert len({tokens(), tokens(row=1), tokens(number=1), tokens(step=1), tokens(seed=1)}) == 5

    with_engine(llama, "", draws)


def refusals(folder):
    def attempts(engine):
        with pytest.raises(UserError, match="different prompts"):
            sample(engine, REQUESTS[ranks.rank() :], Sampling())
        with pytest.raises(UserError, match="needs at least one"):
            sample(engine, [Request(0, [], 1, ())], Sampling())
        with torch.no_grad():
            for _, parameter in engine.stages.named_parameters():
                parameter.fill_(torch.nan)
        with pytest.raises(RunError, match="not finite"):
            sample(engine, REQUESTS, Sampling(1.0, top_p=0.5))
        return all(stage.training for stage in engine.stages)

    return with_engine(folder, "pipeline_parallel_dim=2", attempts)


def test_every_rank_of_a_pipeline_gets_a_refusal(llama):
    assert on_shared_ranks(2, refusals, llama) == [True, True]


def test_a_recipe_samples_in_its_loop_and_a_resume_draws_the_same(tiny_model, tmp_path, capsys):
    line = "                grad_norm = engine.update_weights()\n"
    sampling = (
        "                drawn = run.generate(['Hi', 'Hi'], 5, temperature=2.0)\n"
        "                greedy = run.generate([tuner.Prompt([{'role': 'user', 'content': 'Hi'}])], 5)\n"
        "                print(__import__('json').dumps([answer.text for answer in drawn + greedy]))\n"
    )
    recipe = edited_recipe(tmp_path / "sampling.py", (line, line + sampling))
    rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": f"{n}?", "completion": "Yes"} for n in range(12)])
    job = Job(tiny_model, rows, tmp_path / "sampled").plus("dataset.system_prompt=S", "max_steps=3")

    def printed():
        return [json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith("[")]

    job.train(recipe=recipe)
    texts = printed()
    assert len({text for step in texts for text in step[:2]}) == 6
    assert [texts[-1][2].strip()] == their_answers(job.out / "final", [asked("Hi", "S")], 5)
    resumed, plain = job.at(tmp_path / "resumed"), job.at(tmp_path / "plain")
    resumed.stop_after(1, recipe=recipe)
    resumed.train(recipe=recipe)
    assert printed() == texts
    plain.train()
    assert_same_weights(job.out / "final", plain.out / "final")
