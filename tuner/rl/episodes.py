"""Sampling episodes: a group of completions for each prompt, over several turns where the model calls tools."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from tuner.core import ranks
from tuner.core.randomness import key_of
from tuner.core.stage import Stages
from tuner.data.readers.messages import Message
from tuner.generation.completions import generate, sampling_session
from tuner.generation.prompt import PromptEncoder
from tuner.generation.request import Completion, Request
from tuner.generation.sampling import Sampling
from tuner.rl.rollout import Episode, PromptRow
from tuner.rl.tool_format import ToolCall
from tuner.rl.tools import Tools

_CONTEXT_TOKENS = 16  # enough of a prompt's end to see whether it opens the reasoning
_LONGEST_TOKEN = 256  # characters. A result that cannot fit is not tokenised


class _Reply(NamedTuple):
    """What follows from one turn of the model's."""

    messages: list[Message]  # the turn, and the results of its calls
    tokens: list[int]  # those results, up to the model's next turn. Empty if the episode is over
    calls: int
    errors: int
    unanswered: bool  # the model called a tool, and has no turn or no room left for the result


@dataclass
class _Draft:
    """An episode, as far as it has been sampled."""

    prompt: PromptRow
    sample: int
    limit: int  # of `token_ids`
    token_ids: list[int] = field(default_factory=list)
    drawn: list[bool] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    last_turn: str = ""  # as text, without its end token
    context: str = ""  # the end of the text before that turn
    truncated: bool = False
    tool_calls: int = 0
    tool_errors: int = 0

    @property
    def room(self) -> int:
        return self.limit - len(self.token_ids)

    def request(self, eos_token_ids: set[int]) -> Request:
        tokens = self.prompt.token_ids + self.token_ids
        return Request(self.prompt.row, tokens, self.room, eos_token_ids, sample=self.sample, images=self.prompt.images)

    def add_turn(self, turn: Completion, encoder: PromptEncoder) -> None:
        self.context = encoder.decode((self.prompt.token_ids + self.token_ids)[-_CONTEXT_TOKENS:])
        self.last_turn = encoder.decode(turn.text_tokens)
        self.truncated = turn.finish_reason == "length"
        self.token_ids += turn.tokens
        self.drawn += [True] * len(turn.tokens)
        self.log_probs += turn.log_probs

    def add_reply(self, reply: _Reply) -> None:
        self.messages += reply.messages
        self.truncated |= reply.unanswered
        self.tool_calls += reply.calls
        self.tool_errors += reply.errors
        self.token_ids += reply.tokens
        self.drawn += [False] * len(reply.tokens)
        self.log_probs += [0.0] * len(reply.tokens)

    def finished(self, encoder: PromptEncoder) -> Episode:
        completion: str | list[Message] = self.messages
        if not self.messages:  # as TRL decodes it, and never with an end token that is not marked as special
            tokens = self.token_ids if self.truncated else self.token_ids[:-1]
            text = encoder.tokenizer.backend.decode(tokens, skip_special_tokens=True)
            completion = text if isinstance(self.prompt.prompt, str) else [{"role": "assistant", "content": text}]
        return Episode(
            prompt=self.prompt,
            sample=self.sample,
            token_ids=self.token_ids,
            drawn=self.drawn,
            log_probs=self.log_probs,
            completion=completion,
            truncated=self.truncated,
            answer=encoder.reasoning.answer_in(self.last_turn, self.context, self.truncated),
            tool_calls=self.tool_calls,
            tool_errors=self.tool_errors,
        )


def sample_episodes(
    stages: Stages,
    prompts: Sequence[PromptRow],
    sampling: Sampling,
    *,
    encoder: PromptEncoder,
    group_size: int,
    max_new_tokens: int,
    max_batch_tokens: int,
    max_length: int | None = None,
    tools: Tools | None = None,
) -> list[Episode]:
    """`group_size` episodes of the first prompt, then of the next. Every rank passes the same, and gets them all.

    A later turn continues the token ids of the earlier ones, so what is trained is exactly what was sampled.
    `max_new_tokens` bounds an episode's turns and tool results together, and `max_length` those with the prompt.
    """
    longest = min(filter(None, [max_length, stages.architecture.max_positions]))
    drafts = [
        _Draft(prompt, sample, min(max_new_tokens, longest - len(prompt.token_ids)))
        for prompt in prompts
        for sample in range(group_size)
    ]
    ends = set(encoder.eos_token_ids)
    if tools:
        ends.add(ranks.on_rank_zero(lambda: tools.format_for(encoder).end_token_id))
    active, turn = drafts, 0
    with sampling_session(stages):
        while active:
            turn += 1
            requests = [draft.request(ends) for draft in active]
            completions = generate(stages, requests, sampling, max_batch_tokens=max_batch_tokens)
            for draft, completion in zip(active, completions, strict=True):
                draft.add_turn(completion, encoder)
            active = _answer_calls(active, tools, encoder, sampling, turn) if tools else []
    return [draft.finished(encoder) for draft in drafts]


def _answer_calls(
    drafts: list[_Draft], tools: Tools, encoder: PromptEncoder, sampling: Sampling, turn: int
) -> list[_Draft]:
    """Returns the episodes that go on. The tools run on rank 0 alone, so each call runs once in any layout."""
    seed = key_of("tools", sampling.seed, sampling.step, turn, [draft.prompt.row for draft in drafts])
    replies = ranks.on_rank_zero(lambda: _replies(drafts, tools, encoder, seed, is_last=turn == tools.max_turns))
    for draft, reply in zip(drafts, replies, strict=True):
        draft.add_reply(reply)
    return [draft for draft, reply in zip(drafts, replies, strict=True) if reply.tokens]


def _replies(drafts: list[_Draft], tools: Tools, encoder: PromptEncoder, seed: int, is_last: bool) -> list[_Reply]:
    tool_format = tools.format_for(encoder)
    turns = [tool_format.read_turn(draft.last_turn, draft.context, draft.truncated) for draft in drafts]
    to_run: list[list[ToolCall]] = [
        [] if is_last or not draft.room else calls for draft, (_, calls) in zip(drafts, turns, strict=True)
    ]
    all_results = iter(tools.run([call for calls in to_run for call in calls], seed))
    replies = []
    for draft, (message, calls), run in zip(drafts, turns, to_run, strict=True):
        results = list(islice(all_results, len(run)))
        shown = [result.message for result in results]
        may_fit = bool(shown) and sum(len(each["content"]) for each in shown) < _LONGEST_TOKEN * draft.room
        tokens = tool_format.tokens_after(shown) if may_fit else []
        if not 0 < len(tokens) < draft.room:
            shown, tokens = [], []
        errors = sum(result.failed for result in results)
        replies.append(_Reply([message, *shown], tokens, len(run), errors, bool(calls) and not tokens))
    return replies
