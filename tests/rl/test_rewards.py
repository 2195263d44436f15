"""Reward functions under TRL's convention, `tune eval`'s scores as rewards, and the ways in which a reward fails."""

import asyncio
import random
import signal
import time
from functools import partial

import numpy as np
import pytest
import torch

import tuner
from tests.support.ranks import on_shared_ranks
from tests.support.tiers import slow
from tuner.core import ranks
from tuner.errors import RunError, UserError
from tuner.evaluation.questions import Question
from tuner.evaluation.scorers import Scorer
from tuner.generation.prompt import Prompt
from tuner.rl.reward_functions import TrainerState
from tuner.rl.rewards import Rewards
from tuner.rl.rollout import Episode, PromptRow


def episode(text, row=0, truncated=False, chat=False, **columns):
    asked = [{"role": "user", "content": f"Question {row}"}]
    prompt = PromptRow(
        row=row,
        where=f"rows.jsonl, line {row + 1}",
        prompt=asked if chat else f"Question {row}",
        messages=asked,
        token_ids=[1],
        columns=columns,
    )
    tokens = list(text.encode())
    return Episode(
        prompt=prompt,
        sample=0,
        token_ids=tokens,
        drawn=[True] * len(tokens),
        log_probs=[0.0] * len(tokens),
        completion=[{"role": "assistant", "content": text}] if chat else text,
        truncated=truncated,
        answer=text,
    )


EPISODES = [episode("a", 0, level=1), episode("bb", 1, level=2), episode("ccc", 2, topic="x")]
STATE = TrainerState(global_step=3, max_steps=9, epoch=0.5)


def scored(*functions, episodes=EPISODES, step=1, **keys):
    rewards = Rewards(tuner.load_config(model="m", grpo={"rewards": list(functions), **keys}))
    try:
        rewards.check(each.prompt for each in episodes)
        return rewards.score(episodes, step, STATE)
    finally:
        rewards.close()


def length(completions, **kwargs):
    return [len(each) for each in completions]


def test_a_function_gets_what_trl_passes():
    seen = {}

    def reward(**kwargs):
        seen.update(kwargs)
        kwargs["log_metric"]("parsed", 0.5)
        kwargs["log_extra"]("gold", np.array([1, 2, 3]))
        return [0, 0, 0]

    found = scored(reward)
    assert seen.pop("trainer_state") == STATE
    assert {name: value for name, value in seen.items() if not name.startswith("log_")} == {
        "prompts": ["Question 0", "Question 1", "Question 2"],
        "completions": ["a", "bb", "ccc"],
        "completion_ids": [[97], [98, 98], [99, 99, 99]],
        "level": [1, 2, None],
        "topic": [None, None, "x"],
    }
    assert found.metrics == {"parsed": 0.5} and found.extras == {"gold": [1, 2, 3]}


def test_rewards_are_weighted_and_none_is_left_out():
    async def level(level):
        await asyncio.sleep(0)
        return level

    first = lambda completions, **_: [True, None, None]  # noqa: E731
    found = scored(level, first, first, reward_weights=[2, -1, 0.5])
    assert found.totals == [1.5, 4.0, None]
    assert found.by_name == {"level": [1, 2, None], "lambda": [1, None, None], "lambda_2": [1, None, None]}


@pytest.mark.parametrize("kind", [tuple, iter, np.array, torch.tensor, lambda values: list(torch.tensor(values))])
def test_any_sequence_of_numbers_will_do(kind):
    assert scored(lambda completions: kind(length(completions))).totals == [1, 2, 3]


@pytest.mark.slow
def test_the_rewards_that_trl_ships_run_unchanged():
    from trl import rewards

    texts = ["<think>a</think> \\boxed{\\frac{1}{2}}", "a a a a a a \\boxed{3}"]
    episodes = [episode(text, row, chat=True, solution="$0.5$") for row, text in enumerate(texts)]
    functions = [rewards.think_format_reward, rewards.accuracy_reward, rewards.get_repetition_penalty_reward(2)]
    columns = {
        "completions": [each.completion for each in episodes],
        "completion_ids": [each.token_ids for each in episodes],
        "solution": ["$0.5$"] * 2,
    }
    expected = {function.__name__: function(**columns) for function in functions}
    assert scored(*functions, episodes=episodes).by_name == expected and expected["accuracy_reward"] == [1, 0]


def test_a_function_may_change_its_arguments_and_use_alarms():
    def careless(completion_ids, **kwargs):
        signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.SIG_IGN))  # only the main thread may
        return [each.pop() for each in completion_ids]

    assert scored(careless, careless).totals == [194, 196, 198] and EPISODES[0].token_ids == [97]


def test_async_functions_run_together_on_one_loop():
    met, loops = asyncio.Barrier(2), set()

    async def waiting(completions):
        await met.wait()
        loops.add(asyncio.get_running_loop())
        return length(completions)

    rewards = Rewards(tuner.load_config(model="m", grpo={"rewards": [waiting, waiting]}))
    assert [rewards.score(EPISODES, step, STATE).totals for step in (1, 2)] == [[2, 4, 6]] * 2 and len(loops) == 1
    rewards.close()


def noisy(completions, **kwargs):
    assert ranks.rank() == 0
    return [random.random() + np.random.rand() + torch.rand(()).item() for _ in completions]


def noisy_totals(step):
    return scored(noisy, step=step).totals


def test_a_random_reward_depends_on_the_step_alone_and_is_the_same_on_every_rank():
    before = random.getstate(), torch.get_rng_state().tolist()
    expected = noisy_totals(2)
    assert (random.getstate(), torch.get_rng_state().tolist()) == before
    assert on_shared_ranks(2, noisy_totals, 2) == [expected, expected] and noisy_totals(3) != expected


def on_the_second(action, completions, **kwargs):
    return [action() if each == "bb" else 0.0 for each in completions]


async def sleeps_on_the_second(completions):
    await asyncio.sleep(600 if "bb" in completions else 0)
    return length(completions)


def swallows_interrupts():
    try:
        time.sleep(600)
    except BaseException:
        return 0.0


@pytest.mark.parametrize(
    ("reward", "problem"),
    [
        (partial(on_the_second, lambda: 1 / 0), r"raised ZeroDivisionError: division by zero \(test_rewards.py, line"),
        (partial(on_the_second, lambda: exit(0)), "raised SystemExit"),
        (partial(on_the_second, lambda: float("nan")), "returned nan"),
        (partial(on_the_second, lambda: -1e300), "returned -1e"),
        (partial(on_the_second, lambda: "1"), "returned '1'"),
        (partial(on_the_second, lambda: [1.0]), r"returned \[1.0\]"),
        (partial(on_the_second, lambda: time.sleep(600)), r"did not return within 0.5 s \(test_rewards.py, line"),
        *slow(
            (partial(on_the_second, swallows_interrupts), "did not return"), (sleeps_on_the_second, "did not return")
        ),
    ],
)
def test_a_failure_names_the_reward_and_the_row(reward, problem):
    message = (
        rf"At step 3, the reward \w+the_second {problem}.*\nThe row is rows.jsonl, line 2, and the completion 'bb'"
    )
    with pytest.raises(RunError, match=message):
        scored(length, reward, step=3, timeout=0.5 if "did not" in problem else None)


@pytest.mark.parametrize(
    ("result", "problem"),
    [([1, 2], "2 values for 3 completions"), (1.0, "1.0, which is not a list"), (None, "None, which is not a list")],
)
def test_a_result_of_the_wrong_shape_names_the_rows(result, problem):
    with pytest.raises(RunError, match=f"lambda returned {problem}.\nThe rows were rows.jsonl, line 1; "):
        scored(lambda: result)


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        ("final_numbr", "none of tune eval's scores. Did you mean final_number?"),
        ("final_number", "needs rows with a column `answer` with a number"),
        ("math.pi", "is not a function"),
        (lambda completions, levels: [], "needs the argument levels, .* Did you mean level?"),
        (lambda completion: 0, "Did you mean completions?"),
        (lambda completions, /: [], "by position only"),
        ("__main__.gone", "a function of the notebook or script"),
    ],
)
def test_what_can_be_seen_early_is_refused(reward, expected):
    with pytest.raises(UserError, match=expected):
        scored(reward)


CALLED = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}


@pytest.mark.parametrize(
    ("expected", "answers"),
    [
        ("Half of 2,400.\n#### 1,200", ["It is $1200.", "12", "Half of 2,400.\n#### 1,200", "\\boxed{1200} or 3"]),
        ('{"a": {"b": 1}, "c": true}', ['{"c": true, "a": {"b": 1}}', 'So: {"a": {"b": 1}, "c": 1}', "no"]),
        (CALLED, ['{"name": "add", "arguments": {"a": 1}}', '[TOOL_CALLS]add[ARGS]{"a": 2}', "no"]),
    ],
)
def test_a_score_by_name_is_that_of_tune_eval(expected, answers):
    message, text = (expected, "the call") if expected is CALLED else ({"content": expected}, expected)
    question = Question(Prompt([]), message, {}, False)
    scorer = Scorer(tuner.load_config(model="m"), [question], [text])
    cases = [(answer, cut_off) for answer in answers for cut_off in (False, True)]
    theirs = [scorer.score(question, text, answer, cut_off=cut_off) for answer, cut_off in cases]
    names = [name for name in theirs[0] if expected is not CALLED or name != "exact_match"]
    episodes = [episode(answer, truncated=cut_off, answer=expected) for answer, cut_off in cases]
    assert scored(*names, episodes=episodes).by_name == {name: [each[name] for each in theirs] for name in names}


def test_a_score_leaves_out_the_rows_that_it_does_not_apply_to(caplog):
    episodes = [episode("0", answer=0), episode("0", 1, answer="none"), episode("0", 2)]
    assert scored("final_number", episodes=episodes).totals == [1.0, None, None]
    assert "final_number leaves out 2 rows of 3" in caplog.text
